"""Which arguments the engines take. The original gets all others, and raises its own errors."""

from __future__ import annotations

from typing import Any

import numpy as np


def plain(given: Any) -> np.ndarray | None:
    """As an array of some numbers, unless its class could change what the original does."""
    special = hasattr(given, "__array_wrap__") or hasattr(given, "__array_function__")
    if special and type(given) not in (np.ndarray, np.memmap):
        return None
    if not (special or isinstance(given, (list, tuple)) or hasattr(given, "__array__")):
        return None
    array = np.asarray(given)
    numeric = array.dtype.kind in "biu" or array.dtype.char in "fdFD"
    return array if numeric and array.size else None


def squares(given: Any) -> np.ndarray | None:
    """A square matrix, or a stack of them."""
    a = plain(given)
    return a if a is not None and a.ndim >= 2 and a.shape[-1] == a.shape[-2] else None


def system(matrix: Any, sides: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """One square matrix, and a vector or a matrix with as many rows."""
    if (a := squares(matrix)) is None or (b := plain(sides)) is None:
        return None
    return (a, b) if a.ndim == 2 and b.ndim <= 2 and b.shape[:1] == a.shape[:1] else None


def are_flags(*given: Any) -> bool:
    return all(isinstance(each, (int, np.integer, np.bool_)) and each in (0, 1) for each in given)
