"""Stores: HDF5 datasets, Zarr arrays and the like, which are only ever sliced."""

from __future__ import annotations

import functools
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetmm.operands import arrays, storage

Box = tuple[slice, ...]
"""A start and a stop on every axis."""


def is_store(value: Any, access: str = "__getitem__") -> bool:
    """Whether this has `shape`, `dtype` and that kind of slicing, and is not NumPy or pandas."""
    if isinstance(value, (np.ndarray, np.generic)) or arrays.is_pandas(value):
        return False
    if not all(hasattr(value, name) for name in ("shape", "dtype", access)):
        return False
    try:
        np.dtype(value.dtype)
    except TypeError:
        return False
    return True


def taken(value: Any, probe: bool = True) -> np.ndarray | Store:
    """The one way in for an operand: it becomes a plain array, or a store that is only sliced."""
    if type(value) is np.ndarray or isinstance(value, Store):
        return value
    if is_store(value) and not (arrays.is_sparse(value) or arrays.exports_memory(value)):
        return Store(value, probe)
    return arrays.dense(value)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


class Store:
    """The caller's store. Every slice of this one is a dense array of type `dtype`."""

    def __init__(self, given: Any, probe: bool) -> None:
        """With `probe`, the type is that of a slice: a packed variable declares another."""
        self.given = given
        self.shape: tuple[int, ...] = tuple(given.shape)
        self.ndim = len(self.shape)
        self.dtype: np.dtype = np.dtype(given.dtype)
        self.chunks = _grid(given, "chunks")
        """The shape in which it is best read, if it has one."""
        self.shards = _grid(given, "shards") or self.chunks
        """The shape in which it is best written."""
        self.bears_threads = hasattr(given, "chunks")
        """h5py and Zarr do. netCDF bears no two at once, even in different files."""
        if probe and self.shape and (self.chunks or all(self.shape)):
            # One entry would cost a whole chunk, but the simplest stores cannot give less.
            corner = given[(slice(0, 0 if self.chunks else 1),) * self.ndim]
            self.dtype = (corner if isinstance(corner, np.ndarray) else arrays.dense(corner)).dtype

    @functools.cached_property
    def holdings(self) -> list[storage.Holding]:
        """Where its entries are kept."""
        return storage.holdings(self.given)

    def __getitem__(self, box: Box) -> np.ndarray:
        block, name = arrays.dense(self.given[box]), type(self.given).__name__
        wanted = tuple(len(range(n)[span]) for n, span in zip(self.shape, box, strict=True))
        if block.shape != wanted:
            raise TypeError(
                f"a slice of {name} with shape {wanted} converts to an array of shape "
                f"{block.shape}: pass a dense array"
            )
        if not np.can_cast(block.dtype, self.dtype):
            raise TypeError(
                f"slices of {name} are both {self.dtype} and {block.dtype}: give them one type"
            )
        return block.astype(self.dtype, copy=False)

    def __setitem__(self, box: Box, block: np.ndarray) -> None:
        self.given[box] = block


def _grid(store: Any, name: str) -> tuple[int, ...] | None:
    """netCDF has a method for it. Dask's chunks may be uneven, and its largest stand for all."""
    edges = store.chunking() if hasattr(type(store), "chunking") else getattr(store, name, None)
    if not (isinstance(edges, (tuple, list)) and 0 < len(edges) == len(store.shape)):
        return None
    edges = [max(edge) if isinstance(edge, tuple) else edge for edge in edges]
    if not all(isinstance(edge, numbers.Integral) for edge in edges):
        return None
    return tuple(max(1, min(int(edge), n)) for edge, n in zip(edges, store.shape, strict=True))


def with_axes(data: Any, axes: tuple[int, ...]) -> Any:
    """`numpy.expand_dims` for an array or a store. The axes are among the last two: -2 and -1."""
    return np.expand_dims(data, axes) if isinstance(data, np.ndarray) else _Widened(data, axes)


@dataclass(frozen=True)
class _Widened:
    """A store with more axes, of length 1."""

    store: Any
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return np.expand_dims(np.broadcast_to(False, self.store.shape), self.axes).shape

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        return np.expand_dims(self.store[self._narrowed(box)], self.axes)

    def __setitem__(self, box: Box, block: np.ndarray) -> None:
        self.store[self._narrowed(box)] = block.squeeze(self.axes)

    def _narrowed(self, box: Box) -> Box:
        return tuple(x for axis, x in enumerate(box, -len(box)) if axis not in self.axes)
