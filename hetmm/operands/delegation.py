"""Which arguments NumPy can be given whole, and the calls that give them to it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import matmul, ndarray  # `np.name` is slow, as NumPy has a `__getattr__`

from hetmm.operands.kept import Kept, loaded
from hetmm.operands.leases import keepers, may_be_kept, will_write
from hetmm.operands.maps import borrower, mapping_of
from hetmm.operands.overlap import may_overlap
from hetmm.operands.sources import suits_blas

FLOPS_PER_TERM = {np.dtype(code): 8 if code.isupper() else 2 for code in "fdFD"}
"""Of the types that BLAS has."""

TINY_VOLUME = 192**3
"""No device is faster than BLAS for m·n·k under this, whatever NumPy must copy or convert."""

_INTEGER_LOOP_VOLUME = 80**3  # NumPy's own loop takes about as long as a plan and BLAS

Rule = Callable[..., bool]
"""Says from m, n, k, the type and perhaps the count whether a product needs no plan."""


def plain_flops(a: Any, b: Any, out: Any, rule: Rule) -> int:
    """The flops, if these are matrices for NumPy to multiply as they lie, and otherwise 0.

    It is the commonest case of `suits_numpy`, decided in a fraction of a microsecond.
    """
    if not (type(a) is type(b) is ndarray and a.ndim == b.ndim == 2 and a.dtype is b.dtype):
        return 0
    (m, k), n, dtype = a.shape, b.shape[1], a.dtype
    suits = (
        rule(m, n, k, dtype)
        and (
            # NumPy copies what BLAS cannot read, and the copies of X.T @ X are not mirrored.
            (m * n * k < TINY_VOLUME and a.strides != b.strides[::-1])
            or ((flags := a.flags).forc and flags.aligned and b.flags.forc)
        )
        and (
            out is None
            or (
                type(out) is ndarray
                and (out.base is None or _is_simple_view(out, a, b))
                and not (keepers and may_be_kept(out))
            )
        )
    )
    return m * n * k * FLOPS_PER_TERM.get(dtype, 0) if suits else 0


@np.errstate(all="ignore")  # as silent as an engine; this costs half what `with` does
def plain_gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any, scratch_bytes: int) -> bool:
    """`gemm` by NumPy, of arrays that `plain_flops` takes. False if it needs the full rules."""
    if not (alpha and c is not None and c.dtype is a.dtype):
        return False
    try:
        if not beta:
            product = matmul(a, b, c)
        elif c.nbytes > scratch_bytes or (product := matmul(a, b)).shape != c.shape:
            return False
        if alpha != 1:
            product *= alpha
        if beta:
            if beta != 1:
                c *= beta
            c += product
    except ValueError:  # of shapes, or a read-only `c`: nothing is written yet
        return False
    return True


def signature(a: Any, b: Any, out: Any) -> Hashable:
    """Equal for calls that differ only in their data; None unless those are plain matrices.

    They are real and of one type, `out` lies by rows and apart from them, and they are not X.T @ X.
    """
    if not (type(a) is type(b) is ndarray and a.ndim == b.ndim == 2 and a.dtype is b.dtype):
        return None
    together = a.ctypes.data == b.ctypes.data  # as in A @ A
    if a.dtype.char not in "fd" or (together and a.strides == b.strides[::-1]):
        return None
    if out is not None and not (
        type(out) is ndarray
        and out.dtype is a.dtype
        and out.shape == (len(a), b.shape[1])
        and out.flags.writeable
        and out.strides[0] >= out.strides[1] > 0
        and not (may_overlap(out, a) or may_overlap(out, b) or (keepers and may_be_kept(out)))
    ):
        return None
    return a.shape, a.strides, b.shape, b.strides, a.dtype, together


def overrides_numpy(value: Any) -> bool:
    """Whether this object defines for itself what `numpy.matmul` means."""
    ours = np.ndarray.__array_ufunc__
    if getattr(type(value), "__array_ufunc__", ours) is not ours:
        return not isinstance(value, Kept)
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def suits_numpy(a: Any, b: Any, out: Any, rule: Rule) -> bool:
    """Objects with their own idea of a product, types that no kernel has, and brief products."""
    given = (a, b) if out is None else (a, b, out)
    if any(map(overrides_numpy, given)):
        return True
    if not all(isinstance(x, np.ndarray) and x.ndim for x in given):
        return False
    if out is not None and _may_be_mapped_again(out, a, b):
        return False
    if a.dtype.char in "OgG" or b.dtype.char in "OgG":
        return not any(map(mapping_of, given))  # it would convert a file whole
    if not ((volume := _volume(a, b)) and rule(volume, 1, 1, None)):
        return False
    if a.dtype.kind in "biu" and b.dtype.kind in "biu":
        return volume < _INTEGER_LOOP_VOLUME
    if volume < TINY_VOLUME:
        return not _might_lose_symmetry(a, b)
    return a.ndim + b.ndim <= 3 and all(_is_plain(x) and x.dtype == a.dtype for x in given)


def _is_simple_view(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Whether BLAS can write to this view, and NumPy can tell what it overlaps."""
    if out.ndim != 2:
        return False
    if type(out.base) is np.ndarray and out.base.base is None and out.flags.carray:
        return True  # the usual case, settled quickly
    return suits_blas(out, out.dtype) and not _may_be_mapped_again(out, a, b)


def _may_be_mapped_again(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """NumPy cannot tell that an operand is the same file as `out`."""
    if borrower(out) is None or borrower(a) is borrower(b) is None:
        return False
    return mapping_of(out) is not None


def hand_over(a: Any, b: Any, out: Any) -> tuple[Any, int]:
    """NumPy's answer and its flops, which are unknown unless it is an array of NumPy's."""
    a, b = (loaded(x) if isinstance(x, Kept) else x for x in (a, b))
    if isinstance(out, np.ndarray):
        will_write(out)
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
    return array.dtype in FLOPS_PER_TERM and array.flags.forc and array.flags.aligned
