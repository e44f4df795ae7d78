"""A Gaussian product to time, and a cheap but searching check of any answer to it."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

import hetmm
from hetmm.linalg import as_numpy
from hetmm.planning.factorizations import Workload
from hetmm.scheduler import session_of
from hetmm.tuning.output import format_engines

Row = dict[str, Any]
"""Figures, as they are written in JSON."""

WITH_SIDES, _SIDES = ("solve", "lstsq"), 16
"""The operations that have a right-hand side, and its columns."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_REPEATS = 5
_ENOUGH_SECONDS = 2.0  # a product is not repeated once its timed runs add up to this
_SHORTEST_RUN_SECONDS = 0.005  # checking lets threads fall asleep, so a run repeats a briefer call
_BAND_ENTRIES = 1 << 21
_SAMPLES = 24
_GROWTH_PER_LEVEL = 2  # of the error under Winograd's recursion, as seen on Gaussian matrices
_PAGE_BYTES = 4096
# Finite, so that a library which multiplies the old output by beta = 0 is not failed for it.
_POISON = {"float16": 6e4, "float32": 1e30, "float64": 1e30, "complex64": 1e30, "complex128": 1e30}


@dataclass(frozen=True)
class Shape:
    """An m×k matrix times a k×n one. With `gram`, the first is the second's transpose.

    Any other `operation` is a function of `numpy.linalg`, on an m×n matrix.
    """

    m: int
    n: int
    k: int
    dtype: str = "float32"
    gram: bool = False
    operation: str = "matmul"

    @classmethod
    def of(cls, row: Row) -> Shape:
        return cls(
            row["m"], row["n"], row["k"], row["dtype"], False, row.get("operation", "matmul")
        )

    def as_row(self) -> Row:
        sizes = {"m": self.m, "n": self.n, "k": self.k, "dtype": self.dtype}
        return sizes | {"operation": self.operation}

    @property
    def workload(self) -> Workload:
        """Of an operation that is no product."""
        zero, shapes = np.zeros((), self.dtype), [(self.m, self.n), (self.m, _SIDES)]
        given = [np.broadcast_to(zero, x) for x in shapes[: 1 + (self.operation in WITH_SIDES)]]
        if not (request := as_numpy.REPLACEMENTS[self.operation].request(tuple(given), {})):
            raise ValueError(f"{self.operation} takes a square matrix, and not {self}")
        return request.workload

    @property
    def volume(self) -> int:
        """What K0 and K1 are compared with, cubed."""
        sizes = (self.m, self.n, self.k) if self.operation == "matmul" else self.workload.sizes
        return math.prod(sizes)

    @property
    def flops(self) -> int:
        """The classic count, whatever a library saves by symmetry."""
        return (8 if self.dtype.startswith("complex") else 2) * self.volume

    @property
    def tolerance(self) -> float:
        """A relative error that any summation order meets, and TF32 or a wrong tile does not."""
        # A Gram matrix's diagonal sums terms of one sign, whose errors cancel less.
        slack = 32 if self.gram else 4
        summing = slack * math.sqrt(self.k) * np.finfo(np.promote_types(self.dtype, "float32")).eps
        return float(max(summing, 2 * np.finfo(self.dtype).eps))  # float16 is rounded at the end

    def __str__(self) -> str:
        return f"{self.m}×{self.n}" + f"×{self.k}" * (self.operation == "matmul")


@dataclass(frozen=True, eq=False)
class CheckedProduct:
    """Operands, an output array, and some rows and columns of the product in float64."""

    shape: Shape
    a: np.ndarray
    b: np.ndarray
    out: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    expected: np.ndarray

    @classmethod
    def gaussian(cls, shape: Shape) -> CheckedProduct:
        b = gaussian(shape.k, shape.n, shape.dtype, seed=1)
        a = b.T if shape.gram else gaussian(shape.m, shape.k, shape.dtype, seed=2)
        rows, columns = _sample(shape.m), _sample(shape.n)
        expected = _joined(wide_product(a[rows], b), wide_product(b[:, columns].T, a.T).T)
        return cls(shape, a, b, _matrix(shape.m, shape.n, shape.dtype), rows, columns, expected)

    def attempt(
        self, multiply: Callable[[], _Result], fetch: Callable[[_Result], np.ndarray] = np.asarray
    ) -> tuple[float, float]:
        """Poison `out` and run `multiply` once; return its seconds and its answer's error.

        `fetch` brings the answer to the host, off the clock.
        """
        _in_threads(lambda band: self.out[band].fill(_POISON[self.shape.dtype]), _bands(self.out))
        start = time.perf_counter()
        answer = multiply()
        seconds = time.perf_counter() - start
        return seconds, self.error(fetch(answer))

    def score(self, matmul: Callable[..., np.ndarray]) -> Row:
        """The median time after a warm-up, and the largest error of any run."""
        runs: list[float] = []

        def run() -> np.ndarray:
            calls: list[float] = []
            while sum(calls) < _SHORTEST_RUN_SECONDS:
                start = time.perf_counter()
                matmul(self.a, self.b, out=self.out)
                calls.append(time.perf_counter() - start)
            runs.append(statistics.median(calls))
            return self.out

        _, worst = self.attempt(run)
        runs.clear()
        while len(runs) < _REPEATS and sum(runs) < _ENOUGH_SECONDS:
            worst = max(worst, self.attempt(run)[1])
        seconds = statistics.median(runs)
        teraflops = self.shape.flops / seconds / 1e12
        return {"seconds": seconds, "teraflops": teraflops, "error": worst, "runs": runs}

    def score_numpy(self) -> Row:
        return self.score(np.matmul)

    def score_on(self, scheduler: hetmm.Scheduler) -> Row:
        """With the engines that ran. Raises DeviceError for a wrong answer."""
        score, engines = self.score(scheduler.matmul), format_engines(scheduler.report)
        shape, allowed = self.shape, self.shape.tolerance
        if session_of(scheduler).options.winograd:
            blockings = scheduler.plan(shape.m, shape.n, shape.k, shape.dtype).tiling.blockings
            allowed *= _GROWTH_PER_LEVEL ** max(x.levels for x in blockings.values())
        if score["error"] > allowed:
            raise hetmm.DeviceError(
                f"wrong answer at {shape} from {engines}: "
                f"the error is {score['error']:.1e}, and {allowed:.1e} is allowed"
            )
        return score | {"ran_on": engines}

    def error(self, c: np.ndarray) -> float:
        """The relative Frobenius error on the sample; inf if any entry is NaN or unwritten."""
        limit = _POISON[self.shape.dtype] / 2
        if not all(_in_threads(lambda band: c[band].real.max() < limit, _bands(c))):
            return math.inf
        difference = _joined(c[self.rows], c[:, self.columns]) - self.expected
        # Not `linalg.norm`: it would wake BLAS's threads, which then spin into the next timing.
        return math.sqrt(np.square(abs(difference)).sum() / np.square(abs(self.expected)).sum())


def let_blas_rest() -> None:
    """Wait out the tenth of a second or so for which idle BLAS threads spin after a product."""
    time.sleep(0.2)


def _in_threads(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(work, items))


def _bands(matrix: np.ndarray) -> list[slice]:
    """Groups of whole rows, a few MiB each."""
    rows, columns = matrix.shape
    step = max(1, _BAND_ENTRIES // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _matrix(rows: int, columns: int, dtype: str) -> np.ndarray:
    """An ordinary array that shares no page with the next, since some libraries pin by the page."""
    spare = _PAGE_BYTES // np.dtype(dtype).itemsize
    return np.empty(rows * columns + spare, dtype)[:-spare].reshape(rows, columns)


def gaussian(rows: int, columns: int, dtype: str, seed: int) -> np.ndarray:
    matrix = _matrix(rows, columns, dtype)

    def fill(band: slice) -> None:
        random = np.random.default_rng([seed, band.start])
        reals = _reals(matrix[band])
        reals[...] = random.standard_normal(reals.shape, np.promote_types(reals.dtype, "f4"))

    _in_threads(fill, _bands(matrix))
    return matrix


def _reals(rows: np.ndarray) -> np.ndarray:
    return rows.view(rows.real.dtype) if rows.dtype.kind == "c" else rows


def _sample(length: int) -> np.ndarray:
    """Both ends, and one random index from each of several equal stretches."""
    within = np.random.default_rng(length).random(_SAMPLES)
    spread = (np.arange(_SAMPLES) + within) * length / _SAMPLES
    return np.unique([0, *spread.astype(int), length - 1])


def _joined(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.concatenate([rows.ravel(), columns.ravel()])


def wide_product(thin: np.ndarray, large: np.ndarray) -> np.ndarray:
    """`thin @ large` in double precision, widening `large` a band at a time."""
    thin = thin.astype(wide := np.result_type(thin, large, np.float64))

    def of_rows(band: slice) -> np.ndarray:
        return thin[:, band] @ large[band].astype(wide, copy=False)

    def of_columns(band: slice) -> np.ndarray:
        return thin @ large[:, band].astype(wide, copy=False)

    with threadpool_limits(1):
        if large.shape[0] > large.shape[1]:
            return np.sum(_in_threads(of_rows, _bands(large)), axis=0)
        return np.hstack(_in_threads(of_columns, _bands(large.T)))
