"""Times a peer at the best value of its one setting, which a brief search finds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from experiments.stopwatch import Stopwatch, Timing
from hetmm.tuning.benchmark import CheckedProduct

_PAST_THE_PEAK = 1.15  # a value this much slower than the best ends the search in its direction
# A run of under half a second is cheap to repeat, and is swayed by a new value's set-up.
_TRIAL = Stopwatch(repeats=2, hopeless_seconds=0.5, burst_seconds=0.03)


class Refused(RuntimeError):
    """The peer cannot run at this value, so the search goes on without it."""


def time_at_best(
    product: CheckedProduct,
    stopwatch: Stopwatch,
    setting: str,
    values: Sequence[int],
    likeliest: int,
    prepare: Callable[[int], Callable[[], np.ndarray]],
) -> Timing:
    """`prepare(value)` gives the call to time. A value whose answer is wrong is passed over."""
    calls: dict[int, Callable[[], np.ndarray]] = {}

    def seconds_with(value: int) -> float:
        first = not calls
        calls[value] = prepare(value)
        try:
            trial = _TRIAL.time(product, calls[value], warm_up=first)
        except Refused:
            return math.inf
        return statistics.median_low(trial.runs) if trial.status == "ok" else math.inf

    seconds = sweep(values, likeliest, seconds_with)
    best = min(seconds, key=seconds.__getitem__)
    timing = stopwatch.time(product, calls[best], warm_up=False)
    tried = {value: each if each < math.inf else None for value, each in seconds.items()}
    details = {setting: best, f"seconds_by_{setting}": tried}
    return timing.noting(f"{setting} {best} of {sorted(seconds)}", **details)


def sweep(
    values: Sequence[int], likeliest: int, seconds_with: Callable[[int], float]
) -> dict[int, float]:
    """Seconds by value, from the one nearest `likeliest` up and down until past the peak."""
    first = min(values, key=lambda value: abs(value - likeliest))
    start = values.index(first)
    seconds = {first: seconds_with(first)}
    for direction in (values[start + 1 :], values[:start][::-1]):
        for value in direction:
            seconds[value] = seconds_with(value)
            if seconds[value] > _PAST_THE_PEAK * min(seconds.values()):
                break
    return seconds
