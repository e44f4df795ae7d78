"""Factorizations and solves on every engine, with the interfaces of NumPy and SciPy.

Each function takes the arguments of its original, and gives its results and errors. It also takes
a `scheduler`, which is the default one unless it is given. Those that follow SciPy need it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from numpy import linalg as _numpy

from hetmm.linalg import as_numpy, as_scipy
from hetmm.linalg.arguments import Replacement
from hetmm.runtime.factoring import attempt
from hetmm.runtime.report import TOO_BRIEF
from hetmm.scheduler import Scheduler, session_of

__all__ = [
    "cho_solve",
    "cholesky",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
]


def cholesky(a: Any, /, *, upper: bool = False, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.cholesky`: the lower triangle L for which L·Lᴴ is `a`, or else Lᴴ.

    >>> cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 0.],
           [1., 3.]])
    """
    keywords = {"upper": upper} if upper else {}  # NumPy 1 has no such keyword
    return _call(as_numpy.cholesky, _numpy.cholesky, scheduler, (a,), keywords)


def solve(a: Any, b: Any, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.solve`: the x for which a·x is `b`.

    >>> solve([[2.0, 1.0], [4.0, 4.0]], [4.0, 12.0])
    array([1., 2.])
    """
    return _call(as_numpy.solve, _numpy.solve, scheduler, (a, b), {})


def inv(a: Any, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.inv`."""
    return _call(as_numpy.inv, _numpy.inv, scheduler, (a,), {})


def slogdet(a: Any, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.slogdet`: the determinant's sign, and the logarithm of its magnitude."""
    return _call(as_numpy.slogdet, _numpy.slogdet, scheduler, (a,), {})


def qr(a: Any, mode: str = "reduced", *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.qr`, and with its signs: orthonormal columns Q, and an upper triangle R."""
    return _call(as_numpy.qr, _numpy.qr, scheduler, (a, mode), {})


def lstsq(a: Any, b: Any, rcond: float | None = None, *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.lstsq`: the x that brings a·x nearest to `b`, and what is known of it.

    That is the squared residuals, the rank of `a` and its singular values.
    """
    return _call(as_numpy.lstsq, _numpy.lstsq, scheduler, (a, b, rcond), {})


def eigh(a: Any, UPLO: str = "L", *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.eigh`: the eigenvalues of a Hermitian matrix, and its eigenvectors.

    A vector's sign, or its phase if it is complex, may differ from NumPy's.
    """
    return _call(as_numpy.eigh, _numpy.eigh, scheduler, (a, UPLO), {})


def eigvalsh(a: Any, UPLO: str = "L", *, scheduler: Scheduler | None = None) -> Any:
    """As `numpy.linalg.eigvalsh`: the eigenvalues of a Hermitian matrix, ascending."""
    return _call(as_numpy.eigvalsh, _numpy.eigvalsh, scheduler, (a, UPLO), {})


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `numpy.linalg.svd`: U, the singular values, and Vᴴ.

    The sign or phase that a column of U shares with its row of Vᴴ may differ from NumPy's.
    """
    return _call(as_numpy.svd, _numpy.svd, scheduler, (a, full_matrices, compute_uv, hermitian), {})


def cho_solve(
    c_and_lower: tuple[Any, bool],
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `scipy.linalg.cho_solve`: solve A·x = b, given a Cholesky factor of A."""
    given = c_and_lower, b, overwrite_b, check_finite
    return _call(as_scipy.cho_solve, _scipy().cho_solve, scheduler, given, {})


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
    given = a, b, trans, lower, unit_diagonal, overwrite_b, check_finite
    return _call(as_scipy.solve_triangular, _scipy().solve_triangular, scheduler, given, {})


def lu_factor(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    scheduler: Scheduler | None = None,
) -> Any:
    """As `scipy.linalg.lu_factor`: L and U in one matrix, and the row that each changed with."""
    given = a, overwrite_a, check_finite
    return _call(as_scipy.lu_factor, _scipy().lu_factor, scheduler, given, {})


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
    given = lu_and_piv, b, trans, overwrite_b, check_finite
    return _call(as_scipy.lu_solve, _scipy().lu_solve, scheduler, given, {})


def _call(
    ours: Replacement,
    original: Callable[..., Any],
    scheduler: Scheduler | None,
    given: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    session = session_of(scheduler)
    if (flops := ours.rough_flops(given, keywords)) < session.brief_flops[ours]:
        start = perf_counter()
        result = original(*given, **keywords)
        session.record((perf_counter() - start, flops, TOO_BRIEF))
        return result
    with attempt(session, ours.request(given, keywords)) as found:
        return original(*given, **keywords) if found is None else found


@functools.cache
def _scipy() -> Any:
    import scipy.linalg

    return scipy.linalg
