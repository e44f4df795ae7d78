"""A result is written under a hidden name, and takes its own only when it is whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hetmm.units import format_bytes


def hidden_in(folder: Path) -> Path:
    return folder / f".hetmm-{secrets.token_hex(8)}.tmp"


def has_contents(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def writable(path: Path) -> Path:
    """Where `path` leads, through any links."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if not all(os.access(place, os.W_OK) for place in (target, target.parent) if place.exists()):
        raise ValueError(f"cannot write {path}: it or its folder is read-only")
    return target


def check_room(path: Path, size_bytes: int, result: object) -> None:
    free_bytes = shutil.disk_usage(path).free
    if size_bytes > free_bytes:
        raise no_room(result, size_bytes, f"{format_bytes(free_bytes)} is free")


def no_room(result: object, size_bytes: int, cause: object) -> ValueError:
    size = format_bytes(size_bytes)
    return ValueError(f"no room on disk for {result}, which needs {size}: {cause}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file beside `path`, renamed over it on success and removed otherwise.

    Windows cannot rename a file that is open or mapped, so the block must let go of both files.
    """
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    target = writable(path)
    temporary = hidden_in(target.parent)
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield temporary
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
