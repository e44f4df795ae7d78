"""Eigenvectors and singular vectors, of matrices that fit a device.

A Hermitian matrix is made tridiagonal by reflectors. The tridiagonal matrix is halved, and the
halves' eigenvectors are merged by one product each (Cuppen's method). No step depends on the
spectrum for its convergence, and none is random.
"""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import numpy as np

from hetmm.engines.matrices import RUN, DevicePlace, Matrix, Merging, Reduction
from hetmm.linalg import halving
from hetmm.linalg.halving import half, qr, reflect

_LEAF = 128  # LAPACK is done with a tridiagonal matrix so small sooner than a device would merge it
_ON, _BELOW = (0, 0), (-math.inf, 0)


class Room(NamedTuple):
    """Three squares as large as the matrix, and the rows of a `Reduction`."""

    work: Matrix
    second: Matrix
    third: Matrix
    vectors: Matrix

    @staticmethod
    def shapes(n: int) -> list[tuple[int, int]]:
        return [(Reduction.ROWS, n + 2 * RUN), *[(n, n)] * 3]


def eigh(a: Matrix, room: Room, wanted: range, stride: int = 1) -> np.ndarray | None:
    """All the eigenvalues, ascending. The `wanted` vectors go in the first of `room.vectors`.

    None if the matrix is zero, or too near either end of its type's range to be scaled.
    """
    place, n, (work, second, third, vectors) = cast(DevicePlace, a.place), a.rows, room
    norms = place.column_norms(a)
    if not 4 * (limits := np.finfo(norms.dtype)).tiny < norms.max() < limits.max / 4:
        return None
    place.assign(a, a, scale := 2.0 ** -math.frexp(norms.max())[1])
    for start in range(0, max(n - 1, 1), RUN):
        place.reduce(rest := a.part(start, start), work.part(0, start), stride)
        if rest.rows > RUN + 1:
            pairs = work.part(0, start + RUN, 3 * RUN, rest.rows - RUN)
            place.subtract(rest.part(RUN, RUN), pairs.part(0, 0, 2 * RUN).T, pairs.part(RUN, 0).T.H)
    found = place.read(work.part(Reduction.DIAGONAL, 0, 2, n)).real.astype(float)
    diagonal, beside = found[0], found[1, :-1]
    largest = max(abs(diagonal).max(), abs(beside).max(initial=0))
    if not 0 < largest < math.inf:
        return None
    unit = 2.0 ** math.frexp(largest)[1]
    halves = _Tridiagonal(place, work, third, float(limits.eps))
    values = halves.solve(diagonal / unit, beside / unit, second, vectors) * unit / scale

    if count := len(wanted):
        place.assign(z := vectors.part(0, 0, -1, count), second.part(0, wanted.start, -1, count))
        place.assign(a, diagonals=_BELOW)
        for start in reversed(range(0, n - 1, halving.WIDEST)):
            width = min(halving.WIDEST, n - 1 - start)
            v, triangle = a.part(start, start + 1, width).T, third.part(0, 0, width, width)
            place.assign(triangle)
            place.subtract(triangle, v.H, v, upper=True)
            place.assign(triangle, work.part(Reduction.N_DIAGONAL, start, 1, width), diagonals=_ON)
            reflect(v, triangle, z.part(start + 1, 0), second.part(0, 0, width, count))
    return values


def svd(a: Matrix, pair: Matrix, room: Room, *outputs: Matrix) -> np.ndarray | None:
    """The singular values of a square. Any `outputs` become Vᴴ and U. The room is for `pair`.

    That is the Hermitian matrix which has the rows of aᴴ and of a in turn. Its eigenvalues are the
    singular values with either sign, and an eigenvector has the entries of a v and a u in turn.
    """
    place, n, spread = cast(DevicePlace, a.place), a.rows, room.second.part(0, 0, -1, a.rows)
    for parity, matrix in enumerate((a, a.H)):
        place.assign(spread)
        place.assign(place.every_other_row(spread, 1 - parity), matrix)
        place.assign(place.every_other_row(pair, parity), spread.H)
    if (values := eigh(pair, room, range(n if outputs else 0), stride=2)) is None:
        return None

    # The vectors of small singular values are not orthogonal. QR mends that, from the largest
    # value down, and moves none by more than its singular value can afford.
    v, r, triangle, scratch = (room.second.part(i, j, n, n) for i in (0, n) for j in (0, n))
    for parity, output in enumerate(outputs):
        place.assign(room.second)
        place.assign(v, place.every_other_row(room.vectors.part(0, 0, -1, n), parity))
        qr(v, r, triangle)
        signs = np.copysign(1, place.read_diagonal(r).real) * (-1) ** parity
        place.write(row := room.work.part(0, 0, 1, n), signs[np.newaxis])
        place.assign(r)
        place.assign(r, row, diagonals=_ON)
        reflect(v, triangle, r, scratch)
        place.assign(output, r if parity else r.H)
        place.finish(output)
    return np.maximum(-values[:n], 0) + 0


class _Tridiagonal(NamedTuple):
    place: DevicePlace
    table: Matrix
    merger: Matrix
    """Room for the eigenvectors of a merge, in terms of those of its halves."""
    eps: float

    def solve(
        self, diagonal: np.ndarray, beside: np.ndarray, z: Matrix, spare: Matrix
    ) -> np.ndarray:
        """The eigenvalues of a real matrix whose entries are under 1. `z` gets the vectors."""
        place, n = self.place, len(diagonal)
        if n <= _LEAF:  # one at a time: OpenBLAS is many times slower if threads call it at once
            values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
            place.write(z, vectors)
            return values
        h = half(n)
        link, diagonal = beside[h - 1], diagonal.copy()
        diagonal[h - 1 : h + 1] -= abs(link)
        first, last = spare.part(0, 0, h, h), spare.part(h, h)
        poles = np.r_[
            self.solve(diagonal[:h], beside[: h - 1], first, z.part(0, 0, h, h)),
            self.solve(diagonal[h:], beside[h:], last, z.part(h, h)),
        ]
        ends = place.read(first.part(h - 1, 0))[0], place.read(last.part(0, 0, 1))[0]
        weights = np.r_[ends[0], np.sign(link) * ends[1]].real * abs(link) ** 0.5
        values = self._merge(poles, weights, u := self.merger.part(0, 0, n, n))
        place.assign(z)
        place.subtract(z.part(0, 0, h), first, u.part(0, 0, h))
        place.subtract(z.part(h, 0), last, u.part(h, 0))
        return values

    def _merge(self, poles: np.ndarray, weights: np.ndarray, u: Matrix) -> np.ndarray:
        """The eigenvalues of diag(poles) + weights·weightsᵀ. `u` gets the vectors, negated."""
        place, n, reach = self.place, len(poles), float(np.square(weights).sum())
        tolerance = 2 * self.eps * max(abs(poles).max(), 0.25)
        kept, rotations = _deflate(poles, weights, tolerance, reach)
        places = np.r_[kept, np.delete(np.arange(n), kept)].astype(int)
        values, count = poles[places], len(kept)
        if count:
            place.write(self.table.part(0, 0, 2, count), np.array([poles[kept], weights[kept]]))
            place.find_roots(self.table, count, 2 * reach)
            roots = place.read(self.table.part(Merging.ORIGINS, 0, 2, count))
            values[:count] = roots.real.sum(axis=0, dtype=float)
        rows = np.zeros((6, n))
        rows[0], rows[1] = places, (order := np.argsort(values, kind="stable"))
        rows[2:, : len(rotations)] = np.reshape(rotations, (-1, 4)).T
        place.write(self.table.part(Merging.PLACES, 0, 6, n), rows)
        place.assign(u)
        place.make_vectors(self.table, count, u, len(rotations))
        return values[order]


def _deflate(
    poles: np.ndarray, weights: np.ndarray, tolerance: float, reach: float
) -> tuple[list[int], list[tuple[int, int, float, float]]]:
    """Set aside the poles that are eigenvalues already. Returns the others, ascending.

    A pole with a negligible weight is one. Of two that are close, a rotation gives one all the
    weight. Those are returned too, and the arrays are changed to match.
    """
    order = np.argsort(poles, kind="stable")
    heavy = order[abs(weights[order]) * reach**0.5 > tolerance].tolist()
    d, z, kept, rotations = poles.tolist(), weights.tolist(), heavy[:1], []
    for q in heavy[1:]:
        length = math.hypot(z[p := kept[-1]], z[q])
        cosine, sine, gap = z[q] / length, -z[p] / length, d[q] - d[p]
        if abs(gap * cosine * sine) <= tolerance:
            rotations.append((kept.pop(), q, cosine, sine))
            d[p], d[q], z[q] = d[p] + gap * sine**2, d[q] - gap * sine**2, length
        kept.append(q)
    poles[:], weights[:] = d, z
    return kept, rotations
