"""The functions of `numpy.linalg`. As there, the arithmetic is always in double precision."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy import linalg

from hetmm.linalg import arguments, lapack
from hetmm.planning.factorizations import CHOLESKY, LU, SOLVE, Workload
from hetmm.runtime.factoring import Factoring, briefly, perform
from hetmm.scheduler import Scheduler, session_of

_SlogdetResult: Any = type(linalg.slogdet(np.ones((0, 0))))  # NumPy gives it no public name


def cholesky(a: Any, /, *, upper: bool = False, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.cholesky`: the lower triangle L for which L·Lᴴ is `a`, or else Lᴴ.

    >>> cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 0.],
           [1., 3.]])
    """
    original: Any = _upper_cholesky if upper else linalg.cholesky
    session = session_of(scheduler)
    if (result := briefly(session, original, (a,), a, None, 1)) is not None:
        return result
    matrix: Any = arguments.squares(a)

    def ours(call: Factoring) -> np.ndarray | None:
        found = lapack.potrf(call, matrix, not upper, _style(matrix))
        return _checked(found, "Matrix is not positive definite")

    return perform(session, _workload(CHOLESKY, matrix), ours, partial(original, a))


def solve(a: Any, b: Any, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.solve`: the x for which a·x is `b`.

    >>> solve([[2.0, 1.0], [4.0, 4.0]], [4.0, 12.0])
    array([1., 2.])
    """
    session = session_of(scheduler)
    if (result := briefly(session, linalg.solve, (a, b), a, b, 2)) is not None:
        return result
    matrix, sides, vector = _broadcast(arguments.squares(a), arguments.plain(b))

    def ours(call: Factoring) -> np.ndarray | None:
        x = _checked(lapack.gesv(call, matrix, sides, _style(matrix, sides)), "Singular matrix")
        return x[..., 0] if vector and x is not None else x

    workload = _workload(SOLVE, matrix, sides)
    return perform(session, workload, ours, partial(linalg.solve, a, b))


def inv(a: Any, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.inv`."""
    session = session_of(scheduler)
    if (result := briefly(session, linalg.inv, (a,), a, a, 2)) is not None:
        return result
    matrix: Any = arguments.squares(a)

    def ours(call: Factoring) -> np.ndarray | None:
        return _checked(lapack.gesv(call, matrix, None, _style(matrix)), "Singular matrix")

    workload = _workload(SOLVE, matrix, matrix)
    return perform(session, workload, ours, partial(linalg.inv, a))


def slogdet(a: Any, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.slogdet`: the determinant's sign, and the logarithm of its magnitude."""
    session = session_of(scheduler)
    if (result := briefly(session, linalg.slogdet, (a,), a, None, 2)) is not None:
        return result
    matrix: Any = arguments.squares(a)

    def ours(call: Factoring) -> Any:
        if (pivots := lapack.signed_pivots(call, matrix)) is None:
            return None
        sizes, dtype = abs(pivots), _rounded(matrix)
        with np.errstate(all="ignore"):
            signs = np.where(sizes, pivots / sizes, 0)
            sign, logarithm = signs.prod(axis=-1) + 0, np.log(sizes).sum(axis=-1)  # never -0
        return _SlogdetResult(sign.astype(dtype), logarithm.astype(np.finfo(dtype).dtype))

    workload = _workload(LU, matrix)
    return perform(session, workload, ours, partial(linalg.slogdet, a))


def _upper_cholesky(a: Any) -> Any:
    return linalg.cholesky(a, upper=True)


def _broadcast(a: np.ndarray | None, b: np.ndarray | None) -> tuple[Any, Any, bool]:
    """As stacks of matrices of one shape, and whether `b` is a vector. Both are None if not."""
    refused = None, None, False
    if a is None or b is None or b.ndim == 0:
        return refused
    if b.ndim < a.ndim > 2 and np.__version__.startswith("1."):  # which has other rules for these
        return refused
    b = b[:, np.newaxis] if (vector := b.ndim == 1) else b
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        return refused
    a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    return (a, b, vector) if a.shape[-1] == b.shape[-2] else refused


def _workload(operation: str, a: np.ndarray | None, b: np.ndarray | None = None) -> Workload | None:
    if a is None:
        return None
    given, sides = ((a,), 0) if b is None else ((a, b), b.shape[-1])
    dtype = "complex128" if _rounded(*given).kind == "c" else "float64"
    return Workload(operation, dtype, a.shape[-2], a.shape[-1], sides, math.prod(a.shape[:-2]))


def _rounded(*arrays: np.ndarray) -> np.dtype:
    """The result's type. Integers count as float64."""
    return np.result_type(*(x.dtype.char if x.dtype.kind in "fc" else "d" for x in arrays))


def _style(*arrays: np.ndarray) -> lapack.Style:
    return lapack.Style(order="C", rounded=_rounded(*arrays))


def _checked(found: tuple[np.ndarray, int] | None, message: str) -> np.ndarray | None:
    if found and found[1]:
        raise linalg.LinAlgError(message)
    return found[0] if found else None
