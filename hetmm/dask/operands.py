"""Makes a dask array of any operand, without loading what is on disk."""

from __future__ import annotations

import os
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import is_dask_collection
from dask.utils import SerializableLock

from hetmm.operands.arguments import Argument
from hetmm.operands.arrays import is_sparse
from hetmm.operands.storage import mapping_of
from hetmm.operands.stores import Box

_TURN = SerializableLock("hetmm-stores")
"""One for all the stores that bear no threads."""


def lazy(value: Any) -> da.Array:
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
    elif (mapping := mapping_of(data)) is None:
        array = da.asarray(data)
    else:
        array = _sliced(_Mapped(data, mapping), None, lock=None)
    return array.T if operand.transposed else array


def _sliced(store: Any, grid: tuple[int, ...] | None, lock: SerializableLock | None) -> da.Array:
    """It gets a random name, because a token would be a hash of all its data."""
    chunks = da.core.normalize_chunks("auto", store.shape, dtype=store.dtype, previous_chunks=grid)
    meta = np.empty((0,) * len(store.shape), store.dtype)
    return da.from_array(store, chunks, name=False, lock=lock, fancy=False, meta=meta)


class _Mapped:
    """A view of a memory map, which dask would copy whole. It travels as its file's name."""

    def __init__(self, array: np.ndarray, mapping: Any) -> None:
        self._array, self._mapping = array, mapping
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, box: Box) -> np.ndarray:
        return self._array[box]

    def __reduce__(self) -> tuple[Any, ...]:
        array, mapping = self._array, self._mapping
        path = getattr(mapping, "filename", None)
        if not (path and os.path.exists(path)) or mapping.mode == "c":  # no worker could see it
            return _Mapped, (array, None)
        offset = mapping.offset + array.ctypes.data - mapping.ctypes.data
        return _reopened, (path, offset, array.shape, array.strides, array.dtype)


def _reopened(
    path: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> _Mapped:
    whole = np.memmap(path, np.uint8, "r")
    return _Mapped(np.ndarray(shape, dtype, whole, offset, strides), whole)
