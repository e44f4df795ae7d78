"""Whether arguments share their storage."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from hetmm.operands import stores
from hetmm.operands.arguments import Argument

_OVERLAP_SEARCH_STEPS: Any = 10_000


def may_overlap(out: Any, operand: Any) -> bool:
    """Whether writing to `out` could change `operand`. When in doubt, it could."""
    if isinstance(out, np.ndarray) != isinstance(operand, np.ndarray):
        return False
    if not isinstance(out, np.ndarray):
        return stores.identity(out) == stores.identity(operand)
    if out.base is None and operand.base is None:
        return out is operand
    first = mapping_of(out)
    if first is not None and (second := mapping_of(operand)) is not None and first is not second:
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
    alike = (x.strides, x.shape, x.dtype) == (y.strides, y.shape, y.dtype)
    return alike and x.ctypes.data == y.ctypes.data


def mapping_of(array: np.ndarray) -> np.memmap | None:
    """The memory map of which this array is a view, if any."""
    owner: Any = array
    while (base := getattr(owner, "base", None)) is not None and not isinstance(base, mmap.mmap):
        owner = base
    return owner if isinstance(owner, np.memmap) and base is not None else None


def _same_bytes_of_a_file(first: np.memmap, second: np.memmap) -> bool:
    if max(first.offset, second.offset) >= min(x.offset + x.nbytes for x in (first, second)):
        return False
    if not (first.filename and second.filename):
        return True
    try:
        return os.path.samefile(first.filename, second.filename)
    except OSError:  # deleted or renamed since it was mapped
        return True
