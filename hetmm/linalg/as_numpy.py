"""The functions of `numpy.linalg`. As there, the arithmetic is always in double precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy import linalg

from hetmm.linalg import arguments, lapack, orthogonal
from hetmm.linalg.arguments import over_stacks, replacement
from hetmm.planning.factorizations import (
    CHOLESKY,
    EIGH,
    EIGVALSH,
    LSTSQ,
    LU,
    QR,
    QR_FOR_R,
    SOLVE,
    SVD,
    SVDVALS,
    Workload,
)
from hetmm.runtime.factoring import Factoring, Request

_IS_NUMPY_1 = np.__version__.startswith("1.")
_RCOND = -1 if _IS_NUMPY_1 else None  # where the original warns if it is not given
_SlogdetResult, _QRResult, _EighResult, _SVDResult = (  # NumPy gives these no public names
    cast(Any, type(function(np.ones((0, 0)))))
    for function in cast(Any, (linalg.slogdet, linalg.qr, linalg.eigh, linalg.svd))
)
_WIDEST_LOGARITHM = 1400  # its exponential is far out of range, and that of its half is not


@replacement(1)
def cholesky(a: Any, /, *, upper: bool = False) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        found = lapack.potrf(call, a, not upper, _style(a))
        return _checked(found, "Matrix is not positive definite")

    return None if (a := arguments.squares(a)) is None else _request(CHOLESKY, run, a)


@replacement(2, sides=1)
def solve(a: Any, b: Any) -> Request | None:
    if (a := arguments.squares(a)) is None or (b := arguments.plain(b)) is None or not b.ndim:
        return None
    if _IS_NUMPY_1 and b.ndim < a.ndim > 2:  # which has other rules for these
        return None
    b = b[:, np.newaxis] if (is_vector := b.ndim == 1) else b
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b)) if stack else (a, b)

    def run(call: Factoring) -> np.ndarray | None:
        x = _checked(lapack.gesv(call, a, b, _style(a, b)), "Singular matrix")
        return x[..., 0] if is_vector and x is not None else x

    return _request(SOLVE, run, a, b) if a.shape[-1] == b.shape[-2] else None


@replacement(8)
def inv(a: Any) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        return _checked(lapack.gesv(call, a, None, _style(a)), "Singular matrix")

    return None if (a := arguments.squares(a)) is None else _request(SOLVE, run, a, a)


@replacement(2)
def slogdet(a: Any) -> Request | None:
    def run(call: Factoring) -> Any:
        if not (found := _sign_and_logarithm(call, a)):
            return None
        dtype = _rounded(a)
        return _SlogdetResult(found[0].astype(dtype), found[1].astype(np.finfo(dtype).dtype))

    return None if (a := arguments.squares(a)) is None else _request(LU, run, a)


@replacement(2)
def det(a: Any) -> Request | None:
    def run(call: Factoring) -> Any:
        """NumPy ends it, on 2 × 2 matrices, so that it overflows and warns as it always does."""
        if not (found := _sign_and_logarithm(call, a)):
            return None
        sign, logarithm = found
        root = np.exp(np.clip(logarithm, -_WIDEST_LOGARITHM, _WIDEST_LOGARITHM) / 2)
        small = np.zeros((*a.shape[:-2], 2, 2), call.dtype)
        small[..., 0, 0], small[..., 1, 1] = sign * root, root
        return linalg.det(small).astype(_rounded(a))

    return None if (a := arguments.squares(a)) is None else _request(LU, run, a)


@replacement(6)
@over_stacks
def qr(a: Any, mode: str = "reduced") -> Request | None:
    def run(call: Factoring) -> Any:
        if mode == "raw":
            by_columns = a.flags.f_contiguous and not a.flags.c_contiguous
            both = orthogonal.geqrf(call, a, _style(a)._replace(order="F" if by_columns else "C"))
            return both and (both[0].T, both[1])
        rows = len(a) if mode == "complete" else min(a.shape)
        found = orthogonal.qr(call, a, rows * (mode != "r"), rows, _style(a))
        return found and (found[1] if mode == "r" else _QRResult(*found))

    if (a := arguments.matrix(a)) is None or mode not in ("reduced", "complete", "r", "raw"):
        return None
    return _request(QR_FOR_R if mode in ("r", "raw") else QR, run, a)


def _eigh(vectors: bool, a: Any, UPLO: str = "L") -> Request | None:
    def run(call: Factoring) -> Any:
        found = orthogonal.eigh(call, a, UPLO in "Ll", range(len(a) * vectors), _style(a))
        return found and (_EighResult(*found) if vectors else found[0])

    if (a := arguments.square(a)) is None or UPLO not in ("L", "U", "l", "u"):
        return None
    return _request(EIGH if vectors else EIGVALSH, run, a)


eigh = replacement(10)(over_stacks(functools.partial(_eigh, True)))
eigvalsh = replacement(6)(over_stacks(functools.partial(_eigh, False)))


@replacement(12)
@over_stacks
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Request | None:
    def run(call: Factoring) -> Any:
        if not hermitian:
            found = orthogonal.svd(call, a, bool(compute_uv), bool(full_matrices), _style(a))
            return found and (_SVDResult(*found) if compute_uv else found[1])
        wanted = range(len(a) * bool(compute_uv))
        if not (pair := orthogonal.eigh(call, a, True, wanted, _style(a))):
            return None
        order = np.argsort(abs(pair[0]))[::-1]
        values = pair[0][order]
        if not compute_uv:
            return abs(values)
        u = pair[1].take(order, axis=1)
        return _SVDResult(u, abs(values), (u * np.copysign(1, values)).T.conj())

    a = arguments.square(a) if hermitian else arguments.matrix(a)
    operations = (EIGVALSH, EIGH) if hermitian else (SVDVALS, SVD)
    return None if a is None else _request(operations[bool(compute_uv)], run, a)


@replacement(8, sides=1)
def lstsq(a: Any, b: Any, rcond: float | None = _RCOND) -> Request | None:
    def run(call: Factoring) -> Any:
        cutoff = np.finfo(float).eps * max(a.shape) if rcond is None else rcond
        if not (found := orthogonal.lstsq(call, a, b.reshape(len(a), -1), cutoff)):
            return None
        (x, residuals, rank, values), (m, n), dtype = found, a.shape, _rounded(a, b)
        x, real = x.reshape(n, *b.shape[1:]).astype(dtype), np.finfo(dtype).dtype
        residuals = residuals if m > n == rank else residuals[:0]
        return x, residuals.astype(real), np.intc(rank), values.astype(real)

    if not (
        (rcond is None or 0 < rcond < 1) and (pair := arguments.with_sides(arguments.matrix(a), b))
    ):
        return None
    a, b = pair
    return _request(LSTSQ, run, a, b.reshape(len(a), -1))


def _sign_and_logarithm(call: Factoring, a: np.ndarray) -> tuple[Any, Any] | None:
    if (pivots := lapack.signed_pivots(call, a)) is None:
        return None
    sizes = abs(pivots)
    with np.errstate(all="ignore"):
        signs = np.where(sizes, pivots / sizes, 0)
        return signs.prod(axis=-1) + 0, np.log(sizes).sum(axis=-1)  # never -0


def _request(
    operation: str, run: Callable[[Factoring], Any], a: np.ndarray, b: np.ndarray | None = None
) -> Request:
    given, sides = ((a,), 0) if b is None else ((a, b), b.shape[-1])
    dtype = "complex128" if any(x.dtype.kind == "c" for x in given) else "float64"
    *stack, m, n = a.shape
    return Request(Workload(operation, dtype, m, n, sides, math.prod(stack)), run)


def _rounded(*arrays: np.ndarray) -> np.dtype:
    """The result's type. Integers count as float64."""
    return np.result_type(*(x.dtype.char if x.dtype.kind in "fc" else "d" for x in arrays))


def _style(*arrays: np.ndarray) -> lapack.Style:
    return lapack.Style(order="C", rounded=_rounded(*arrays))


def _checked(found: tuple[np.ndarray, int] | None, message: str) -> np.ndarray | None:
    if found and found[1]:
        raise linalg.LinAlgError(message)
    return found[0] if found else None


REPLACEMENTS = {
    "cholesky": cholesky,
    "det": det,
    "eigh": eigh,
    "eigvalsh": eigvalsh,
    "inv": inv,
    "lstsq": lstsq,
    "qr": qr,
    "slogdet": slogdet,
    "solve": solve,
    "svd": svd,
}
