"""Which arguments, other than plain matrices, NumPy is given whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmm.operands.kept import Kept, loaded
from hetmm.operands.leases import will_write
from hetmm.operands.maps import mapping_of
from hetmm.operands.plain import FLOPS_PER_TERM, TINY_VOLUME, may_be_mapped_again

_INTEGER_LOOP_VOLUME = 80**3  # NumPy's own loop takes about as long as a plan and BLAS


def overrides_numpy(value: Any) -> bool:
    """Whether this object defines for itself what `numpy.matmul` means."""
    ours = np.ndarray.__array_ufunc__
    if getattr(type(value), "__array_ufunc__", ours) is not ours:
        return not isinstance(value, Kept)
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def suits_numpy(
    a: Any, b: Any, out: Any, planned_volume: float, dtype: np.dtype | None = None
) -> bool:
    """Objects with their own idea of a product, and types that no kernel has.

    Also tiny products and those with a vector, if m·n·k is under `planned_volume`.
    """
    given = (a, b) if out is None else (a, b, out)
    if any(map(overrides_numpy, given)):
        return True
    if not all(isinstance(x, np.ndarray) and x.ndim for x in given):
        return False
    if out is not None and may_be_mapped_again(out, a, b):
        return False
    types = (a.dtype, b.dtype) if dtype is None else (dtype, dtype)
    if types[0].char in "OgG" or types[1].char in "OgG":
        return not any(map(mapping_of, given))  # it would convert a file whole
    if not 0 < (volume := _volume(a, b)) < planned_volume:
        return False
    if types[0].kind in "biu" and types[1].kind in "biu":
        return volume < _INTEGER_LOOP_VOLUME
    if volume < TINY_VOLUME:
        return not _might_lose_symmetry(a, b)
    return a.ndim + b.ndim <= 3 and all(_is_plain(x) and x.dtype == types[0] for x in given)


def hand_over(a: Any, b: Any, out: Any, dtype: np.dtype | None) -> tuple[Any, int]:
    """NumPy's answer and its flops, which are unknown unless it is an array of NumPy's."""
    a, b = (loaded(x) if isinstance(x, Kept) else x for x in (a, b))
    if isinstance(out, np.ndarray):
        will_write(out)
    keywords: Any = {name: x for name, x in (("out", out), ("dtype", dtype)) if x is not None}
    result = np.matmul(a, b, **keywords)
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
    return array.dtype in FLOPS_PER_TERM and array.flags.forc and array.flags.aligned
