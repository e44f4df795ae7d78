"""Sees a product through: runs its lanes at once, and plans again for whatever a fault leaves."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Protocol

from hetmm.engines.blas import BlasEngine
from hetmm.engines.protocol import Engine
from hetmm.errors import DeviceError, EngineFault, OutOfMemory
from hetmm.planning import lowering, planner
from hetmm.planning.blocking import footprint
from hetmm.planning.lowering import Lane
from hetmm.planning.machine import BLAS, SMALLEST_MEMORY_BYTES, Machine
from hetmm.planning.shapes import Tile
from hetmm.runtime import cores
from hetmm.runtime.attempt import Attempt, LaneFeed
from hetmm.runtime.job import Job, Stopped

_OUT_OF_MEMORY_RETRIES = 4
_SIGNAL_SECONDS = 0.1  # Windows delivers Ctrl-C only when a wait ends
_WIND_DOWN_SECONDS = 0.3  # for engines to let go of the operands; one that is compiling cannot

_BLAS = BlasEngine()


class Devices(Protocol):
    """The started engines, each with a thread of its own."""

    def engine(self, name: str) -> Engine: ...

    def submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...

    def dismiss(self, name: str) -> None:
        """Never use this engine again."""

    def lend_a_hand(self, job: Job) -> None:
        """Use the caller's idle thread: wake the crew, and map the pages of a new result."""


class Driver:
    def __init__(self, job: Job, machine: Machine, devices: Devices, adaptive: bool) -> None:
        self._job, self._machine, self._devices = job, machine, devices
        self._adaptive = adaptive
        self._runs: dict[LaneFeed, Future[EngineFault | None]] = {}
        self._retries: Counter[str] = Counter()
        self._faults: list[str] = []
        self._declined = False

    def run(self, lanes: Sequence[Lane], persist: bool = True) -> bool:
        """Returns whether the product is complete. Only without `persist` may it not be."""
        try:
            while leftovers := self._attempt(lanes):
                if not persist:
                    return False
                lanes = self._replan(leftovers)
            self._job.finish()
        except BaseException:
            self._job.cancel()
            futures.wait(self._runs.values(), _WIND_DOWN_SECONDS)
            self._runs = {}  # the error's traceback holds this driver, and a run may hold the error
            raise
        return True

    def _attempt(self, lanes: Sequence[Lane]) -> list[Tile]:
        """Run the lanes, and return what they did not finish."""
        lanes = [lane for lane in lanes if lane.tasks]
        attempt, machine = Attempt(self._job, lanes, self._adaptive), self._machine
        self._runs, own_feed = {}, None
        for lane in lanes:
            if lane.engine == BLAS:
                own_feed = attempt.feed(lane, _BLAS)
            else:
                engine = self._devices.engine(lane.engine)
                feed = attempt.feed(lane, engine)
                self._runs[feed] = self._devices.submit(lane.engine, _run, engine, feed, self._job)
        if own_feed is None:
            self._devices.lend_a_hand(self._job)
        else:
            with cores.leaving_some(machine.host.cores) if self._runs else contextlib.nullcontext():
                _run(_BLAS, own_feed, self._job)

        for feed in self._runs:
            self._machine = self._after(self._machine, feed, self._outcome(feed))
        if self._job.cancelled:
            raise SystemExit  # the interpreter is exiting, so this daemon thread ends quietly
        return attempt.leftovers()

    def _outcome(self, feed: LaneFeed) -> EngineFault | None:
        while not self._runs[feed].done():
            with contextlib.suppress(futures.TimeoutError):
                self._runs[feed].exception(_SIGNAL_SECONDS)
        return self._runs[feed].result()

    def _after(self, machine: Machine, feed: LaneFeed, fault: EngineFault | None) -> Machine:
        """The machine to plan for, given how one of its engines fared."""
        if fault is None and not feed.declined:
            return machine
        name = feed.meter.name
        device = next(each for each in machine.accelerators if each.name == name)
        others = tuple(each for each in machine.accelerators if each is not device)
        if fault is None:
            self._declined = True
        elif isinstance(fault, OutOfMemory) and self._retries[name] < _OUT_OF_MEMORY_RETRIES:
            self._retries[name] += 1
            smaller = replace(device, memory_bytes=_memory_to_retry_with(feed))
            return replace(machine, accelerators=(*others, smaller))
        else:
            self._faults.append(f"{name}: {fault}")
            self._job.warnings.append(f"{name} failed, so its work moves to other engines: {fault}")
            self._devices.dismiss(name)
        return replace(machine, accelerators=others)

    def _replan(self, leftovers: Sequence[Tile]) -> Sequence[Lane]:
        """Even under `use_cpu=False`, BLAS takes blocks that a sound device cannot compute."""
        machine = self._machine
        if not (machine.use_cpu or machine.accelerators or self._declined):
            raise DeviceError(f"no device is left, and use_cpu is False: {'; '.join(self._faults)}")
        return lowering.lower_regions(planner.plan(machine, self._job.product.problem), leftovers)


def _run(engine: Engine, feed: LaneFeed, job: Job) -> EngineFault | None:
    """Run an engine to its end. Its own fault is returned; any other error ends the job."""
    try:
        engine.run(feed)
    except Stopped:
        pass
    except EngineFault as fault:
        return type(fault)(*fault.args)  # with no traceback, which would keep its memory alive
    except BaseException:
        job.cancel()
        raise
    finally:
        feed.halt()
    return None


def _memory_to_retry_with(feed: LaneFeed) -> int:
    """Half of what it held, or of what one tile needs if it failed before it held that much."""
    blocking = feed.blocking
    sizes = footprint(feed.product.problem, blocking)
    wanted = min(blocking.memory_bytes, max(feed.meter.peak_bytes, sizes.total(1, 1, 1)))
    return max(wanted // 2, SMALLEST_MEMORY_BYTES)
