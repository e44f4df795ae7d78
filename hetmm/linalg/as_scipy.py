"""The functions of `scipy.linalg`, which they need. As there, float32 is worked on in float32."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hetmm.errors import warn_caller
from hetmm.linalg import arguments, lapack
from hetmm.linalg.lapack import Style
from hetmm.planning.factorizations import LU, TRIANGLE, TWO_TRIANGLES, Workload
from hetmm.runtime.factoring import Factoring, briefly, perform
from hetmm.scheduler import Scheduler, session_of

_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


def cho_solve(
    c_and_lower: tuple[Any, bool],
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `scipy.linalg.cho_solve`: solve A·x = b, given a Cholesky factor of A."""
    c, lower = c_and_lower
    original, given = _scipy().cho_solve, ((c, lower), b, overwrite_b, check_finite)
    session = session_of(scheduler)
    if (result := briefly(session, original, given, c, b, 0)) is not None:
        return result
    system: Any = arguments.are_flags(lower, overwrite_b, check_finite) and arguments.system(c, b)
    return perform(
        session,
        _workload(TWO_TRIANGLES, system),
        lambda call: lapack.potrs(
            call, system[0], system[1], lower, Style(overwrite_b, check_finite)
        ),
        lambda: original(*given),
    )


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `scipy.linalg.solve_triangular`: solve a·x = b, for one triangle of `a`."""
    flags = lower, unit_diagonal, overwrite_b, check_finite
    original, given = _scipy().solve_triangular, (a, b, trans, *flags)
    session = session_of(scheduler)
    if (result := briefly(session, original, given, a, b, 0)) is not None:
        return result
    known = isinstance(trans, (int, np.integer, str)) and trans in _TRANSPOSITIONS
    system: Any = known and arguments.are_flags(*flags) and arguments.system(a, b)

    def ours(call: Factoring) -> np.ndarray | None:
        how, style = _TRANSPOSITIONS[trans], Style(overwrite_b, check_finite)
        return lapack.trtrs(call, system[0], system[1], lower, how, unit_diagonal, style)

    return perform(session, _workload(TRIANGLE, system), ours, lambda: original(*given))


def lu_factor(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `scipy.linalg.lu_factor`: L and U in one matrix, and the row that each changed with."""
    original, given = _scipy().lu_factor, (a, overwrite_a, check_finite)
    session = session_of(scheduler)
    if (result := briefly(session, original, given, a, None, 2)) is not None:
        return result
    matrix: Any = arguments.plain(a) if arguments.are_flags(overwrite_a, check_finite) else None
    workload = None
    if matrix is not None and matrix.ndim == 2:
        workload = Workload(LU, _dtype(matrix), len(matrix), matrix.shape[1])

    def ours(call: Factoring) -> tuple[np.ndarray, np.ndarray] | None:
        if (found := lapack.getrf(call, matrix, Style(overwrite_a))) and (info := found[2]):
            message = f"Diagonal number {info} is exactly zero. Singular matrix."
            warn_caller(message, _scipy().LinAlgWarning)
        return found[:2] if found else None

    return perform(session, workload, ours, lambda: original(*given))


def lu_solve(
    lu_and_piv: tuple[Any, Any],
    b: Any,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `scipy.linalg.lu_solve`: solve A·x = b, given what `lu_factor` made of A."""
    lu, piv = lu_and_piv
    original, given = _scipy().lu_solve, ((lu, piv), b, trans, overwrite_b, check_finite)
    session = session_of(scheduler)
    if (result := briefly(session, original, given, lu, b, 0)) is not None:
        return result
    known = isinstance(trans, (int, np.integer)) and trans in _TRANSPOSITIONS
    known = known and isinstance(lu, np.ndarray) and arguments.are_flags(overwrite_b, check_finite)
    system: Any = known and arguments.system(lu, b)
    pivots: Any = arguments.plain(piv)
    if pivots is None or pivots.dtype.kind not in "iu" or pivots.shape != np.shape(lu)[:1]:
        system = None
    return perform(
        session,
        _workload(TWO_TRIANGLES, system),
        lambda call: lapack.getrs(call, system[0], pivots, system[1], trans, Style(overwrite_b)),
        lambda: original(*given),
    )


@functools.cache
def _scipy() -> Any:
    import scipy.linalg

    return scipy.linalg


def _dtype(*arrays: np.ndarray) -> str:
    return _scipy().blas.find_best_blas_type(arrays)[1].name


def _workload(operation: str, system: tuple[np.ndarray, np.ndarray] | None) -> Workload | None:
    if not system:
        return None
    a, b = system
    return Workload(operation, _dtype(a, b), len(a), len(a), b.size // len(a))
