"""Warm, checked, repeated timings, and what is recorded of a library that has none."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hetmm import units
from hetmm.tuning.benchmark import CheckedProduct, Shape

_FEWEST_CALLS, _MOST_BURSTS = 3, 6  # PyTorch's first call after a check may stall for 0.1 s


class Missing(Exception):
    """The library is not installed, or has no hardware to run on."""


class Skipped(Exception):
    """The library has no such product, or would take too long to be worth the wait."""


@dataclass(frozen=True)
class Timing:
    """`status` is "ok" or "wrong" if there were runs, else "missing", "skipped" or "failed"."""

    shape: Shape
    status: str
    runs: tuple[float, ...] = ()
    error: float | None = None
    warm_up_seconds: float | None = None
    note: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """The median run; inf unless every answer was right."""
        return statistics.median(self.runs) if self.status == "ok" else math.inf

    @property
    def teraflops(self) -> float:
        return self.shape.flops / self.seconds / 1e12

    def noting(self, note: str, **details: Any) -> Timing:
        return replace(self, note=note, details=details)

    def as_json(self) -> dict[str, Any]:
        ok = self.status == "ok"
        return {
            "status": self.status,
            "seconds": self.seconds if ok else None,
            "teraflops": self.teraflops if ok else None,
            "error": self.error if self.error != math.inf else None,
            "runs": self.runs,
            "warm_up_seconds": self.warm_up_seconds,
            "note": self.note,
            **self.details,
        }

    def __str__(self) -> str:
        if not self.runs:
            return f"{self.status}: {self.note}"
        median = statistics.median(self.runs)
        rate = units.format_teraflops(self.shape.flops, median)
        return (
            f"{rate:>7} TFLOP/s {units.seconds(median):>9}"
            f"  error {self.error:.1e}  runs {len(self.runs)}"
            f"  {'WRONG ' if self.status == 'wrong' else ''}{self.note}"
        ).rstrip()


@dataclass(frozen=True)
class Stopwatch:
    """Times `repeats` runs, but stops early if all of them took over `hopeless_seconds`.

    Checking an answer takes milliseconds, in which a library's threads fall asleep and its caches
    go cold. So a run repeats a brief call for `burst_seconds`, and counts its median. A run of
    very few calls lasts longer, so that one stall does not decide it. The answer is checked after
    each run.
    """

    repeats: int
    hopeless_seconds: float = math.inf
    burst_seconds: float = 0.0

    def time(
        self,
        product: CheckedProduct,
        multiply: Callable[[], Any],
        *,
        fetch: Callable[[Any], np.ndarray] = np.asarray,
        warm_up: bool = True,
    ) -> Timing:
        runs: list[float] = []

        def burst() -> Any:
            calls: list[float] = []
            while not self._is_enough(calls):
                answer = None  # so that the call may reuse its memory
                start = time.perf_counter()
                answer = multiply()
                calls.append(time.perf_counter() - start)
            runs.append(statistics.median_low(calls))
            return answer

        warm_up_seconds, worst = product.attempt(multiply, fetch) if warm_up else (None, 0.0)
        while len(runs) < self.repeats and not (runs and min(runs) > self.hopeless_seconds):
            worst = max(worst, product.attempt(burst, fetch)[1])
        status = "ok" if worst <= product.shape.tolerance else "wrong"
        return Timing(product.shape, status, tuple(runs), worst, warm_up_seconds)

    def _is_enough(self, calls: list[float]) -> bool:
        bursts = _MOST_BURSTS if len(calls) < _FEWEST_CALLS else 1
        return bool(calls) and sum(calls) >= bursts * self.burst_seconds


def outcome(shape: Shape, measure: Callable[..., Timing], *arguments: Any) -> Timing:
    """The result of `measure(*arguments)`, or why there is none. No failure ends the whole run."""
    try:
        return measure(*arguments)
    except Missing as reason:
        return Timing(shape, "missing", note=str(reason))
    except Skipped as reason:
        return Timing(shape, "skipped", note=str(reason))
    except Exception as error:
        return Timing(shape, "failed", note=f"{type(error).__name__}: {error}")
