"""What a GPU would have done for a program that ran without one. The times are simulated."""

from __future__ import annotations

import functools
import math

import numpy as np

from hetmm import units
from hetmm.accel.sites import Factored, Missed, Multiplied
from hetmm.planning import factorizations
from hetmm.runtime.race import CLEAR_WIN
from hetmm.runtime.routing import START_SECONDS
from hetmm.scheduler import Scheduler

_PROFILE, _CARD = "nvidia-h100", "an NVIDIA H100"


def seconds_on_a_gpu(called: Multiplied | Factored | Missed, measured: float) -> float | None:
    """None unless that clearly beats the `measured` seconds."""
    if isinstance(called, Multiplied):
        ((*left, m, k), (*right, _, n)), dtype = called.shapes, np.result_type(*called.dtypes)
        count = math.prod(np.broadcast_shapes(tuple(left), tuple(right)))
        seconds = _scheduler().plan(count * m, n, k, dtype).predicted_seconds
    elif isinstance(called, Factored):
        m, n, k, count = called.workload.sizes
        plan = _scheduler().plan(m, n, k, called.workload.dtype)
        seconds = count * factorizations.seconds(called.workload.operation, plan)
    else:
        return None
    return seconds if seconds < CLEAR_WIN * measured else None


def told(seconds: float) -> str:
    return f"On {_CARD}, about {units.seconds(seconds)} (simulated)."


def verdict(before: float, after: float, elapsed: float) -> str:
    """For calls that took so long `before`, in a program of `elapsed` seconds."""
    if before - after < 2 * START_SECONDS:  # it starts once it could have saved that, and costs it
        return f"The calls are too brief to repay starting {_CARD} (simulated)."
    return (
        f"With {_CARD}, calls that took {units.seconds(before)} would take about "
        f"{units.seconds(after)}. With its start, the program would run about "
        f"{elapsed / (elapsed - before + after + 2 * START_SECONDS):.1f} times as fast (simulated)."
    )


@functools.cache
def _scheduler() -> Scheduler:
    return Scheduler(profile=_PROFILE, use_cpu=False)
