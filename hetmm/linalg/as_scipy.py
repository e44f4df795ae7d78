"""The functions of `scipy.linalg`. As there, float32 is worked on in float32.

SciPy 1.18 moved several to compiled code, which lays out its results and words its errors anew.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from hetmm.errors import warn_caller
from hetmm.host import blocks
from hetmm.host.copier import Channel
from hetmm.linalg import arguments, lapack
from hetmm.linalg.arguments import are_flags, over_stacks, replacement
from hetmm.linalg.lapack import Style
from hetmm.planning.factorizations import CHOLESKY, LU, SOLVE, TRIANGLE, TWO_TRIANGLES, Workload
from hetmm.runtime.factoring import Factoring, Request

_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
_IS_DEFINITE = {None: False, "gen": False, "general": False, "pos": True, "positive definite": True}


def _cholesky(
    clean: bool, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Request | None:
    """One that is not `clean` is `cho_factor`."""

    def run(call: Factoring) -> Any:
        by_columns = is_old() or (overwrite_a and a.flags.f_contiguous)
        style = Style(overwrite_a, check_finite, "F" if by_columns else "C")
        keeps = is_old() or (overwrite_a and a.flags.forc and a.dtype == call.dtype)
        if not (found := lapack.potrf(call, a, lower, style, clean or not keeps)):
            return None
        c, info = found
        if info and is_old():
            raise LinAlgError(f"{info}-th leading minor of the array is not positive definite")
        if info:
            raise LinAlgError(f"Internal potrf return info = [{info}] for slices [0].")
        return c if clean else (c, lower if is_old() else np.array(lower))

    if (a := arguments.square(a)) is None or not are_flags(lower, overwrite_a, check_finite):
        return None
    return request_for(CHOLESKY, run, a)


cholesky = replacement(1)(over_stacks(functools.partial(_cholesky, True)))
cho_factor = replacement(1)(over_stacks(functools.partial(_cholesky, False)))


@replacement(0, sides=1)
def cho_solve(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        return lapack.potrs(call, c, b, lower, Style(overwrite_b, check_finite))

    c, lower = c_and_lower
    if not (are_flags(lower, overwrite_b, check_finite) and (system := arguments.system(c, b))):
        return None
    c, b = system
    return request_for(TWO_TRIANGLES, run, c, b)


@replacement(0, sides=1)
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        how, style = _TRANSPOSITIONS[trans], Style(overwrite_b, check_finite)
        return lapack.trsm(call, a, b, False, lower, how, unit_diagonal, style)

    flags = lower, unit_diagonal, overwrite_b, check_finite
    if not (trans in _TRANSPOSITIONS and are_flags(*flags) and (system := arguments.system(a, b))):
        return None
    a, b = system
    return request_for(TRIANGLE, run, a, b)


@replacement(2)
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Request | None:
    def run(call: Factoring) -> tuple[np.ndarray, np.ndarray] | None:
        if (found := lapack.getrf(call, a, Style(overwrite_a))) and (info := found[2]):
            _warn(f"Diagonal number {info} is exactly zero. Singular matrix.")
        return found[:2] if found else None

    if (a := arguments.matrix(a)) is None or not are_flags(overwrite_a, check_finite):
        return None
    return request_for(LU, run, a)


@replacement(0, sides=1)
def lu_solve(
    lu_and_piv: tuple[Any, Any],
    b: Any,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        return lapack.getrs(call, lu, pivots, b, trans, Style(overwrite_b))

    lu, pivots = lu_and_piv
    known = arguments.is_one_of(trans, 0, 1, 2) and are_flags(overwrite_b, check_finite)
    if not (known and isinstance(lu, np.ndarray) and (system := arguments.system(lu, b))):
        return None
    (lu, b), pivots = system, arguments.pivots(pivots, lu)
    return None if pivots is None else request_for(TWO_TRIANGLES, run, lu, b)


@replacement(2)
@over_stacks
def lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
) -> Request | None:
    def run(call: Factoring) -> tuple[np.ndarray, ...] | None:
        if not (found := lapack.getrf(call, a, Style(order="C"))):
            return None
        order = list(range(len(a)))
        for i, j in enumerate(found[1].tolist()):
            order[i], order[j] = order[j], order[i]
        rows = np.argsort(order).astype(np.int32)
        l, u = call.copying(functools.partial(_triangles, found[0]))
        if permute_l or p_indices:
            return (l[rows], u) if permute_l else (rows, l, u)
        p = np.zeros((len(a), len(a)), l.real.dtype)
        p[np.arange(len(a)), rows] = 1
        return p, l, u

    flags = permute_l, overwrite_a, check_finite, p_indices
    if (a := arguments.matrix(a)) is None or a.size == 1 or not are_flags(*flags):
        return None
    return request_for(LU, run, a)


@replacement(2)
@over_stacks
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Request | None:
    def run(call: Factoring) -> Any:
        if (pivots := lapack.signed_pivots(call, a)) is None:
            return None
        wide = pivots.astype(np.promote_types(call.dtype, "float64"))
        with np.errstate(all="ignore"):
            return np.where(wide.all(axis=-1), wide.prod(axis=-1), 0)[()]

    if (a := arguments.square(a)) is None or not are_flags(overwrite_a, check_finite):
        return None
    return request_for(LU, run, a)


@replacement(2, sides=1)
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        style = _compiled(b, overwrite_b, check_finite)
        return _solution(call, a, b, assume_a, lower, transposed, style)

    flags = lower, overwrite_a, overwrite_b, check_finite, transposed
    if not (assume_a in _IS_DEFINITE and are_flags(*flags) and (system := arguments.system(a, b))):
        return None
    a, b = system
    dtype = common_type(a, b)
    if a.size == 1 or (transposed and dtype.startswith("complex")):
        return None
    return Request(Workload(SOLVE, dtype, len(a), len(a), b.size // len(a)), run)


@replacement(6)
@over_stacks
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Request | None:
    def run(call: Factoring) -> np.ndarray | None:
        style = _compiled(a, overwrite_a, check_finite)
        return _solution(call, a, None, assume_a, lower, False, style)

    known = assume_a in (None, "gen", "general", "pos")
    if (a := arguments.square(a)) is None or not are_flags(overwrite_a, check_finite, lower):
        return None
    return request_for(SOLVE, run, a, a) if known else None


def _solution(
    call: Factoring,
    a: np.ndarray,
    b: np.ndarray | None,
    assumed: str | None,
    lower: bool,
    transposed: bool,
    style: Style,
) -> np.ndarray | None:
    """With no `b`, the inverse. Triangular and tridiagonal matrices are left to the original."""
    from scipy.linalg import bandwidth

    if not assumed:
        widths = bandwidth(a.astype(a.dtype.newbyteorder("="), copy=False))  # it takes no other
        if not all(widths) or widths == (1, 1):
            return None
    definite = _IS_DEFINITE[assumed]
    if not (found := lapack.gesvx(call, a, b, lower if definite else None, transposed, style)):
        return None
    x, rcond = found
    if not rcond:
        raise LinAlgError("A singular matrix detected: slice(s) [0] are singular.")
    if rcond < np.finfo(call.dtype).eps:
        if call.workload.matrices > 1:
            return None  # the original's one warning names them all
        _warn(f"An ill-conditioned matrix detected: slice 0 has rcond = {rcond}.")
    if b is None and assumed in (None, "pos"):  # SciPy's inverse is as symmetric as the matrix
        for conjugated in (True, False)[: 1 + (call.dtype.kind == "c")]:
            if definite or blocks.is_symmetric(a, conjugated):
                blocks.mirror(x, conjugated)
                break
    return lapack.delivered(call, x, a if b is None else b, style)


def _triangles(lu: np.ndarray, channel: Channel) -> tuple[np.ndarray, np.ndarray]:
    """L and U. The larger of them takes the place of `lu`."""
    k = min(lu.shape)
    small, is_tall = np.zeros((k, k), lu.dtype), len(lu) > k
    moved, left = (small.T, lu[:k].T) if is_tall else (small, lu[:, :k])
    blocks.start_copy_below(channel, moved, left, 0, k)
    channel.settle()
    blocks.start_copy_below(channel, left, 0, 0, k)
    l, u = (lu, small) if is_tall else (small, lu)
    np.fill_diagonal(u, lu.diagonal())
    np.fill_diagonal(l, 1)
    return l, u


def request_for(
    operation: str, run: Callable[[Factoring], Any], a: np.ndarray, b: np.ndarray | None = None
) -> Request:
    from scipy.linalg.blas import find_best_blas_type

    dtype = find_best_blas_type((a,) if b is None else (a, b))[1]
    sides = 0 if b is None else b.size // len(a)
    return Request(Workload(operation, dtype.name, len(a), a.shape[1], sides), run)


def common_type(a: np.ndarray, b: np.ndarray) -> str:
    """In which SciPy's compiled code works on two arrays."""
    return dtype.name if (dtype := np.result_type(a, b)).kind in "fc" else "float64"


def _compiled(given: np.ndarray, overwrite: bool, check_finite: bool) -> Style:
    """Of SciPy's compiled `solve` and `inv`."""
    in_place = overwrite and given.flags.f_contiguous
    return Style(in_place, check_finite, "F" if in_place else "C")


def _warn(message: str) -> None:
    from scipy.linalg import LinAlgWarning

    warn_caller(message, LinAlgWarning)


@functools.cache
def is_old() -> bool:
    import scipy

    return np.lib.NumpyVersion(scipy.__version__) < "1.18.0rc1"


REPLACEMENTS = {
    "cho_factor": cho_factor,
    "cho_solve": cho_solve,
    "cholesky": cholesky,
    "det": det,
    "inv": inv,
    "lu": lu,
    "lu_factor": lu_factor,
    "lu_solve": lu_solve,
    "solve": solve,
    "solve_triangular": solve_triangular,
}
