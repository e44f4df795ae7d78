"""The whole of what passes between the runtime and an engine."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from hetmm.engines.matrices import Outcome, Routine
from hetmm.host.scattered import Matrices
from hetmm.operands.call import Product
from hetmm.operands.sink import Sink
from hetmm.planning.residence import Residence
from hetmm.planning.shapes import Tile
from hetmm.planning.tasks import Lane, Task
from hetmm.profiles.schema import DeviceProfile

ACTIVITIES = ("pack", "upload", "prepare", "multiply", "download", "unpack")
PACK, UPLOAD, PREPARE, MULTIPLY, DOWNLOAD, UNPACK = ACTIVITIES


class Stopped(Exception):
    """Unwinds an engine whose work was cancelled or recalled."""


class Meter:
    """Counts what an engine really did in one call. It has one writer at a time."""

    def __init__(self, name: str, kind: str, tracing: bool) -> None:
        self.name, self.kind = name, kind
        self.flops = self.bytes_to_device = self.bytes_from_device = self.peak_bytes = 0
        self.bytes_packed = 0
        self.largest_term = math.inf if kind == "blas" else 0.0
        """About the greatest |a|·|b| that it can have met; inf if it met NaN, or did not look."""
        self.launches: dict[str, int] = {}
        """By kernel."""
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.intervals: list[tuple[float, float, str]] | None = [] if tracing else None
        """Each start and stop, by `time.perf_counter`, with its activity."""
        self.on_flops: Callable[[int], None] | None = None

    def multiplied(self, flops: int) -> None:
        self.flops += flops
        if self.on_flops:
            self.on_flops(flops)

    def add(self, other: Meter) -> None:
        """Count its work too."""
        self.flops += other.flops
        self.bytes_to_device += other.bytes_to_device
        self.bytes_from_device += other.bytes_from_device
        self.bytes_packed += other.bytes_packed
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)
        for name, count in other.launches.items():
            self.launches[name] = self.launches.get(name, 0) + count
        for name, seconds in other.seconds.items():
            self.seconds[name] += seconds

    def credit(self, count: int, planned: str, ran: str) -> None:
        """So many of the launches of one kernel turned out to be another's."""
        if count := min(count, self.launches.get(planned, 0)):
            self.launches[ran] = self.launches.get(ran, 0) + count
            self.launches[planned] -= count
            if not self.launches[planned]:
                del self.launches[planned]

    def spent(self, activity: str, start: float, stop: float | None = None) -> None:
        """Record an interval, up to now by default."""
        stop = time.perf_counter() if stop is None else stop
        self.seconds[activity] += stop - start
        if self.intervals is not None:
            self.intervals.append((start, stop, activity))


class Watched(Protocol):
    """What an engine needs of any call."""

    meter: Meter
    warnings: list[str]
    """For the caller, of what the engine worked around."""

    def check(self) -> None:
        """Raise `Stopped` if the engine should stop."""


class Work(Watched, Protocol):
    """One engine's part in a running job."""

    products: Sequence[Product]
    """By the tiles' `part`."""
    job: object
    """The same object for engines that run together, and for no other run."""
    lane: Lane
    fixed: bool
    """Its tasks are exactly those of its lane."""
    alone: bool
    """No other engine is at work, so it may keep the interpreter busy as it waits."""
    await_writes: Callable[[], None] | None
    """Set by an engine whose writes to C go on after `write` returns. Any thread may call it."""

    def tasks(self) -> Iterator[Task | None]:
        """None means that there is no task just now, but may be later."""

    def likely_tasks(self) -> Iterator[Task]:
        """Those that `tasks` may give, in the likeliest order."""

    def write(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Wraps every write to C, of values that are known to be good."""

    def committed(self, tile: Tile, lines: int) -> None:
        """The tile's first `lines` have reached C, or nothing can now stop them."""

    def decline(self, tile: Tile) -> None:
        """Leave a tile, none of it committed, to another engine. This is no fault."""


class Engine(Protocol):
    """Only one thread at a time calls an engine."""

    name: str
    kind: str

    @property
    def profile(self) -> DeviceProfile:
        """The one that it was opened with, until `warm` or `run` measures what that only estimates.

        It is then a new object. Any thread may read it.
        """

    def warm(self, dtype: np.dtype, kernel: str, warnings: list[str]) -> str:
        """Pay for start-up now. Returns the kernel that will run when `kernel` is planned.

        It builds and times only that kernel and those that it falls back on, each once.
        """

    def verify(self, dtype: np.dtype) -> None:
        """Time a kernel for this type and the link, and correct a profile that is plainly wrong."""

    def reserve(self, up_bytes: int, down_bytes: int) -> None:
        """Pin the host memory that a call with so much traffic would otherwise stop to pin."""

    def is_warm(self, work: Work) -> bool:
        """Whether `run` would have nothing to start or to compile."""

    def run(self, work: Work) -> None:
        """Do tasks until there are none. Once it returns or raises, it touches no operand.

        For each tile and step, read blocks from the product's `left` and `right`, and call
        `work.check`. Write a finished tile by `work.write(sink.write, ...)` and `work.committed`,
        or leave it to another engine by `work.decline`. Raise `EngineFault` for the engine's own
        failures, or `OutOfMemory` if smaller blocks might succeed. Any other error ends the job.
        """

    def can_repeat(self, signature: Hashable) -> bool:
        """Whether it has prepared a direct call for such arguments. Any thread may ask."""

    def repeat(
        self, signature: Hashable, a: Matrices, b: Matrices, c: Matrices, sink: Sink | None = None
    ) -> Meter | None:
        """Compute a @ b by that call, into `c` or else through its sink, and return the counts.

        After None, or a fault, the whole product may be done again.
        """

    def tidy(self) -> None:
        """Free the blocks of kept operands that were released."""

    def close(self) -> None:
        """Free everything."""


@runtime_checkable
class Factorizer(Protocol):
    """An engine on which matrices can stay. Its `warm` also takes LEAVES for a kernel."""

    def can_factor(self, dtype: np.dtype, kernels: Sequence[str]) -> bool:
        """Whether `factor` would have nothing to start or to compile, with these kernels."""

    def factor(self, routine: Routine, plan: Residence, work: Watched) -> Outcome:
        """Run a routine that fits. It ends and fails as `Engine.run` does."""
