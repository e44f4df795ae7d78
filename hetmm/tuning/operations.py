"""A factorization or a solve to time, and a cheap check of every entry of an answer to it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import hetmm
from hetmm.host import blocks
from hetmm.tuning.benchmark import WITH_SIDES, CheckedProduct, Row, Shape, gaussian, wide_product
from hetmm.tuning.output import format_engines

_PROBES = 4
_REPEATS, _BRIEF_SECONDS, _LONG_SECONDS = 5, 0.05, 1.0  # so many runs, within these in all
_TOLERANCE = 30  # in √n·eps. LAPACK's LU comes to a third of that at n = 16384


@dataclass(frozen=True, eq=False)
class CheckedOperation:
    """One of `numpy.linalg`'s functions, with its arguments."""

    shape: Shape
    arguments: tuple[np.ndarray, ...]

    @classmethod
    def gaussian(cls, shape: Shape) -> CheckedOperation:
        workload, a = shape.workload, gaussian(shape.m, shape.n, shape.dtype, seed=1)
        if shape.operation in ("cholesky", "eigh", "eigvalsh"):
            blocks.mirror(a, conjugated=a.dtype.kind == "c")
        if shape.operation == "cholesky":
            np.fill_diagonal(a, 4 * math.sqrt(len(a)) + 8)
        if shape.operation in WITH_SIDES:
            return cls(shape, (a, gaussian(len(a), workload.sides, shape.dtype, seed=2)))
        return cls(shape, (a,))

    @property
    def name(self) -> str:
        return self.shape.operation

    @property
    def tolerance(self) -> float:
        a = self.arguments[0]
        return _TOLERANCE * math.sqrt(max(a.shape)) * float(np.finfo(a.dtype).eps)

    def score(self, function: Callable[..., Any], warm_up: bool = True) -> Row:
        """The median time, and the larger error of the first run and the last."""
        runs: list[float] = []
        worst = self.error(function(*self.arguments)) if warm_up else 0.0
        least = 3 if warm_up else 1
        while len(runs) < least or sum(runs) < (
            _BRIEF_SECONDS if len(runs) >= _REPEATS else _LONG_SECONDS
        ):
            answer = None  # so that the call may use its memory again
            start = time.perf_counter()
            answer = function(*self.arguments)
            runs.append(time.perf_counter() - start)
        seconds, error = statistics.median(runs), max(worst, self.error(answer))
        teraflops = self.shape.flops / seconds / 1e12
        return {"seconds": seconds, "teraflops": teraflops, "error": error, "runs": runs[:_REPEATS]}

    def function_of(self, linalg: Any) -> Callable[..., Any]:
        """From NumPy's module of that name, or one like it. An SVD is thin."""
        function = getattr(linalg, self.name)
        return partial(function, full_matrices=False) if self.name == "svd" else function

    def score_numpy(self) -> Row:
        return self.score(self.function_of(np.linalg), warm_up=False)

    def score_on(self, scheduler: hetmm.Scheduler) -> Row:
        """With the engines that ran. Raises DeviceError for a wrong answer."""
        score = self.score(partial(self.function_of(hetmm.linalg), scheduler=scheduler))
        engines = format_engines(scheduler.report)
        if not score["error"] <= self.tolerance:
            raise hetmm.DeviceError(
                f"wrong answer to {self.name} at {self.shape} from {engines}: "
                f"the error is {score['error']:.1e}, and {self.tolerance:.1e} is allowed"
            )
        return score | {"ran_on": engines}

    def error(self, answer: Any) -> float:
        """The backward error, as seen in a few random combinations of the rows."""
        a = self.arguments[0]
        probes = np.random.default_rng(0).standard_normal((_PROBES, len(a)))
        of_a = wide_product(probes, a)
        match self.name:
            case "cholesky":
                return _misfit(probes, of_a, answer, None, answer.T, conjugated=True)
            case "qr" | "svd":
                left, *middle, right = answer
                misfit = _misfit(probes, of_a, left, next(iter(middle), None), right)
                return max(misfit, _skew(left), *(_skew(right.T) for _ in middle))
            case "eigh":
                values, vectors = answer
                return max(_misfit(probes, of_a, vectors, values, vectors.T, True), _skew(vectors))
            case "eigvalsh":  # their squares sum as the entries' do
                squares = blocks.sum_of_bands(lambda x: np.square(abs(a[x]), dtype=float).sum(), a)
                return abs(np.square(answer, dtype=float).sum() / squares - 1)
            case "lstsq":  # the residual is orthogonal to the columns
                sides = self.arguments[1].T
                residuals = sides - wide_product(answer[0].T, a.T)
                return _size(wide_product(residuals.conj(), a)) / _size(wide_product(sides, a))
        wanted = wide_product(probes, self.arguments[1]) if self.name == "solve" else probes
        scale = _size(of_a) * _size(wide_product(probes, answer)) / math.sqrt(probes.size)
        return _size(wide_product(of_a, answer) - wanted) / scale


def checked(shape: Shape) -> CheckedProduct | CheckedOperation:
    return (CheckedProduct if shape.operation == "matmul" else CheckedOperation).gaussian(shape)


def _misfit(
    probes: np.ndarray,
    wanted: np.ndarray,
    left: np.ndarray,
    diagonal: np.ndarray | None,
    right: np.ndarray,
    conjugated: bool = False,
) -> float:
    """Of `probes` times two or three factors, of which the last may be taken `conjugated`."""
    half = wide_product(probes, left) * (1 if diagonal is None else diagonal)
    found = wide_product(half.conj(), right).conj() if conjugated else wide_product(half, right)
    return _size(found - wanted) / _size(wanted)


def _skew(columns: np.ndarray) -> float:
    """How far they are from orthonormal."""
    probes = np.random.default_rng(0).standard_normal((_PROBES, columns.shape[1]))
    return _misfit(probes, probes, columns.T, None, columns, conjugated=True)


def _size(thin: np.ndarray) -> float:
    """Not `linalg.norm`: it would wake BLAS's threads, which then spin into the next timing."""
    return math.sqrt(np.square(abs(thin)).sum())
