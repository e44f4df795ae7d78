"""Finds the unit of a driver's timestamps. OpenCL says nanoseconds, but not every driver obeys."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.host.threads import sleep

_NANOSECOND = 1e-9
_PAUSES_SECONDS = (0.001, 0.004, 0.016, 0.064)
_DRIFT = 1.1  # a unit so near to a nanosecond is one
# The ratio of the bounds on the unit that is enough to confirm a nanosecond, and to give any other.
_CONFIRMED, _EXACT = 1.5, 1.02

_units: dict[int, float] = {}


class _Reading(NamedTuple):
    """A timestamp, and the host's times between which it was taken."""

    ticks: int
    earliest: float
    latest: float


def tick_seconds(queue: cl.CommandQueue) -> float:
    """Found once for each device, on an idle queue with profiling. 0 if timestamps stand still."""
    if (device := queue.device.int_ptr) not in _units:
        _units[device] = _calibrate(queue)
    return _units[device]


def _calibrate(queue: cl.CommandQueue) -> float:
    buffer = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4)
    first, unit = _read(queue, buffer), 0.0
    for pause in _PAUSES_SECONDS:
        sleep(pause)
        last = _read(queue, buffer)
        if (ticks := last.ticks - first.ticks) <= 0:
            continue
        low, high = (last.earliest - first.latest) / ticks, (last.latest - first.earliest) / ticks
        plain = low / _DRIFT <= _NANOSECOND <= high * _DRIFT
        unit = _NANOSECOND if plain else math.sqrt(low * high)
        if high <= low * (_CONFIRMED if plain else _EXACT):
            break
    return unit


def _read(queue: cl.CommandQueue, buffer: cl.Buffer) -> _Reading:
    """The tightest of a few. Each is the end of a real command, since a marker may go untimed."""
    readings = []
    for _ in range(3):
        earliest = time.perf_counter()
        event = cl.enqueue_fill_buffer(queue, buffer, np.uint32(0), 0, 4)
        queue.finish()
        latest = time.perf_counter()
        readings.append(_Reading(event.get_profiling_info(cl.profiling_info.END), earliest, latest))
    return min(readings, key=lambda reading: reading.latest - reading.earliest)
