"""`qr`, `eigh`, `svd` and `lstsq` of `scipy.linalg`, in the manner of `as_scipy`."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmm.linalg import arguments, orthogonal
from hetmm.linalg.arguments import are_flags, over_stacks, replacement
from hetmm.linalg.as_scipy import common_type, is_old, request_for
from hetmm.linalg.lapack import Style
from hetmm.planning.factorizations import (
    EIGH,
    EIGVALSH,
    LSTSQ,
    QR,
    QR_FOR_R,
    SVD,
    SVDVALS,
    Workload,
)
from hetmm.runtime.factoring import Factoring, Request

_NOT_GIVEN: Any = object()


@replacement(6)
@over_stacks
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = _NOT_GIVEN,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> Request | None:
    def run(call: Factoring) -> Any:
        if mode == "raw":
            both = orthogonal.geqrf(call, a, Style(overwrite_a))
            return both and (both, np.triu(both[0][: min(a.shape)]))
        rows = min(a.shape) if mode == "economic" else len(a)
        found = orthogonal.qr(call, a, rows * (mode != "r"), rows, _style())
        return found and found[mode == "r" :]

    known = mode in ("full", "qr", "r", "economic", "raw") and not pivoting and lwork is _NOT_GIVEN
    if (a := arguments.matrix(a)) is None or not (known and are_flags(overwrite_a, check_finite)):
        return None
    return request_for(QR_FOR_R if mode in ("r", "raw") else QR, run, a)


@replacement(10)
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Request | None:
    def run(call: Factoring) -> Any:
        how = lower, range(0) if eigvals_only else wanted, Style(check_finite=check_finite)
        found = (
            orthogonal.eigh(call, a, *how)
            if b is None
            else orthogonal.eigh_of_pair(call, a, b, *how)
        )
        if not found:
            return None
        values = found[0][wanted.start : wanted.stop]
        return values if eigvals_only else (values, found[1])

    flags = lower, eigvals_only, overwrite_a, overwrite_b, check_finite
    if (a := arguments.square(a)) is None or not are_flags(*flags) or subset_by_value is not None:
        return None
    if b is not None and ((b := arguments.square(b)) is None or b.shape != a.shape or type != 1):
        return None
    drivers = ["evr", "evx", "ev", "evd"] if b is None else ["gvx", "gvx", "gv", "gvd"]
    wanted = range(len(a))
    if subset_by_index is not None:
        first, last = map(int, subset_by_index or ())
        wanted, drivers = range(first, last + 1), drivers[:2]
    if driver not in (None, *drivers) or not 0 <= wanted.start < wanted.stop <= len(a):
        return None
    request = request_for(EIGVALSH if eigvals_only else EIGH, run, a, b)
    return request._replace(workload=request.workload._replace(sides=0))


@replacement(12)
@over_stacks
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Request | None:
    def run(call: Factoring) -> Any:
        found = orthogonal.svd(call, a, compute_uv, full_matrices, _style())
        return found if compute_uv or not found else found[1]

    flags = full_matrices, compute_uv, overwrite_a, check_finite
    if (a := arguments.matrix(a)) is None or not are_flags(*flags):
        return None
    if compute_uv and max(a.shape) * (max if full_matrices else min)(a.shape) >= 2**31:
        return None  # which SciPy refuses, and so asks for no such memory
    known = lapack_driver in ("gesdd", "gesvd")
    return request_for(SVD if compute_uv else SVDVALS, run, a) if known else None


@replacement(8, sides=1)
def lstsq(
    a: Any,
    b: Any,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> Request | None:
    def run(call: Factoring) -> Any:
        cutoff = np.finfo(call.dtype).eps if cond is None else cond
        if not (found := orthogonal.lstsq(call, a, b.reshape(len(a), -1), cutoff)):
            return None
        (x, residuals, rank, values), (m, n) = found, a.shape
        x, residuals = x.reshape(n, *b.shape[1:]), residuals.reshape(b.shape[1:])
        if is_old():
            residuals = residuals[()] if m > n == rank else np.empty(0, x.dtype)
            return np.asfortranarray(x), residuals, rank, values
        residuals = np.where(rank == n, residuals, np.nan) if m > n else np.empty(0)
        return x, residuals.astype(x.dtype), np.int64(rank), values

    from scipy.linalg import lstsq as original

    known = (lapack_driver or original.default_lapack_driver) in ("gelsd", "gelss")
    known &= (cond is None or 0 < cond < 1) and are_flags(overwrite_a, overwrite_b, check_finite)
    if not (known and (pair := arguments.with_sides(arguments.matrix(a), b))):
        return None
    a, b = pair
    if is_old():
        return request_for(LSTSQ, run, a, b)
    return Request(Workload(LSTSQ, common_type(a, b), len(a), a.shape[1], b.size // len(a)), run)


def _style() -> Style:
    return Style(order="F" if is_old() else "C")


REPLACEMENTS = {"eigh": eigh, "lstsq": lstsq, "qr": qr, "svd": svd}
