"""Stores: HDF5 datasets, Zarr arrays and the like, which are only ever sliced."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np


def is_store(value: Any) -> bool:
    """Whether this has `shape`, `dtype` and slicing, but is not NumPy's."""
    if isinstance(value, (np.ndarray, np.generic)):
        return False
    if not all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__")):
        return False
    try:
        np.dtype(value.dtype)
    except TypeError:
        return False
    return True


def with_axes(data: Any, axes: tuple[int, ...]) -> Any:
    """`numpy.expand_dims` for an array or a store. The axes are among the last two: -2 and -1."""
    if not axes:
        return data
    return np.expand_dims(data, axes) if isinstance(data, np.ndarray) else _Widened(data, axes)


def identity(store: Any) -> object:
    """Equal for two handles on one HDF5 dataset or one Zarr array."""
    if isinstance(store, _Widened):
        return identity(store.store)
    libraries = {kind.__module__.partition(".")[0] for kind in type(store).__mro__}
    if "h5py" in libraries:
        return store.id
    if "zarr" not in libraries:
        return id(store)
    # Zarr 3 calls the folder `root`, and Zarr 2 `path`.
    if folder := getattr(store.store, "root", None) or getattr(store.store, "path", None):
        return os.path.realpath(os.path.join(str(folder), store.path))
    return str(store.store_path) if hasattr(store, "store_path") else (id(store.store), store.path)


@dataclass(frozen=True)
class _Widened:
    """A store with more axes, of length 1. An index is whole numbers, then two slices."""

    store: Any
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return np.expand_dims(np.broadcast_to(False, self.store.shape), self.axes).shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.store.dtype)

    def __getitem__(self, index: tuple[int | slice, ...]) -> np.ndarray:
        return np.expand_dims(self.store[self._narrowed(index)], self.axes)

    def __setitem__(self, index: tuple[int | slice, ...], matrix: np.ndarray) -> None:
        self.store[self._narrowed(index)] = matrix.squeeze(self.axes)

    def _narrowed(self, index: tuple[int | slice, ...]) -> tuple[int | slice, ...]:
        return tuple(x for axis, x in enumerate(index, -len(index)) if axis not in self.axes)
