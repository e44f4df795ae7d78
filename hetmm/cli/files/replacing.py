"""A result is made in a hidden folder, and takes its own name only when it is whole."""

from __future__ import annotations

import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hetmm.units import format_bytes

if sys.platform != "win32":
    import fcntl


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
def workspace(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`, for the length of the block.

    It is locked while in use, so one that has files and no lock was left by a killed process, and
    is removed. Only this host's are, since another's locks may be invisible here.
    """
    prefix = f".hetmm-{_digest(platform.node())}-"
    for left in target.parent.glob(f"{prefix}*.tmp"):
        with suppress(OSError):
            if any(left.iterdir()):
                with _locked(left, os.O_RDONLY, wait=False):
                    shutil.rmtree(left)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(".tmp", prefix, target.parent))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(OSError):  # where there are no locks, nothing is taken to be left over
            stack.enter_context(_locked(folder, os.O_RDONLY))
        yield folder


@contextmanager
def turn_at(target: Path) -> Iterator[None]:
    """Wait until no other hetmm is changing `target`, on a file system that has locks."""
    path = target.with_name(f".hetmm-{_digest(target.name.lower())}.lock")
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(_locked(path, os.O_RDWR | os.O_CREAT))
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` if the block ends normally."""
    with workspace(target := writable(path)) as folder:
        yield folder / "new"
        replace(target, folder / "new")


def replace(target: Path, finished: Path) -> None:
    """Windows cannot rename a file that is open or mapped, so the caller must let go of both."""
    with finished.open("r+b") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, finished)
    finished.replace(target)


@contextmanager
def _locked(path: Path, flags: int, wait: bool = True) -> Iterator[None]:
    """The system drops this lock when the process ends, however it ends."""
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _is_named(descriptor, path):  # the holder before may have removed it
                yield
                return
        finally:
            os.close(descriptor)


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _digest(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
