"""The functions of `numpy.linalg`. As there, the arithmetic is always in double precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import linalg

from hetmm.linalg import arguments, lapack
from hetmm.linalg.arguments import replacement
from hetmm.planning.factorizations import CHOLESKY, LU, SOLVE, Workload
from hetmm.runtime.factoring import Factoring, Request

_IS_NUMPY_1 = np.__version__.startswith("1.")
_SlogdetResult: Any = type(linalg.slogdet(np.ones((0, 0))))  # NumPy gives it no public name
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
    "inv": inv,
    "slogdet": slogdet,
    "solve": solve,
}
