"""Memory-mapped .npy files: read with a diagnosis of what is wrong, and written all or nothing."""

from __future__ import annotations

import functools
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy_format

from hetmm.cli.files.location import Allocate, Location, check_numeric
from hetmm.cli.files.replacing import check_room, no_room, replacing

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


@contextmanager
def read(where: Location) -> Iterator[np.ndarray]:
    if where.name:
        raise ValueError(f"{where.path} is a .npy file, whose one array has no name")
    with where.path.open("rb") as file:
        array = map_file(file, where)
    yield array


@contextmanager
def write(where: Location) -> Iterator[Allocate]:
    if where.name:
        raise ValueError(f"cannot write {where}: the one array of a .npy file has no name")
    with replacing(where.path) as temporary, temporary.open("x+b") as file:
        yield functools.partial(allocate, file, temporary.parent, where)


def map_file(file: BinaryIO, where: Location) -> np.ndarray:
    """A read-only map of the numeric array in `file`. Nothing is ever unpickled."""
    header = _read_header(file, where)
    if header.dtype.hasobject:
        raise ValueError(f"{where} holds pickled Python objects, which hetmm never loads")
    check_numeric(header.dtype, where)
    if (size_bytes := file.seek(0, os.SEEK_END)) < header.file_bytes:
        raise ValueError(
            f"{where} is truncated: it has {size_bytes} bytes, "
            f"but {header.dtype.name} of shape {header.shape} needs {header.file_bytes}"
        )
    return header.map(file, "r")


def allocate(
    file: BinaryIO, folder: Path, where: Location, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """A map to fill. Its space is reserved, since outgrowing the disk would kill the process."""
    text = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(text, fields)
    header = _Header(shape, dtype, fortran_order=False, offset=text.tell())
    check_room(folder, header.file_bytes, where)  # a reservation that fails may first fill the disk
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, header.file_bytes)
        else:
            file.truncate(header.file_bytes)
    except OSError as error:
        raise no_room(where, header.file_bytes, error.strerror) from error
    file.write(text.getvalue())
    file.flush()
    return header.map(file, "r+")


def _read_header(file: BinaryIO, where: Location) -> _Header:
    magic = file.read(npy_format.MAGIC_LEN)
    if len(magic) < npy_format.MAGIC_LEN:
        raise ValueError(f"{where} is truncated: it has only {len(magic)} bytes")
    major, minor = magic[-2:]
    if (major, minor) not in _HEADER_READERS:
        raise ValueError(f"{where} is in .npy version {major}.{minor}; hetmm reads 1.0 to 3.0")
    try:
        shape, fortran_order, dtype = _HEADER_READERS[major, minor](file)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ValueError(f"{where} has a truncated or damaged header") from error
    if any(length < 0 for length in shape):
        raise ValueError(f"{where} has a damaged header, with the shape {shape}")
    return _Header(shape, dtype, fortran_order, offset=file.tell())
