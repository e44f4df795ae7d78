"""Warm, checked, repeated timings, and what is recorded of a library that has none."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hetmm import units
from hetmm.tuning.benchmark import CheckedProduct, Shape

_BRIEF_SECONDS = 0.01  # one run shorter than this says little: a thread's waking can double it
_MOST_RUNS = 40
_RUNS_TO_JUDGE = 5  # before a library is found hopeless beside a brief call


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
    """Times `repeats` runs, and goes on up to 40 until they add up to `least_seconds`.

    It stops early if all of them took over `hopeless_seconds`. After the warm-up, a brief call has
    `brief_warm_ups` more, whose answers are checked like the rest.
    """

    repeats: int
    hopeless_seconds: float = math.inf
    least_seconds: float = 0.0
    brief_warm_ups: int = 0

    def time(
        self,
        product: CheckedProduct,
        multiply: Callable[[], Any],
        *,
        fetch: Callable[[Any], np.ndarray] = np.asarray,
        warm_up: bool = True,
    ) -> Timing:
        warm_up_seconds, worst = product.attempt(multiply, fetch) if warm_up else (None, 0.0)
        runs: list[float] = []
        warm_ups_left = self.brief_warm_ups
        while not self._has_enough(runs):
            seconds, error = product.attempt(multiply, fetch)
            worst = max(worst, error)
            if warm_ups_left and not runs and seconds < _BRIEF_SECONDS:
                warm_ups_left -= 1
            else:
                runs.append(seconds)
        status = "ok" if worst <= product.shape.tolerance else "wrong"
        return Timing(product.shape, status, tuple(runs), worst, warm_up_seconds)

    def _has_enough(self, runs: list[float]) -> bool:
        fewest = _RUNS_TO_JUDGE if self.hopeless_seconds < _BRIEF_SECONDS else 1
        if len(runs) >= fewest and min(runs) > self.hopeless_seconds:
            return True
        long_enough = sum(runs) >= self.least_seconds or len(runs) >= _MOST_RUNS
        return len(runs) >= self.repeats and long_enough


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
