"""Memory-mapped .npy files: read with a diagnosis of what is wrong, and written all or nothing."""

from __future__ import annotations

import io
import math
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy_format

from hetmm.units import format_bytes

_ZIP_MAGIC = b"PK"
# Version 3 differs from 2 only in how it encodes field names, which numeric types do not have.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}


@dataclass(frozen=True)
class _Header:
    """Where an array lies in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    offset: int

    @property
    def file_bytes(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def map(self, file: BinaryIO, mode: Literal["r", "r+"]) -> np.ndarray:
        # The header is mapped too, since an empty array has no bytes and a map cannot be empty.
        data = np.memmap(file, np.uint8, mode, shape=(self.file_bytes,))[self.offset :]
        return data.view(self.dtype).reshape(self.shape, order="F" if self.fortran_order else "C")


def read(path: Path) -> np.ndarray:
    """A read-only map of the numeric array in `path`. Nothing is ever unpickled."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file, so it cannot be memory-mapped")
    with path.open("rb") as file:
        header = _read_header(file, path)
        if header.dtype.hasobject:
            raise ValueError(f"{path} holds pickled Python objects, which hetmm never loads")
        if header.dtype.kind not in "biufc":
            raise ValueError(f"{path} holds {header.dtype}, which is not a numeric type")
        if status.st_size < header.file_bytes:
            raise ValueError(
                f"{path} is truncated: it has {status.st_size} bytes, "
                f"but {header.dtype.name} of shape {header.shape} needs {header.file_bytes}"
            )
        return header.map(file, "r")


@contextmanager
def create(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """An array to fill, which becomes the file `path` only if the block ends normally.

    Its disk space is reserved first, since a map that outgrows its disk kills the process.
    """
    text = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(text, fields)
    header = _Header(shape, dtype, fortran_order=False, offset=text.tell())
    with _replacing(path) as file:
        _reserve(file, header.file_bytes, path)
        file.write(text.getvalue())
        file.flush()
        array = header.map(file, "r+")
        yield array
        if isinstance(array, np.memmap):
            array.flush()


def _read_header(file: BinaryIO, path: Path) -> _Header:
    magic = file.read(npy_format.MAGIC_LEN)
    if magic.startswith(_ZIP_MAGIC):
        raise ValueError(f"{path} is a .npz or zip archive, not a .npy file; unzip it first")
    if not npy_format.MAGIC_PREFIX.startswith(magic[: len(npy_format.MAGIC_PREFIX)]):
        raise ValueError(f"{path} is not a .npy file; write one with numpy.save")
    if len(magic) < npy_format.MAGIC_LEN:
        raise ValueError(f"{path} is truncated: it has only {len(magic)} bytes")
    major, minor = magic[-2:]
    if (major, minor) not in _HEADER_READERS:
        raise ValueError(f"{path} is in .npy version {major}.{minor}; hetmm reads 1.0 to 3.0")
    try:
        shape, fortran_order, dtype = _HEADER_READERS[major, minor](file)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"{path} has a truncated or damaged header") from error
    if any(length < 0 for length in shape):
        raise ValueError(f"{path} has a damaged header, with the shape {shape}")
    return _Header(shape, dtype, fortran_order, offset=file.tell())


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file beside `path`, renamed over it on success and removed otherwise."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if not all(os.access(place, os.W_OK) for place in (target, target.parent) if place.exists()):
        raise ValueError(f"cannot write {path}: it or its folder is read-only")
    temporary = target.with_name(f".hetmm-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("x+b") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _reserve(file: BinaryIO, size_bytes: int, path: Path) -> None:
    no_room = f"no room on disk for {path}, which needs {format_bytes(size_bytes)}"
    # Asked first, because a reservation that fails may fill the disk on its way.
    free_bytes = shutil.disk_usage(file.name).free
    if size_bytes > free_bytes:
        raise ValueError(f"{no_room}: {format_bytes(free_bytes)} is free")
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        else:
            file.truncate(size_bytes)
    except OSError as error:
        raise ValueError(f"{no_room}: {error.strerror}") from error
