"""What is measured, and the engine that multiplies on each rank or worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import hetmm
from experiments.ladder.rungs import local_multiply
from hetmm.operands.arguments import Argument

LocalMultiply = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Workload:
    """B is `size` square. A has `size` rows in all (strong scaling) or on each rank (weak)."""

    size: int
    dtype: str
    repeats: int
    threads: int
    """Of BLAS, on each rank or worker."""
    local: str | None
    """A rung of the ladder, to multiply in hetmm's place."""
    options: dict[str, Any]
    """For the scheduler."""

    def rows(self, ranks: int) -> dict[int, list[str]]:
        """The heights of A to try, and the kinds of scaling that each stands for."""
        if ranks == 1:
            return {self.size: ["strong", "weak"]}
        return {self.size: ["strong"], self.size * ranks: ["weak"]}

    def environment(self) -> dict[str, str]:
        pools = ("OMP", "OPENBLAS", "MKL", "NUMBA")
        return {f"{pool}_NUM_THREADS": str(self.threads) for pool in pools}

    def scheduler(self) -> TimedScheduler:
        if self.local is None:
            return TimedScheduler(None, **self.options)
        return TimedScheduler(local_multiply(self.local), devices=[])


class TimedScheduler(hetmm.Scheduler):
    """Adds up the time of its `gemm` calls, and gives them to `local` if there is one."""

    def __init__(self, local: LocalMultiply | None, **options: Any) -> None:
        super().__init__(**options)
        self._local = local
        self.reset()

    def reset(self) -> None:
        self.compute_seconds = self.transfer_seconds = 0.0

    def gemm(self, a: Any, b: Any, c: Any, *, beta: complex = 0.0, **options: Any) -> Any:
        """Where a device ran, whatever its kernels do not hide counts as transfer."""
        start = time.perf_counter()
        if self._local is None:
            super().gemm(a, b, c, beta=beta, **options)
        else:
            product = self._local(np.asarray(Argument(a).array), b)
            c[...] = product + beta * c if beta else product
        seconds = busy = time.perf_counter() - start
        if any(engine.launches for engine in self.report.engines):
            busy = min(seconds, max(engine.compute_seconds for engine in self.report.engines))
        self.compute_seconds += busy
        self.transfer_seconds += seconds - busy
        return c


def check(sample: np.ndarray, a_sample: np.ndarray, b: np.ndarray) -> None:
    """Raise unless some rows of C are the product of those rows of A with B."""
    expected = a_sample.astype(np.float64) @ b.astype(np.float64)
    error = np.linalg.norm(sample - expected) / np.linalg.norm(expected)
    if not error < 4 * len(b) ** 0.5 * np.finfo(b.dtype).eps:
        raise ArithmeticError(f"wrong answer: the relative error is {error:.1e}")
