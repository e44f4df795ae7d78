"""The calls of `matmul` that are best handed to NumPy whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmm.operands.aliasing import mapping_of
from hetmm.operands.arguments import Argument
from hetmm.operands.kept import Kept
from hetmm.operands.stacks import suits_blas

BLAS_TYPES = {np.dtype(code): 8 if code.isupper() else 2 for code in "fdFD"}
"""Each with the flops of one multiply-add."""


def overrides_numpy(value: Any) -> bool:
    """Whether this object defines for itself what `numpy.matmul` means."""
    ours = np.ndarray.__array_ufunc__
    if getattr(type(value), "__array_ufunc__", ours) is not ours:
        return True
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def suits_numpy(a: Any, b: Any, out: Any, tiny_volume: int, direct_volume: int) -> bool:
    """Objects with their own idea of a product, types that no kernel has, and brief products.

    Any arrays may go below `tiny_volume`, and a plain matrix and vector below `direct_volume`.
    """
    given = (a, b) if out is None else (a, b, out)
    if any(map(overrides_numpy, given)):
        return True
    if not all(isinstance(x, np.ndarray) and x.ndim for x in given):
        return False
    if out is not None and mapping_of(out) is not None:
        return False  # NumPy cannot tell that an operand is the same file
    if a.dtype.char in "OgG" or b.dtype.char in "OgG":
        return all(mapping_of(x) is None for x in given)  # it would convert a file whole
    if not 0 < (volume := _volume(a, b)) < direct_volume:
        return False
    if volume < tiny_volume:
        return not _might_lose_symmetry(a, b)
    return a.ndim + b.ndim <= 3 and all(_is_plain(x) and x.dtype == a.dtype for x in given)


def is_simple_view(out: np.ndarray) -> bool:
    """Whether BLAS can write to this view, and NumPy can tell what it overlaps."""
    if out.ndim != 2:
        return False
    if type(out.base) is np.ndarray and out.base.base is None and out.flags.carray:
        return True  # the usual case, settled quickly
    return mapping_of(out) is None and suits_blas(out, out.dtype)


def hand_over(a: Any, b: Any, out: Any) -> tuple[Any, int]:
    """NumPy's answer and its flops, which are unknown unless it is an array of NumPy's."""
    a, b = (Argument.of(x).array if isinstance(x, Kept) else x for x in (a, b))
    result = np.matmul(a, b) if out is None else np.matmul(a, b, out=out)
    if not (isinstance(a, np.ndarray) and a.ndim and isinstance(result, (np.ndarray, np.generic))):
        return result, 0
    return result, result.size * a.shape[-1] * (8 if result.dtype.kind == "c" else 2)


def _volume(a: np.ndarray, b: np.ndarray) -> int:
    """The multiply-adds, or more."""
    if b.ndim > 2 and a.shape[:-2] == b.shape[:-2]:
        return a.size * b.shape[-1]
    return a.size * b.size // max(a.shape[-1], 1)


def _might_lose_symmetry(a: np.ndarray, b: np.ndarray) -> bool:
    """NumPy mirrors X.T @ X only if BLAS can read X where it lies."""
    if a.ndim < 2 or a.strides[-2:] != b.strides[:-3:-1] or a.dtype.char not in "fdFD":
        return False
    return not _is_plain(a[(0,) * (a.ndim - 2)])


def _is_plain(array: np.ndarray) -> bool:
    return array.dtype in BLAS_TYPES and array.flags.forc and array.flags.aligned
