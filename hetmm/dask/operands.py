"""Makes a dask array of any operand, without loading what is on disk."""

from __future__ import annotations

import socket
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import is_dask_collection
from dask.utils import SerializableLock

from hetmm.operands.arguments import Argument
from hetmm.operands.arrays import is_sparse, refuse_masked
from hetmm.operands.maps import borrower, inode_of, mapping_of
from hetmm.operands.stores import Box

_TURN = SerializableLock("hetmm-stores")
"""One for all the stores that bear no threads."""


def lazy(value: Any) -> da.Array:
    if isinstance(value, (list, tuple)):
        refuse_masked(value)
    if is_dask_collection(value) or isinstance(value, (list, tuple)):
        array = da.asarray(value)
        chunk = meta_from_array(array)
        if isinstance(chunk, np.ma.MaskedArray) or is_sparse(chunk):
            raise TypeError(
                f"cannot multiply chunks of type {type(chunk).__name__}: make them plain arrays, "
                "with dask.array.ma.filled or map_blocks"
            )
        return array
    operand = Argument(value)
    data = operand.data
    if operand.array is None:
        array = _sliced(data, data.shards, None if data.bears_threads else _TURN)
    elif mapping_of(data) is None:
        array = da.asarray(data)
    else:
        array = _sliced(_Mapped(data), None, lock=None)
    return array.T if operand.transposed else array


def without_empty_chunks(array: da.Array) -> da.Array:
    """Dask takes an axis of length 1 to have one chunk, and so repeats it if it has more."""
    for axis, sizes in enumerate(array.chunks):
        if 0 in sizes and len(sizes) > 1:
            filled = [index for index, size in enumerate(sizes) if size] or [0]
            array = array.blocks[(*[slice(None)] * axis, filled)]
    return array


def _sliced(store: Any, grid: tuple[int, ...] | None, lock: SerializableLock | None) -> da.Array:
    """It gets a random name, because a token would be a hash of all its data."""
    chunks = da.core.normalize_chunks("auto", store.shape, dtype=store.dtype, previous_chunks=grid)
    meta = np.empty((0,) * len(store.shape), store.dtype)
    return da.from_array(store, chunks, name=False, lock=lock, fancy=False, meta=meta)


class _Mapped:
    """A view of a memory map, which dask would copy whole. It travels as its file's name."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._array[box]

    def __reduce__(self) -> tuple[Any, ...]:
        array, whole, mapping = self._array, borrower(self._array), mapping_of(self._array)
        path = whole.filename if isinstance(whole, np.memmap) and whole.mode != "c" else None
        if not (mapping and mapping.origin and mapping.inode and mapping.inode == inode_of(path)):
            return _Mapped, (array,)  # no worker could find these entries by name
        layout = array.shape, array.dtype, array.ctypes.data - mapping.origin, array.strides
        return _reopened, (path, socket.gethostname(), mapping.inode, *layout)


def _reopened(
    path: str,
    host: str,
    inode: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> _Mapped:
    """Another host may number the same file differently."""
    whole = np.memmap(path, np.uint8, "r")
    if host == socket.gethostname() and inode_of(path) != inode:
        raise OSError(f"{path} is no longer the file that was mapped: map it again")
    return _Mapped(np.ndarray(shape, dtype, whole, offset, strides))
