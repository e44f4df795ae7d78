"""QR, eigenvectors, the SVD and least squares, from arrays to arrays, in the manner of `lapack`.

Only QR is halved on the host. The original gets the others, unless their squares fit a device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from hetmm.engines.matrices import Matrix, Operand, Outcome, Part
from hetmm.host import blocks
from hetmm.linalg import halving, lapack, spectra
from hetmm.linalg.lapack import Style
from hetmm.linalg.spectra import Room
from hetmm.runtime.factoring import Factoring


def geqrf(call: Factoring, a: np.ndarray, style: Style) -> tuple[np.ndarray, np.ndarray] | None:
    """R with the reflectors below it, and their taus."""

    def steps(v: Matrix, r: Matrix, triangle: Matrix) -> None:
        halving.qr(v, r, triangle)
        v.place.assign(v.part(0, 0, k), r, diagonals=(0, math.inf))

    k, both = min(a.shape), lapack.empty(call, a.shape, style)
    diagonal = np.empty((k, 1), call.dtype)
    of_n = Operand((k, k), None, diagonal, writes=Part.DIAGONAL)
    operands = Operand(a.shape, a, both, by_columns=True), Operand((k, a.shape[1]), None), of_n
    if lapack.run(call, steps, *operands) is not Outcome.DONE:
        return None
    taus = np.where(diagonal.real > 0, 0, -1 / diagonal)[:, 0].astype(both.dtype)
    return lapack.delivered(call, both, a, style), taus


def qr(
    call: Factoring, a: np.ndarray, columns: int, rows: int, style: Style
) -> tuple[np.ndarray, np.ndarray] | None:
    """So many `columns` of Q, in that style, and so many `rows` of R, in C order."""

    def form_q(v: Matrix, triangle: Matrix, w: Matrix, q: Matrix) -> None:
        halving.form_q(v, triangle, q, w)

    q, k = lapack.empty(call, (len(a), columns), style), min(a.shape)
    others = (Operand((k, columns), None), Operand(q.shape, None, q)) if columns else ()
    r = _factored(call, a, rows, style.rounded, form_q, *others)
    return None if r is None else (q, r)


def eigh(
    call: Factoring, a: np.ndarray, lower: bool, wanted: range, style: Style
) -> tuple[np.ndarray, np.ndarray] | None:
    """All the eigenvalues, and the `wanted` eigenvectors, from one triangle."""

    def steps(matrix: Matrix, *room: Matrix) -> np.ndarray | None:
        matrix.place.assign(matrix, matrix.H, diagonals=(-math.inf, -1))
        if lower:
            matrix.place.assign(matrix, matrix.T.H)
        return spectra.eigh(matrix, Room(*room), wanted)

    vectors = lapack.empty(call, (len(a), len(wanted)), style)
    *room, last = (Operand(shape, None) for shape in Room.shapes(len(a)))
    given = Operand(a.shape, a.T if lower else a, None, Part.HERMITIAN)
    operands = given._replace(checks_below=style.check_finite), *room
    values = _values(
        call, steps, style, *operands, last._replace(target=vectors if wanted else None)
    )
    return None if values is None else (values, vectors)


def eigh_of_pair(
    call: Factoring, a: np.ndarray, b: np.ndarray, lower: bool, wanted: range, style: Style
) -> tuple[np.ndarray, np.ndarray] | None:
    """As `eigh`, for a·x = λ·b·x. It is that of L⁻¹·a·L⁻ᴴ, where L·Lᴴ is b."""
    if not _fits(call, [a.shape, *Room.shapes(len(a))]):
        return None
    if (
        not (found := lapack.potrf(call, b, lower, Style(check_finite=style.check_finite)))
        or found[1]
    ):
        return None
    if style.check_finite and not np.isfinite(blocks.sum_of_bands(lambda x: a[x].sum(), a)):
        return None
    whole, in_place = call.empty(a.shape, call.dtype).T, Style(overwrite=True)
    call.copying(partial(blocks.start_copy, target=whole, source=a))
    blocks.mirror(whole.T if lower else whole, conjugated=call.dtype.kind == "c")
    solve = partial(lapack.trsm, call, found[0], lower=lower, unit=False, style=in_place)
    plain, adjoint = (0, 2) if lower else (2, 0)
    if solve(whole, False, trans=plain) is None or solve(whole, True, trans=adjoint) is None:
        return None
    if not (found_values := eigh(call, whole, lower, wanted, Style())):
        return None
    values, vectors = found_values
    return None if wanted and solve(vectors, False, trans=adjoint) is None else (values, vectors)


def svd(
    call: Factoring, a: np.ndarray, vectors: bool, full: bool, style: Style
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """U, the singular values, and Vᴴ. Without `vectors`, the first and last are empty."""
    m, n = a.shape
    if m < n:
        found = svd(
            call, a.T, vectors, full, style._replace(order="F" if style.order == "C" else "C")
        )
        return found and (found[2].T, found[1], found[0].T)
    if m == n:
        return _square_svd(call, a, vectors, style, style)
    columns, exact = vectors * (m if full else n), Style(order="C")
    if not _fits(call, _shapes_of_svd(n)) or not (factors := qr(call, a, columns, n, exact)):
        return None
    if not (found := _square_svd(call, factors[1], vectors, exact, style)) or not vectors:
        return found
    q, u = factors[0], lapack.empty(call, (m, columns), style)
    call.multiply(u[:, :n], q[:, :n], found[0])
    call.copying(lambda channel: blocks.start_copy(channel, u[:, n:], q[:, n:]))
    return u, found[1], found[2]


def lstsq(
    call: Factoring, a: np.ndarray, b: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray, int, np.ndarray] | None:
    """The solution of least norm, its squared residuals if `a` is tall, the rank, and the values.

    Singular values up to `cutoff` times the largest count as zeros. If one is so near to that as
    for rounding to decide the rank, the original decides it.
    """

    def rotate(v: Matrix, triangle: Matrix, w: Matrix, sides: Matrix) -> None:
        halving.reflect(v, triangle, sides, w, adjoint=True)

    (m, n), core, c = a.shape, a, b.astype(call.dtype, copy=False)
    if m > n:
        c = call.empty(b.shape, call.dtype)
        others = Operand((n, b.shape[1]), None), Operand(b.shape, b, c)
        r = _factored(call, a, n, None, rotate, *others) if _fits(call, _shapes_of_svd(n)) else None
        if (core := r) is None:  # type: ignore[assignment]
            return None
    if not (found := svd(call, core, True, False, Style(order="C"))):
        return None
    u, values, vh = found
    noise = max(10, len(values) ** 0.5) * np.finfo(call.dtype).eps
    if (abs(values / values[0] - cutoff) < noise).any():
        return None
    rank = int((values > cutoff * values[0]).sum())
    x, y = (np.zeros((rows, b.shape[1]), call.dtype) for rows in (n, rank))
    with np.errstate(all="ignore"):
        if rank:  # conjugating the sides is less work than conjugating the vectors
            call.multiply(y, u[:, :rank].T, c[: len(u)].conj())
            call.multiply(x, vh[:rank].T, y / values[:rank, np.newaxis])
        residuals = np.square(abs(c[len(u) :])).sum(axis=0)
    return (x.conj(), residuals, rank, values) if np.isfinite(x).all() else None


def _factored(
    call: Factoring,
    a: np.ndarray,
    rows: int,
    rounded: np.dtype | None,
    then: Callable[..., None],
    *others: Operand,
) -> np.ndarray | None:
    """R. If there are `others`, `then` is given V, the triangle N, and those."""

    def steps(v: Matrix, r: Matrix, triangle: Matrix, *rest: Matrix) -> None:
        halving.qr(v, r, triangle)
        r.place.finish(r)
        if rest:
            then(v.part(0, 0, -1, k), triangle, *rest)

    k, shape, style = min(a.shape), (rows, a.shape[1]), Style(order="C", rounded=rounded)
    r = np.zeros(shape, rounded or call.dtype) if rows > k else lapack.empty(call, shape, style)
    given = Operand(a.shape, a, by_columns=True, changes=True)
    of_r = Operand(r[:k].shape, None, r[:k], writes=Part.UPPER, below=0)
    outcome = lapack.run(call, steps, given, of_r, Operand((k, k), None), *others)
    return r if outcome is Outcome.DONE else None


def _square_svd(
    call: Factoring, a: np.ndarray, vectors: bool, of_u: Style, of_v: Style
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    def steps(pair: Matrix, *others: Matrix) -> np.ndarray | None:
        return spectra.svd(others[4], pair, Room(*others[:4]), *others[5:])

    u, vh = (lapack.empty(call, (len(a) * vectors,) * 2, style) for style in (of_u, of_v))
    room = (Operand(shape, None) for shape in _shapes_of_svd(len(a))[:5])
    outputs = (Operand(a.shape, None, x) for x in (vh, u) if vectors)
    values = _values(call, steps, of_v, *room, Operand(a.shape, a), *outputs)
    return None if values is None else (u, values, vh)


def _shapes_of_svd(n: int) -> list[tuple[int, int]]:
    return [(2 * n, 2 * n), *Room.shapes(2 * n), *[(n, n)] * 3]


def _fits(call: Factoring, shapes: list[tuple[int, int]]) -> bool:
    return call.residence([Operand(shape, None) for shape in shapes]) is not None


def _values(
    call: Factoring, steps: Callable[..., np.ndarray | None], style: Style, *operands: Operand
) -> np.ndarray | None:
    """What the steps give on a device, in the real type of the results."""
    found: list[np.ndarray | None] = []
    outcome = lapack.run(call, lambda *x: found.append(steps(*x)), *operands, halves=False)
    if outcome is not Outcome.DONE or (values := found[-1]) is None:
        return None
    limits = np.finfo(style.rounded or call.dtype)
    return values.astype(limits.dtype) if abs(values).max() <= limits.max else None
