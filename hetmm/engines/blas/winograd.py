"""Winograd's recursion over BLAS, with three temporaries a level.

The quadrants of C hold four of the products until they are summed. The other three are added.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from hetmm.host import cblas
from hetmm.host.threads import Workers
from hetmm.planning import winograd
from hetmm.planning.blocking import Blocking
from hetmm.planning.shapes import as_slice, divide_under
from hetmm.planning.tiling import SHORT_STEP

_BAND_BYTES = 1 << 20  # of each array, so that a run of sums stays in the cache
_LEAST_EDGE = 256  # BLAS is slow on smaller pieces


class Winograd:
    """Multiplies the blocks of one blocking. `done(a, b)` is told of each product by BLAS."""

    def __init__(
        self,
        blocking: Blocking,
        dtype: np.dtype,
        done: Callable[[np.ndarray, np.ndarray], None],
        workers: Workers,
        empty: Callable[..., np.ndarray],
    ) -> None:
        self._levels, self._call_terms = blocking.levels, blocking.call_terms
        self._done, self._workers, self._real_dtype = done, workers, np.finfo(dtype).dtype.name
        sizes = blocking.shape.rows, blocking.shape.columns, blocking.depth
        self.scratch = empty((winograd.host_scratch_entries(*sizes, self._levels),), dtype)

    def multiply(self, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
        safe = winograd.is_safe(self._largest(a), self._largest(b), self._levels, self._real_dtype)
        self._recurse(a, b, out, self._levels if safe else 0, self.scratch)

    def _recurse(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, levels: int, scratch: np.ndarray
    ) -> None:
        if not winograd.usable_levels(levels, *a.shape, *b.shape):
            self._leaf(a, b, c)
            return
        m, k, n = len(a) // 2, len(b) // 2, b.shape[1] // 2
        (a11, a12, a21, a22), (b11, b12, b21, b22) = _quadrants(a), _quadrants(b)
        c11, c12, c21, c22 = _quadrants(c)
        *memories, rest = np.split(scratch, np.cumsum([m * k, k * n, m * n]))
        s, t, spare = map(_like, (a11, b11, c11), memories)

        def product(x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
            self._recurse(x, y, out, levels - 1, rest)

        def add_product(x: np.ndarray, y: np.ndarray, total: np.ndarray, sign: int) -> None:
            if levels == 1 and cblas.available():
                self._leaf(x, y, total, sign)
            else:
                product(x, y, spare)
                self._each(np.add if sign > 0 else np.subtract, total, spare, total)

        self._each(np.subtract, a11, a21, s)
        self._each(np.subtract, b22, b12, t)
        product(s, t, c21)  # P7
        self._each(np.add, a21, a22, s)
        self._each(np.subtract, b12, b11, t)
        product(s, t, c22)  # P5
        self._each(np.subtract, s, a11, s)
        self._each(np.subtract, b22, t, t)
        product(s, t, c12)  # P6
        product(a11, b11, c11)  # P1
        self._each(_gather, c11, c12, c21, c22)
        self._each(np.subtract, a12, s, s)
        self._each(np.subtract, t, b21, t)
        add_product(s, b22, c12, 1)  # P3
        add_product(a22, t, c21, -1)  # P4
        add_product(a12, b21, c11, 1)  # P2

        # An odd size leaves a last term, a last column or a last row.
        if len(b) % 2:
            even = c[: 2 * m, : 2 * n]
            factors = np.broadcast_arrays(a[: 2 * m, -1:], b[-1:, : 2 * n])
            self._each(_add_outer, *factors, even)
        if b.shape[1] % 2:
            self._leaf(a[: 2 * m], b[:, -1:], c[: 2 * m, -1:])
        if len(a) % 2:
            self._leaf(a[-1:], b, c[-1:])

    def _leaf(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, sign: int = 0) -> None:
        """With a `sign`, it is added to C. It takes brief calls, between which Ctrl-C is seen."""
        is_long = c.size * len(b) > self._call_terms
        depth = min(len(b), SHORT_STEP) if is_long and cblas.available() else len(b)
        edge = max(_LEAST_EDGE, int(min(self._call_terms / depth, c.size) ** 0.5) + 1)
        limits = max(edge, edge**2 // c.shape[1]), max(edge, edge**2 // len(c)), depth
        spans = map(divide_under, map(range, (*c.shape, len(b))), limits)
        for rows, columns, step in itertools.product(*(map(as_slice, each) for each in spans)):
            x, y, total = a[rows, step], b[step, columns], c[rows, columns]
            if sign or step.start:
                cblas.add_product(x, y, total, sign or 1)
            else:
                np.matmul(x, y, out=total)
            self._done(x, y)

    def _largest(self, matrix: np.ndarray) -> float:
        """NaN if there is one."""
        found: list[float] = []

        def scan(band: np.ndarray) -> None:
            for part in (band.real, band.imag) if band.dtype.kind == "c" else (band,):
                found.extend((part.max(), -part.min()))

        self._each(scan, matrix)
        return float(np.max(found))

    def _each(self, step: Callable[..., object], *arrays: np.ndarray) -> None:
        """Apply an entrywise step to arrays of one shape, band by band, on all the threads."""
        if _by_columns(arrays[-1]):
            arrays = tuple(array.T for array in arrays)
        lines = max(1, _BAND_BYTES // arrays[-1][0].nbytes)
        starts = range(0, len(arrays[0]), lines)

        def work(mine: Sequence[int]) -> None:
            with np.errstate(all="ignore"):
                for start in mine:
                    step(*(array[start : start + lines] for array in arrays))

        if len(starts) < 2 * self._workers.size:
            work(starts)
        else:
            self._workers.each(work, [(x,) for x in np.array_split(starts, self._workers.size)])


def _gather(p1: np.ndarray, p6: np.ndarray, p7: np.ndarray, p5: np.ndarray) -> None:
    """Finishes C22 in P5's place, and leaves each other quadrant one product short."""
    p6 += p1
    p7 += p6
    p6 += p5
    p5 += p7


def _add_outer(column: np.ndarray, row: np.ndarray, total: np.ndarray) -> None:
    total += column * row


def _quadrants(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    rows, columns = len(matrix) // 2, matrix.shape[1] // 2
    return tuple(
        matrix[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
        for i in range(2)
        for j in range(2)
    )


def _by_columns(matrix: np.ndarray) -> bool:
    return matrix.strides[0] < matrix.strides[1]


def _like(matrix: np.ndarray, memory: np.ndarray) -> np.ndarray:
    return memory[: matrix.size].reshape(matrix.shape, order="F" if _by_columns(matrix) else "C")
