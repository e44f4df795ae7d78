"""Whether arguments share their storage."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from hetmm.operands.arguments import Argument

_OVERLAP_SEARCH_STEPS: Any = 10_000


def may_overlap(out: Any, operand: Any) -> bool:
    """Whether writing to `out` could change `operand`. When in doubt, it could."""
    if isinstance(out, np.ndarray) != isinstance(operand, np.ndarray):
        return False
    if not isinstance(out, np.ndarray):
        return _identity(out) == _identity(operand)
    first, second = mapping_of(out), mapping_of(operand)
    if first is not None and second is not None and first is not second:
        return _same_bytes_of_a_file(first, second)
    try:
        return bool(np.shares_memory(out, operand, max_work=_OVERLAP_SEARCH_STEPS))
    except np.exceptions.TooHardError:
        return True


def same_matrices(first: Argument, second: Argument) -> bool:
    """Whether the two are one array seen the same way, as the factors of X.T @ X are."""
    x, y = first.array, second.array
    if x is None or y is None:
        return first.data is second.data and first.transposed == second.transposed
    alike = (x.shape, x.strides, x.dtype) == (y.shape, y.strides, y.dtype)
    return alike and x.ctypes.data == y.ctypes.data


def mapping_of(array: np.ndarray) -> np.memmap | None:
    """The memory map of which this array is a view, if any."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename else None


def _same_bytes_of_a_file(first: np.memmap, second: np.memmap) -> bool:
    apart = max(first.offset, second.offset) >= min(x.offset + x.nbytes for x in (first, second))
    try:
        return not apart and os.path.samefile(str(first.filename), str(second.filename))
    except OSError:  # deleted or renamed since it was mapped
        return first.filename == second.filename


def _identity(store: Any) -> object:
    """Equal for two handles on one HDF5 dataset or one Zarr array."""
    if hasattr(store, "store_path"):
        return str(store.store_path)
    return store.id if type(store).__module__.startswith("h5py") else id(store)
