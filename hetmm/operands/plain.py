"""Plain matrices: two 2-D arrays of one type that BLAS has, which it can read as they lie.

They are the commonest call, so each question here is answered in about a microsecond.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import matmul, ndarray  # `np.name` is slow, as NumPy has a `__getattr__`

from hetmm.operands.leases import keepers, may_be_kept
from hetmm.operands.maps import address, borrower, mapping_of
from hetmm.operands.overlap import may_overlap
from hetmm.operands.sources import suits_blas

FLOPS_PER_TERM = {np.dtype(code): 8 if code.isupper() else 2 for code in "fdFD"}
"""Of the types that BLAS has."""

TINY_VOLUME = 192**3
"""No device is faster than BLAS for m·n·k under this, whatever NumPy must copy or convert."""


def plain_volume(a: Any, b: Any, out: Any) -> int:
    """m·n·k if these are plain matrices, and NumPy could be given `out`. Otherwise 0."""
    if not (type(a) is type(b) is ndarray and a.ndim == b.ndim == 2):
        return 0
    (m, k), (depth, n), dtype = a.shape, b.shape, a.dtype
    suits = (
        dtype is b.dtype
        and dtype in FLOPS_PER_TERM
        and k == depth
        and (
            # NumPy copies what BLAS cannot read, and the copies of X.T @ X are not mirrored.
            (m * n * k < TINY_VOLUME and a.strides != b.strides[::-1])
            or ((flags := a.flags).forc and flags.aligned and b.flags.forc)
            or (suits_blas(a, dtype) and suits_blas(b, dtype))
        )
        and (
            out is None
            or (
                type(out) is ndarray
                and out.dtype is dtype
                and out.ndim == 2
                and (out.base is None or _is_simple_view(out, a, b))
                and not (keepers and may_be_kept(out))
            )
        )
    )
    return m * n * k if suits else 0


def likeness(a: np.ndarray, b: np.ndarray) -> str:
    """`"squared"` for A @ A, `"symmetric"` for X.T @ X, and otherwise empty."""
    if a.strides == b.strides[::-1] and a.shape == b.shape[::-1] and address(a) == address(b):
        return "symmetric"
    return "squared" if a is b else ""


def may_go_direct(a: np.ndarray, b: np.ndarray, out: np.ndarray | None) -> bool:
    """Whether they are real, and `out` lies by rows and apart from them."""
    return a.dtype.kind == "f" and (
        out is None
        or (
            out.shape == (len(a), b.shape[1])
            and out.flags.writeable
            and out.strides[0] >= out.strides[1] > 0
            and not (may_overlap(out, a) or may_overlap(out, b))
        )
    )


@np.errstate(all="ignore")  # as silent as an engine; this costs half what `with` does
def plain_gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any, scratch_bytes: int) -> bool:
    """`gemm` by NumPy. False, with nothing written, if it needs the full rules."""
    if not alpha or c is None:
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
    except ValueError:  # of shapes, or a read-only `c`
        return False
    return True


def _is_simple_view(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Whether BLAS can write to this view, and NumPy can tell what it overlaps."""
    if type(out.base) is np.ndarray and out.base.base is None and out.flags.carray:
        return True  # the usual case, settled quickly
    return suits_blas(out, out.dtype) and not may_be_mapped_again(out, a, b)


def may_be_mapped_again(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """NumPy cannot tell that an operand is the same file as `out`."""
    if borrower(out) is None or borrower(a) is borrower(b) is None:
        return False
    return mapping_of(out) is not None
