"""Timing within a budget."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable

from hetmm.profiles.schema import Rate


def median_seconds(run: Callable[[], object], budget_seconds: float, most_runs: int = 15) -> float:
    """The median of warm runs: as many as the budget allows, and at least one."""
    run()
    timings: list[float] = []
    while not timings or (sum(timings) < budget_seconds and len(timings) < most_runs):
        start = time.perf_counter()
        run()
        timings.append(time.perf_counter() - start)
    return statistics.median(timings)


def rates(
    seconds_at: Callable[[int], float], sizes: Iterable[int], longest_seconds: float
) -> tuple[Rate, ...]:
    """Rates at doubling sizes, until the next would take longer than `longest_seconds`."""
    measured = []
    for n in sizes:
        seconds = seconds_at(n)
        measured.append(Rate(n, rounded(2 * n**3 / seconds)))
        if 8 * seconds > longest_seconds:
            break
    return tuple(measured)


def rounded(value: float) -> float:
    """To three digits, which is more than a timing holds."""
    return float(f"{value:.3g}")
