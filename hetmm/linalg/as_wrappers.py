"""SciPy's wrappers of single routines, in `scipy.linalg.lapack` and `scipy.linalg.blas`.

Each reader is first given the routine's type. It takes only arrays that convert to that safely.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hetmm.linalg import arguments, lapack, orthogonal
from hetmm.linalg.arguments import Replacement, are_flags, is_one_of, replacement
from hetmm.linalg.lapack import Style
from hetmm.planning.factorizations import CHOLESKY, LU, QR_FOR_R, TRIANGLE, TWO_TRIANGLES, Workload
from hetmm.runtime.factoring import Factoring, Request

_DTYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128"}


def potrf(
    dtype: str, a: Any, lower: int = 0, clean: int = 1, overwrite_a: int = 0
) -> Request | None:
    def run(call: Factoring) -> Any:
        return lapack.potrf(call, a, bool(lower), Style(bool(overwrite_a)), bool(clean))

    if (a := arguments.square(a)) is None or not are_flags(lower, clean, overwrite_a):
        return None
    return _request(CHOLESKY, dtype, run, a)


def potrs(dtype: str, c: Any, b: Any, lower: int = 0, overwrite_b: int = 0) -> Request | None:
    def run(call: Factoring) -> Any:
        return _with_info(lapack.potrs(call, c, b, bool(lower), Style(bool(overwrite_b))))

    if not (are_flags(lower, overwrite_b) and (system := arguments.system(c, b))):
        return None
    c, b = system
    return _request(TWO_TRIANGLES, dtype, run, c, b)


def potri(dtype: str, c: Any, lower: int = 0, overwrite_c: int = 0) -> Request | None:
    def run(call: Factoring) -> Any:
        return _with_info(lapack.potri(call, c, bool(lower), Style(bool(overwrite_c))))

    if (c := arguments.square(c)) is None or not are_flags(lower, overwrite_c):
        return None
    return _request(TWO_TRIANGLES, dtype, run, c, c)


def getrf(dtype: str, a: Any, overwrite_a: int = 0) -> Request | None:
    def run(call: Factoring) -> Any:
        return lapack.getrf(call, a, Style(bool(overwrite_a)))

    if (a := arguments.matrix(a)) is None or not are_flags(overwrite_a):
        return None
    return _request(LU, dtype, run, a)


def getrs(
    dtype: str, lu: Any, piv: Any, b: Any, trans: int = 0, overwrite_b: int = 0
) -> Request | None:
    def run(call: Factoring) -> Any:
        return _with_info(lapack.getrs(call, lu, piv, b, trans, Style(bool(overwrite_b))))

    known = is_one_of(trans, 0, 1, 2) and are_flags(overwrite_b)
    if not (known and (system := arguments.system(lu, b))):
        return None
    (lu, b), piv = system, arguments.pivots(piv, system[0])
    return None if piv is None else _request(TWO_TRIANGLES, dtype, run, lu, b)


def trtrs(
    dtype: str,
    a: Any,
    b: Any,
    lower: int = 0,
    trans: int = 0,
    unitdiag: int = 0,
    lda: int | None = None,
    overwrite_b: int = 0,
) -> Request | None:
    def run(call: Factoring) -> Any:
        how = bool(lower), trans, bool(unitdiag), Style(bool(overwrite_b))
        return _with_info(lapack.trsm(call, a, b, False, *how))

    known = lda is None and is_one_of(trans, 0, 1, 2) and are_flags(lower, unitdiag, overwrite_b)
    if not (known and (system := arguments.system(a, b))):
        return None
    a, b = system
    return _request(TRIANGLE, dtype, run, a, b)


def trsm(
    dtype: str,
    alpha: complex,
    a: Any,
    b: Any,
    side: int = 0,
    lower: int = 0,
    trans_a: int = 0,
    diag: int = 0,
    overwrite_b: int = 0,
) -> Request | None:
    def run(call: Factoring) -> Any:
        how = bool(side), bool(lower), trans_a, bool(diag), Style(bool(overwrite_b))
        if (x := lapack.trsm(call, a, b, *how)) is not None and alpha != 1:
            with np.errstate(all="ignore"):
                x *= call.dtype.type(alpha)
        return x

    if not (is_one_of(trans_a, 0, 1, 2) and are_flags(side, lower, diag, overwrite_b)):
        return None
    if (a := arguments.square(a)) is None or (b := arguments.matrix(b)) is None:
        return None
    scales = np.ndim(alpha) == 0 and np.can_cast(np.result_type(alpha), dtype, "same_kind")
    suits = scales and alpha != 0 and b.shape[int(side)] == len(a)
    return _request(TRIANGLE, dtype, run, a, b) if suits else None


def geqrf(dtype: str, a: Any, lwork: int | None = None, overwrite_a: int = 0) -> Request | None:
    def run(call: Factoring) -> Any:
        work = np.zeros(3 * a.shape[1] if lwork is None else lwork, dtype)
        work[0] = len(work)  # the size that LAPACK would like, and hetmm needs none
        found = orthogonal.geqrf(call, a, Style(bool(overwrite_a)))
        return found and (*found, work, 0)

    if (a := arguments.matrix(a)) is None or not are_flags(overwrite_a):
        return None
    is_query = lwork is not None and operator.index(lwork) < a.shape[1]
    return None if is_query else _request(QR_FOR_R, dtype, run, a)


def _request(
    operation: str,
    dtype: str,
    run: Callable[[Factoring], Any],
    a: np.ndarray,
    b: np.ndarray | None = None,
) -> Request | None:
    if not all(x is None or np.can_cast(x.dtype, dtype) for x in (a, b)):
        return None
    sides = 0 if b is None else b.size // len(a)
    return Request(Workload(operation, dtype, len(a), a.shape[1], sides), run)


def _with_info(result: np.ndarray | None) -> tuple[np.ndarray, int] | None:
    return None if result is None else (result, 0)


def _in_each_type(*rows: tuple[Callable[..., Any], Any]) -> dict[str, Replacement]:
    return {
        letter + reader.__name__: make(functools.partial(reader, dtype))
        for reader, make in rows
        for letter, dtype in _DTYPES.items()
    }


LAPACK = _in_each_type(
    (potrf, replacement(1)),
    (potrs, replacement(0, sides=1)),
    (potri, replacement(2)),
    (geqrf, replacement(4)),
    (getrf, replacement(2)),
    (getrs, replacement(0, sides=2)),
    (trtrs, replacement(0, sides=1)),
)
BLAS = _in_each_type((trsm, replacement(0, matrix=1, sides=2)))
