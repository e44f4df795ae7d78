"""Files in hetmm's cache folder. One that is damaged counts as absent, and writing may fail."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

import platformdirs


def file_for(kind: str, *facts: object) -> Path:
    """Named by all that its content depends on, since unlike machines may share a home folder."""
    key = _digest(repr(facts).encode()).decode()
    return platformdirs.user_cache_path("hetmm") / f"{kind}-{key}"


def read(path: Path) -> bytes | None:
    try:
        digest, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if digest == _digest(content) else None


def write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_digest(content) + b"\n" + content)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:32].encode()
