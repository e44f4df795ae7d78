"""LAPACK's routines, with its conventions, on the engines. The replacements are thin on these.

Each takes a `Factoring` and arrays of any layout and numeric type, whose shapes agree and are not
empty. Each returns None, with its arguments unchanged, if the original must do the call: as when
they hold inf or NaN. `info` counts from 1, and pivots from 0, as in SciPy's wrappers. `trans` is
0 for A, 1 for its transpose, and 2 for its conjugate transpose.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from hetmm.engines.matrices import Matrix, Operand, Outcome, Part, Routine
from hetmm.host import blocks
from hetmm.host.copier import Channel
from hetmm.linalg import condition, halving, host
from hetmm.operands.leases import will_write
from hetmm.runtime.factoring import Factoring


class Style(NamedTuple):
    """What a caller wants besides the mathematics. The defaults are those of SciPy's wrappers."""

    overwrite: bool = False
    """The result replaces its argument, if that lies as the result would."""
    check_finite: bool = False
    """The original gets the call even if inf or NaN is only where LAPACK would not look."""
    order: Literal["C", "F"] = "F"
    rounded: np.dtype | None = None
    """The result's type, if it is narrower than that of the arithmetic."""


def potrf(
    call: Factoring, a: np.ndarray, lower: bool, style: Style, clean: bool = True
) -> tuple[np.ndarray, int] | None:
    """The factor of a matrix or a stack. Its other triangle is zeros if `clean`, or else `a`'s.

    If `info` is not 0, the rows and columns before that one are factored, and the rest is `a`'s.
    """
    c = empty(call, a.shape, style)
    for index in np.ndindex(a.shape[:-2]):
        source, target = (x[index].T if lower else x[index] for x in (a, c))
        parts, below = (Part.HERMITIAN, Part.UPPER), 0 if clean else source
        operand = Operand(source.shape, source, target, *parts, below, style.check_finite)
        if (outcome := run(call, halving.cholesky, operand)) is Outcome.DECLINED:
            return None
        if info := _first(~(target.diagonal().real > 0)):
            call.copying(partial(_restore, operand, info - 1))
            break
        if outcome is not Outcome.DONE:
            return None
    return delivered(call, c, a, style), info


def potrs(
    call: Factoring, c: np.ndarray, b: np.ndarray, lower: bool, style: Style
) -> np.ndarray | None:
    def steps(u: Matrix, x: Matrix) -> None:
        halving.cholesky_solve(u.T.H if lower else u, x)

    return _solved(call, steps, _triangle(c, lower, False, style), b, style)


def potri(call: Factoring, c: np.ndarray, lower: bool, style: Style) -> np.ndarray | None:
    """One triangle of the inverse, beside the other triangle of the factor."""
    inverse, factor = empty(call, c.shape, style), _triangle(c, lower, False, style)
    target = inverse.T if lower else inverse
    operand = Operand(c.shape, None, target, writes=Part.HERMITIAN, below=factor.source)
    if c.diagonal().all() and run(call, halving.cholesky_solve, factor, operand) is Outcome.DONE:
        return delivered(call, inverse, c, style)
    return None


def getrf(
    call: Factoring, a: np.ndarray, style: Style
) -> tuple[np.ndarray, np.ndarray, int] | None:
    """The factors, the pivots and `info`."""
    lu, pivots = empty(call, a.shape, style), np.zeros(min(a.shape), np.int32)
    operand = Operand(a.shape, a, lu, by_columns=True)
    if run(call, halving.lu, operand, pivots=pivots) is not Outcome.DONE:
        return None
    return delivered(call, lu, a, style), pivots, _first(lu.diagonal() == 0)


def getrs(
    call: Factoring, lu: np.ndarray, pivots: np.ndarray, b: np.ndarray, trans: int, style: Style
) -> np.ndarray | None:
    def steps(factors: Matrix, x: Matrix) -> None:
        halving.lu_solve((factors, factors.T, factors.H)[trans], x)

    if pivots.min() < 0 or pivots.max() >= len(lu):
        return None
    return _solved(call, steps, Operand(lu.shape, lu), b, style, pivots.astype(np.int32))


def trsm(
    call: Factoring,
    a: np.ndarray,
    b: np.ndarray,
    right: bool,
    lower: bool,
    trans: int,
    unit: bool,
    style: Style,
) -> np.ndarray | None:
    """With alpha = 1. On the `right`, X·op(A) = B is solved as op(A)ᵀ·Xᵀ = Bᵀ.

    A zero on the diagonal is left to the original, which finds it at once.
    """

    def steps(u: Matrix, x: Matrix) -> None:
        is_lower = (lower != bool(trans)) != right
        t = (u.T if is_lower else u)._replace(conjugated=trans == 2)
        halving.solve_triangular(t, x, is_lower, unit)

    if not (unit or a.diagonal().all()):
        return None
    return _solved(call, steps, _triangle(a, lower, unit, style), b, style, transposed=right)


def gesv(
    call: Factoring, a: np.ndarray, b: np.ndarray | None, style: Style
) -> tuple[np.ndarray, int] | None:
    """Of matrices, or of stacks of one shape. With no `b`, it is the inverse.

    If `info` is not 0, a matrix is singular, and the solution is undefined.
    """
    x = empty(call, (a if b is None else b).shape, style)
    for index in np.ndindex(a.shape[:-2]):
        matrix, diagonal, pivots = _to_factor(call, a[index])
        sides = Operand(x.shape[-2:], None if b is None else b[index], x[index])
        if (outcome := run(call, halving.solve, matrix, sides, pivots=pivots)) is Outcome.DECLINED:
            return None
        if info := _first(diagonal == 0):
            return x, info
        if outcome is not Outcome.DONE:
            return None
    return x, 0


def gesvx(
    call: Factoring,
    a: np.ndarray,
    b: np.ndarray | None,
    lower: bool | None,
    transposed: bool,
    style: Style,
) -> tuple[np.ndarray, float] | None:
    """A new array with the solution or the inverse, and the reciprocal of `a`'s condition number.

    Unless `lower` is None, that triangle is of a positive definite matrix. The reciprocal is 0 if
    the matrix is not so, or is singular. Above the type's epsilon it is only a lower bound, since
    the matrix's norm takes the host longer than the solution takes a device.
    """

    def steps(factors: Matrix, x: Matrix, probes: Matrix) -> None:
        def solve(y: Matrix, adjoint: bool) -> None:
            if lower is None:
                halving.lu_solve(factors.H if adjoint else factors, y)
            else:
                halving.cholesky_solve(factors.T.H if lower else factors, y)

        (halving.lu if lower is None else halving.cholesky)(factors)
        inverse_norms.append(condition.inverse_norm(solve, probes))
        solve(x, transposed)

    matrix, diagonal, pivots = _to_factor(call, a.T if lower else a)
    if lower is not None:
        matrix = matrix._replace(reads=Part.HERMITIAN, checks_below=style.check_finite)
        matrix = matrix._replace(by_columns=False)
    x, inverse_norms = empty(call, (a if b is None else b).shape, style), list[float]()
    source, target = (y if y is None or y.ndim == 2 else y[:, np.newaxis] for y in (b, x))
    others = Operand((len(a), x.size // len(a)), source, target), Operand((len(a), 2), None)
    outcome = run(call, steps, matrix, *others, pivots=pivots if lower is None else None)
    if outcome is Outcome.DECLINED:
        return None
    if not (diagonal.all() if lower is None else (diagonal.real > 0).all()):
        return x, 0.0
    if outcome is not Outcome.DONE:
        return None
    norm = 2 * len(a) * call.copying(partial(blocks.bound_on_parts, matrix=a))
    if not 0 < norm * inverse_norms[-1] < 1 / float(np.finfo(call.dtype).eps):
        norm = condition.norm(a, lower)
    rcond = 1 / norm / inverse_norms[-1]
    return (x, rcond) if rcond > 0 else None


def signed_pivots(call: Factoring, a: np.ndarray) -> np.ndarray | None:
    """For each matrix of a stack, numbers whose product is its determinant. Only they come back."""
    signed = np.empty(a.shape[:-1], call.dtype)
    for index in np.ndindex(a.shape[:-2]):
        matrix, diagonal, pivots = _to_factor(call, a[index])
        if run(call, halving.lu, matrix, pivots=pivots) is not Outcome.DONE:
            return None
        signed[index] = np.where(pivots == np.arange(len(pivots)), 1, -1) * diagonal
    return signed


def run(
    call: Factoring,
    steps: Callable[..., None],
    *operands: Operand,
    pivots: np.ndarray | None = None,
    halves: bool = True,
) -> Outcome:
    """On a device if it fits, or else by `halves` on the host.

    The sources stay whole, so after a fault it all begins again, on the engines that are left.
    """
    routine, outcome = Routine(steps, operands, call.dtype, pivots), Outcome.AGAIN
    while outcome is Outcome.AGAIN:
        if plan := call.residence(operands):
            outcome = call.on_device(routine, plan)
        elif halves and call.is_worth_halving():
            outcome = host.run(call, routine)
        else:
            outcome = Outcome.DECLINED
    return outcome


def _solved(
    call: Factoring,
    steps: Callable[..., None],
    matrix: Operand,
    b: np.ndarray,
    style: Style,
    pivots: np.ndarray | None = None,
    transposed: bool = False,
) -> np.ndarray | None:
    x = empty(call, b.shape, style)
    source, target = (y[:, np.newaxis] if b.ndim == 1 else y.T if transposed else y for y in (b, x))
    outcome = run(call, steps, matrix, Operand(source.shape, source, target), pivots=pivots)
    return delivered(call, x, b, style) if outcome is Outcome.DONE else None


def _triangle(a: np.ndarray, lower: bool, unit: bool, style: Style) -> Operand:
    part = Part.ABOVE if unit else Part.UPPER
    return Operand(a.shape, a.T if lower else a, reads=part, checks_below=style.check_finite)


def _to_factor(call: Factoring, a: np.ndarray) -> tuple[Operand, np.ndarray, np.ndarray]:
    """A square of whose LU only these are wanted: the diagonal, and the pivots."""
    diagonal = np.empty(len(a), call.dtype)
    operand = Operand(a.shape, a, diagonal[:, np.newaxis], writes=Part.DIAGONAL, by_columns=True)
    return operand, diagonal, np.zeros(len(a), np.int32)


def empty(call: Factoring, shape: tuple[int, ...], style: Style) -> np.ndarray:
    dtype = style.rounded or call.dtype
    return call.empty(shape, dtype) if style.order == "C" else call.empty(shape[::-1], dtype).T


def delivered(call: Factoring, result: np.ndarray, given: np.ndarray, style: Style) -> np.ndarray:
    """The argument is overwritten only now, when the result is known to be good."""
    alike = given.dtype == result.dtype and given.flags[style.order] and given.ndim <= 2
    if not (style.overwrite and alike and given.flags.behaved):
        return result
    will_write(given)
    target, source = np.atleast_2d(given, result)
    call.copying(lambda channel: blocks.start_copy(channel, target, source))
    return given


def _restore(operand: Operand, done: int, channel: Channel) -> None:
    """Put back the columns of an upper triangle from `done` on."""
    _, source, target, *_ = operand
    assert source is not None
    assert target is not None
    blocks.start_copy(channel, target, source, slice(0, done), slice(done, None))
    blocks.start_copy_below(channel, target.T, source.T, done, len(target))
    index = np.arange(done, len(target))
    target[index, index] = source[index, index]


def _first(flags: np.ndarray) -> int:
    """Counted from 1, or 0 if there is none."""
    return int(flags.argmax()) + 1 if flags.any() else 0
