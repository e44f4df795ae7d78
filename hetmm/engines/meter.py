"""Counts what an engine really did in one call."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

PACK, UPLOAD, PREPARE, MULTIPLY, DOWNLOAD, UNPACK = ACTIVITIES = (
    "pack",
    "upload",
    "prepare",
    "multiply",
    "download",
    "unpack",
)


class Interval(NamedTuple):
    """A stretch of one activity, in seconds of `time.perf_counter`."""

    activity: str
    start: float
    stop: float


@dataclass
class Meter:
    """Each count has one writer at a time, so there is no lock."""

    name: str
    kind: str
    on_flops: Callable[[int], None] | None = None
    intervals: list[Interval] | None = None
    """Kept only for a trace."""
    flops: int = 0
    launches: Counter[str] = field(default_factory=Counter)
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    peak_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(ACTIVITIES, 0.0))

    def multiplied(self, flops: int) -> None:
        self.flops += flops
        if self.on_flops:
            self.on_flops(flops)

    def held(self, size_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, size_bytes)

    def spent(
        self, activity: str, start: float, stop: float | None = None, shared_seconds: float = 0
    ) -> None:
        """Record an interval, up to now by default. `shared_seconds` of it were counted already."""
        stop = time.perf_counter() if stop is None else stop
        self.seconds[activity] += stop - start - shared_seconds
        if self.intervals is not None:
            self.intervals.append(Interval(activity, start, stop))
