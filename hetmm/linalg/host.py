"""The host as the place of matrices that no device can hold whole.

They are halved until a piece fits a device, or is small enough for LAPACK. The updates between
the pieces are ordinary products, which all the engines share.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetmm.engines.matrices import EVERY, Diagonals, Matrix, Operand, Outcome, Part, Routine
from hetmm.host import blocks
from hetmm.host.copier import Channel
from hetmm.linalg import halving
from hetmm.planning.machine import BLAS_SCRATCH_BYTES
from hetmm.runtime.factoring import Factoring

_NARROWEST = 16  # a piece of so few rows or columns is not halved again
_BAND_ROWS = 4096  # of an update that wants only its upper part
_SWAPS_AT_ONCE, _MOVED_BYTES = 64, 1 << 20


class _Ended(Exception):
    """Carries the `Outcome` of a piece after which there is no use in going on."""


def run(call: Factoring, routine: Routine) -> Outcome:
    """A matrix that changes is worked on in its target if it can be, and otherwise in a copy."""
    operands, arrays = routine.operands, [_working(call, x) for x in routine.operands]
    place = _Host(call, routine)
    if not call.copying(functools.partial(_begin, operands, arrays)):
        return Outcome.DECLINED
    try:
        routine.steps(*(Matrix(place, array, *array.shape) for array in arrays))
        outcome = Outcome.DONE
    except _Ended as ended:
        outcome = ended.args[0]
    if outcome in (Outcome.DONE, Outcome.NONFINITE):
        call.copying(functools.partial(_end, operands, arrays))
    return outcome


def _working(call: Factoring, operand: Operand) -> np.ndarray:
    source, target, dtype = operand.source, operand.target, call.dtype
    if target is None and source is not None and not operand.changes:
        return source
    if target is not None and target.dtype == dtype and operand.writes is not Part.DIAGONAL:
        return target
    return call.empty(operand.shape, dtype)


def _begin(operands: tuple[Operand, ...], arrays: list[np.ndarray], channel: Channel) -> bool:
    """False if what is only to be scanned is not finite. The pieces find the rest of that."""
    for operand, array in zip(operands, arrays, strict=True):
        if (source := operand.source) is None:
            blocks.start_copy(channel, array, 0)
            channel.settle()
            np.fill_diagonal(array, 1)
        elif operand.checks_below and not blocks.LowerScan(channel, source).is_finite():
            return False
        elif operand.reads is Part.HERMITIAN:
            np.fill_diagonal(array, source.diagonal().real)
            blocks.start_copy_below(channel, array.T, source.T, 0, len(array))
        elif array is not source:
            blocks.start_copy(channel, array, source)
    return True


def _end(operands: tuple[Operand, ...], arrays: list[np.ndarray], channel: Channel) -> None:
    for operand, array in zip(operands, arrays, strict=True):
        if (target := operand.target) is None:
            continue
        if operand.writes is Part.HERMITIAN:
            np.fill_diagonal(array, array.diagonal().real)
        if operand.writes is Part.DIAGONAL:
            target[:, 0] = array.diagonal()
        elif array is not target:
            blocks.start_copy(channel, target, array)
        if operand.below is not None:
            channel.settle()
            blocks.start_copy_below(channel, target, operand.below, 0, len(target))


def _array(matrix: Matrix) -> np.ndarray:
    """Before any conjugating."""
    store = matrix.store.T if matrix.transposed else matrix.store
    return store[matrix.row :, matrix.column :][: matrix.rows, : matrix.columns]


def _values(matrix: Matrix) -> np.ndarray:
    return _array(matrix).conj() if matrix.conjugated else _array(matrix)


def _swap_rows(matrices: Sequence[np.ndarray], pairs: list[tuple[int, int]]) -> None:
    """Each thread takes some columns, and moves as many rows at once as its cache holds."""
    (down, across), moves = matrices[0].strides, []
    count = _SWAPS_AT_ONCE if across <= down else len(pairs)
    for start in range(0, len(pairs), count):
        origins: dict[int, int] = {}
        for i, j in pairs[start : start + count]:
            origins[i], origins[j] = origins.get(j, j), origins.get(i, i)
        moves.append(np.array([[*origins], [*origins.values()]]))

    def move(band: np.ndarray) -> None:
        for rows, sources in moves:
            band[rows] = band[sources]

    width = 1 + _MOVED_BYTES // (2 * count * matrices[0].itemsize)
    bands = [x[:, j : j + width] for x in matrices for j in range(0, x.shape[1], width)]
    blocks.in_threads(move, bands, least=1)


class _Host:
    def __init__(self, call: Factoring, routine: Routine) -> None:
        self._call, self._dtype = call, routine.dtype
        self._pivots: Any = routine.pivots

    def cholesky(self, a: Matrix) -> bool:
        array, n = _array(a), a.rows

        def on_lapack() -> None:
            factor, info = self._lapack("potrf")(array[:, :n])
            array[:, :n] = factor
            if info:
                array[info - 1, info - 1] = 0
                raise _Ended(Outcome.NONFINITE)
            if a.columns > n:
                array[:, n:] = self._lapack("trtrs")(factor, array[:, n:], trans=2)[0]

        operand = Operand(array.shape, array, array, Part.HERMITIAN, Part.UPPER)
        routine = Routine(halving.cholesky, (operand,), self._dtype)
        return self._piece(routine, n, n * n * a.columns - 2 * n**3 // 3, on_lapack)

    def lu(self, a: Matrix) -> bool:
        array, n, pivots = _array(a), a.columns, self._pivots[a.row :][: a.columns]

        def on_lapack() -> None:
            array[...], pivots[:], _ = self._lapack("getrf")(array)

        operand = Operand(array.shape, array, array, by_columns=True)
        routine = Routine(halving.lu, (operand,), self._dtype, pivots)
        if done := self._piece(routine, n, n * n * a.rows - n**3 // 3, on_lapack):
            pivots += a.row
            others = a.store[:, : a.column], a.store[:, a.column + n :]
            _swap_rows(others, list(enumerate(pivots.tolist(), a.row)))
        return done

    def qr(self, a: Matrix, r: Matrix, triangle: Matrix) -> bool:
        arrays, n = [_array(x) for x in (a, r, triangle)], a.columns

        def on_lapack() -> None:
            both, taus, *_ = self._lapack("geqrf")(arrays[0], lwork=64 * n)
            v = np.where(taus, np.tril(both, -1) + np.eye(*both.shape, dtype=both.dtype), 0)
            arrays[0][...], arrays[1][...] = v, np.triu(both[:n])
            arrays[2][...] = np.triu(-v.conj().T @ v, 1) + np.diag(-1 / np.where(taus, taus, -1))

        squares = (Operand((n, n), None, x) for x in arrays[1:])
        operands = Operand(arrays[0].shape, arrays[0], arrays[0], by_columns=True), *squares
        routine = Routine(halving.qr, operands, self._dtype)
        return self._piece(routine, n, 2 * n * n * a.rows - 2 * n**3 // 3, on_lapack)

    def solve(self, t: Matrix, b: Matrix, lower: bool, unit: bool) -> bool:
        triangle, array, n = _array(t), _array(b), t.rows

        def steps(u: Matrix, x: Matrix) -> None:
            u = (u.T if lower else u)._replace(conjugated=t.conjugated)
            halving.solve_triangular(u, x, lower, unit)

        def on_lapack() -> None:
            array[...], info = self._lapack("trtrs")(_values(t), array, lower=lower, unitdiag=unit)
            if info:
                raise _Ended(Outcome.NONFINITE)

        part = Part.ABOVE if unit else Part.UPPER
        given = Operand((n, n), triangle.T if lower else triangle, reads=part)
        routine = Routine(steps, (given, Operand(array.shape, array, array)), self._dtype)
        if b.columns > max(2 * n, _NARROWEST) and not self._call.residence(routine.operands):
            h = halving.half(b.columns)
            for columns in b.part(0, 0, -1, h), b.part(0, h):
                halving.solve_triangular(t, columns, lower, unit)
            return True
        return self._piece(routine, n, n * n * b.columns, on_lapack)

    def subtract(self, c: Matrix, a: Matrix, b: Matrix, upper: bool = False) -> None:
        """By bands, to skip most of what is not wanted, or to bound the conjugated copies."""
        height = min(c.rows, _BAND_ROWS) if upper else c.rows
        if a.conjugated and self._dtype.kind == "c":
            height = min(height, 1 + BLAS_SCRATCH_BYTES // (a.columns * self._dtype.itemsize))
        for top in range(0, c.rows, height):
            rows, left = min(height, c.rows - top), top * upper
            factors = _values(a.part(top, 0, rows)), _values(b.part(0, left))
            self._call.multiply(_array(c.part(top, left, rows)), *factors, alpha=-1, beta=1)

    def interchange(self, b: Matrix, backward: bool = False) -> None:
        pairs = list(enumerate(self._pivots.tolist()))
        _swap_rows([_array(b)], pairs[::-1] if backward else pairs)

    def read(self, a: Matrix) -> np.ndarray:
        return _values(a).copy()

    def write(self, a: Matrix, values: np.ndarray) -> None:
        _array(a)[...] = values

    def assign(
        self, c: Matrix, a: Matrix | None = None, factor: float = 1, diagonals: Diagonals = EVERY
    ) -> None:
        def fill(rows: slice) -> None:
            target = _array(c)[rows]
            values = factor * _values(a.part(rows.start, 0, len(target))) if a else 0
            offsets = np.arange(c.columns) - np.arange(c.rows)[rows, np.newaxis]
            np.copyto(target, values, where=(diagonals[0] <= offsets) & (offsets <= diagonals[1]))

        blocks.in_threads(fill, blocks.bands_of(_array(c)))

    def finish(self, a: Matrix) -> None:
        pass

    def _piece(
        self, routine: Routine, order: int, flops: int, on_lapack: Callable[[], None]
    ) -> bool:
        """On a device or by LAPACK. False if it must be halved."""
        call, small = self._call, self._call.is_below_k0(flops // 2)
        if not small and (plan := call.residence(routine.operands)):
            outcome = call.on_device(routine, plan)
        elif not (small or order <= _NARROWEST):
            return False
        elif importlib.util.find_spec("scipy"):
            with call.on_lapack(flops * (4 if self._dtype.kind == "c" else 1)):
                on_lapack()
            finite = all(x.target is None or np.isfinite(x.target).all() for x in routine.operands)
            outcome = Outcome.DONE if finite else Outcome.DECLINED
        else:
            outcome = Outcome.DECLINED
        if outcome is Outcome.NONFINITE and routine.pivots is not None:  # U has no diagonal yet
            outcome = Outcome.DECLINED
        if outcome is not Outcome.DONE:
            raise _Ended(outcome)
        return True

    def _lapack(self, name: str) -> Any:
        from scipy.linalg import get_lapack_funcs

        return get_lapack_funcs(name, dtype=self._dtype)
