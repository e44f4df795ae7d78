"""Sees a product through: runs its lanes at once, and plans again for whatever a fault leaves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Protocol

from hetmm.engines.blas import BlasEngine
from hetmm.engines.protocol import Engine
from hetmm.errors import DeviceError, EngineFault, OutOfMemory
from hetmm.host.processor import blas_threads
from hetmm.planning import lowering, planner
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.lowering import Lane
from hetmm.planning.machine import BLAS, SMALLEST_MEMORY_BYTES, Machine
from hetmm.planning.tiling import BLAS_SHARE_OF_CORES
from hetmm.runtime.attempt import Attempt, LaneFeed
from hetmm.runtime.job import Job, Stopped

_OUT_OF_MEMORY_RETRIES = 4
_SIGNAL_SECONDS = 0.1  # Windows delivers Ctrl-C only when a wait ends


class Devices(Protocol):
    """The started engines, each with a thread of its own."""

    def engine(self, name: str) -> Engine: ...

    def submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]: ...

    def dismiss(self, name: str) -> None:
        """Never use this engine again."""

    def fault_in(self, job: Job) -> None:
        """Map the pages of a new result, while the engines upload."""


class Driver:
    def __init__(self, job: Job, blueprint: Blueprint, devices: Devices, adaptive: bool) -> None:
        self._job, self._blueprint, self._devices = job, blueprint, devices
        self._adaptive = adaptive
        self._retries: dict[str, int] = {}
        self._faults: list[str] = []

    def run(self) -> None:
        try:
            lanes: Sequence[Lane] = lowering.lower(self._blueprint)
            while lanes:
                lanes = self._attempt(lanes)
            self._job.finish()
        except BaseException:
            self._job.cancel()
            raise

    def _attempt(self, lanes: Sequence[Lane]) -> Sequence[Lane]:
        """Run the lanes, and return new ones for what they did not finish."""
        lanes = [lane for lane in lanes if lane.tasks]
        attempt = Attempt(self._job, lanes, self._adaptive)
        runs, own_feed = {}, None
        for lane in lanes:
            if lane.engine == BLAS:
                own_feed = attempt.feed(lane, BlasEngine())
            else:
                engine = self._devices.engine(lane.engine)
                feed = attempt.feed(lane, engine)
                runs[feed] = self._devices.submit(lane.engine, _run, engine, feed, self._job)
        if own_feed:
            with _leaving_cores(self._blueprint.machine) if runs else contextlib.nullcontext():
                _run(BlasEngine(), own_feed, self._job)
        else:
            self._devices.fault_in(self._job)

        faults = {feed: _outcome(run) for feed, run in runs.items()}
        if self._job.cancelled:
            raise DeviceError("the product was cancelled because the interpreter is exiting")
        machine = self._blueprint.machine
        for feed, fault in faults.items():
            machine = self._after(machine, feed, fault)
        if not (leftovers := attempt.leftovers()):
            return ()
        if not (machine.use_cpu or machine.accelerators):
            raise DeviceError(f"no device is left, and use_cpu is False: {'; '.join(self._faults)}")
        self._blueprint = planner.plan(machine, self._job.product.problem)
        return lowering.lower_regions(self._blueprint, leftovers)

    def _after(self, machine: Machine, feed: LaneFeed, fault: EngineFault | None) -> Machine:
        """The machine to plan for, given how one of its engines fared."""
        name = feed.meter.name
        others = tuple(device for device in machine.accelerators if device.name != name)
        if fault is None:
            if not feed.declined:
                return machine
            able = any(device.kernels(self._job.product.problem) for device in others)
            return replace(machine, accelerators=others, use_cpu=machine.use_cpu or not able)

        self._retries[name] = self._retries.get(name, 0) + 1
        # The peak may be tiny, if the first allocation failed; then the limit says more.
        memory = min(feed.blocking.memory_bytes, max(feed.meter.peak_bytes, 1 << 20)) // 2
        if isinstance(fault, OutOfMemory) and self._retries[name] <= _OUT_OF_MEMORY_RETRIES:
            smaller = (
                replace(device, memory_bytes=max(memory, SMALLEST_MEMORY_BYTES))
                if device.name == name
                else device
                for device in machine.accelerators
            )
            return replace(machine, accelerators=tuple(smaller))
        self._faults.append(f"{name}: {fault}")
        self._job.warnings.append(f"{name} failed, so its work moves to other engines: {fault}")
        self._devices.dismiss(name)
        return replace(machine, accelerators=others)


def _run(engine: Engine, feed: LaneFeed, job: Job) -> EngineFault | None:
    """Run an engine to its end. Its own fault is returned; any other error ends the job."""
    try:
        engine.run(feed)
    except Stopped:
        pass
    except EngineFault as fault:
        return fault.with_traceback(None)
    except BaseException:
        job.cancel()
        raise
    finally:
        feed.halt()
    return None


def _outcome(run: Future[EngineFault | None]) -> EngineFault | None:
    while not run.done():
        with contextlib.suppress(futures.TimeoutError):
            run.exception(_SIGNAL_SECONDS)
    return run.result()


def _leaving_cores(machine: Machine) -> contextlib.AbstractContextManager[Any]:
    """Hold BLAS to its share of the cores."""
    import threadpoolctl

    threads = min(blas_threads(), max(1, int(machine.host.cores * BLAS_SHARE_OF_CORES)))
    return threadpoolctl.threadpool_limits(threads, "blas")
