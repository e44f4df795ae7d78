"""Sees products through: runs their lanes at once, and plans again for whatever a fault leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from hetmm.engines.blas import engine as blas
from hetmm.engines.protocol import Stopped, Work
from hetmm.errors import DeviceError, EngineFault, OutOfMemory
from hetmm.host import processor
from hetmm.host.threads import Lock, Pending
from hetmm.operands.call import Product
from hetmm.operands.sink import Sink
from hetmm.operands.sources import Matrix
from hetmm.planning import planner, tasks
from hetmm.planning.blocking import footprint
from hetmm.planning.cost import BLAS_SHARE_OF_CORES
from hetmm.planning.machine import BLAS, SMALLEST_MEMORY_BYTES, Machine
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Tile
from hetmm.planning.tasks import Lane
from hetmm.runtime.balancing import Balancer
from hetmm.runtime.engines import Engines
from hetmm.runtime.progress import Progress
from hetmm.runtime.report import Recording
from hetmm.runtime.work import LaneWork, SharedWork

_WIND_DOWN_SECONDS = 0.3  # for an engine to let go of the operands; one that is compiling cannot


@dataclass(eq=False, slots=True)
class Prepared:
    """A plan, and what running it has worked out that would be the same next time."""

    plan: Plan
    of_class: bool = False
    """Whether every product of its class of size takes the same tiling."""
    lanes: tuple[Lane, ...] | None = None


class Job:
    """One product, or several that devices can take together. Its thread holds the turn.

    A lone lane runs on that thread, unless its engine has yet to start. Otherwise each lane has a
    thread of its own and this one only waits, so that Ctrl-C never lands in anything shared.
    """

    def __init__(
        self,
        planned: Sequence[tuple[Product, Prepared]],
        machine: Machine,
        recording: Recording,
        progress: Progress | None,
        adaptive: bool,
    ) -> None:
        self.cancelled = False
        self._planned, self._recording, self._progress = planned, recording, progress
        self._adaptive, self._machine, self._as_planned = adaptive, machine, True
        self._products = list(map(itemgetter(0), planned))
        self._works: Sequence[LaneWork] = ()
        self._runs: list[Pending[EngineFault | None]] = []
        self._faults: list[str] = []
        self._declined = False

    @property
    def in_callers_code(self) -> bool:
        """Whether it is in a callback or a store's slicing, which might itself multiply."""
        slicing = any(product.turn and product.turn.locked() for product in self._products)
        return slicing or bool(self._progress and self._progress.teller)

    def run(self, engines: Engines) -> None:
        try:
            self._engines = engines
            for device in self._machine.accelerators if engines.roster.failed else ():
                if device.name in engines.roster.failed:  # while this job awaited its turn
                    self._do_without(device.name)
            if len(self._planned) == 1:
                self._run_one(*self._planned[0])
            else:
                self._run_together()
            if self._progress:
                self._progress.finish()
        except BaseException:
            self.cancel()
            while self._runs:  # a run may hold the error, whose traceback holds this job
                self._runs.pop().wait(_WIND_DOWN_SECONDS)
            raise

    def cancel(self) -> None:
        """Stop the engines. They may take a while, but once this returns, none writes to C."""
        self._stop()
        for work in self._works:
            work.stop_writing()

    def _stop(self) -> None:
        self.cancelled = True
        if self._progress:
            self._progress.silenced = True
        for work in self._works:
            work.stopped = True

    def _run_one(self, product: Product, prepared: Prepared) -> None:
        plan, problem, sums = prepared.plan, product.problem, None
        if plan.tiling.parts > 1:  # each part of k has a sum of its own, added in a fixed order
            dtype = product.sink.dtype
            sums = np.zeros((plan.tiling.parts, problem.m, problem.n), dtype)
            unrounded = replace(product, problem=replace(problem, narrow_result=None))
            self._products = [replace(unrounded, sink=Sink(Matrix(x), dtype, dtype)) for x in sums]

        if prepared.lanes and self._as_planned:
            if leftovers := self._attempt(prepared.lanes):
                self._complete(leftovers)
        else:
            for count, region in enumerate(tasks.regions(plan), 1):
                lanes = tasks.lanes(plan, region) if self._as_planned else None
                self._complete(region if lanes is None else self._attempt(lanes))
                whole = lanes if count == 1 else None
            prepared.lanes = whole

        if sums is not None:
            with np.errstate(all="ignore"):
                total = sums.sum(axis=0, dtype=sums.dtype)
            product.sink.pour(problem.whole, Matrix(total))

    def _run_together(self) -> None:
        boxes = [x.problem.whole._replace(part=i) for i, x in enumerate(self._products)]
        if self._as_planned:
            plans = (prepared.plan for _, prepared in self._planned)
            each = (tasks.lanes(plan, [box]) for plan, box in zip(plans, boxes, strict=True))
            boxes = self._attempt(tasks.merged(lane for lanes in each for lane in lanes))
        self._complete(boxes)

    def _complete(self, boxes: list[Tile]) -> None:
        """Even under `use_cpu=False`, BLAS takes blocks that a sound device cannot compute."""
        while boxes:
            machine, problem = self._machine, self._products[boxes[0].part].problem
            if not (machine.use_cpu or machine.accelerators or self._declined):
                faults = "; ".join(self._faults) or "they failed in another call"
                raise DeviceError(f"no device is left, and use_cpu is False: {faults}")
            now = [box for box in boxes if self._products[box.part].problem is problem]
            boxes = [box for box in boxes if self._products[box.part].problem is not problem]
            boxes += self._attempt(tasks.lanes(planner.plan(machine, problem), now))

    def _attempt(self, lanes: Sequence[Lane]) -> list[Tile]:
        """Run the lanes, and return what they did not finish."""
        if not (lanes := list(filter(attrgetter("tasks"), lanes))):  # it is below the diagonal
            return []
        engines, alone = self._engines, len(lanes) == 1
        kind = SharedWork if self._adaptive and not alone else LaneWork
        works, runs = [], []
        for lane in lanes:
            engine = None if lane.engine == BLAS else engines.engine(lane.engine)
            meter = self._recording.meter(lane.engine, engine.kind if engine else "blas")
            meter.on_flops = self._progress.advance if self._progress else None
            works.append(kind(self._products, lane, meter, self._recording.warnings, alone))
            works[-1].job = works[0].job
            runs.append(engine.run if engine else self._blas(alone))
        if kind is SharedWork:
            self._share(works)
        self._works = works
        if self.cancelled:
            self._stop()

        fresh = self._products[0].fresh
        if fresh is not None and not (alone and engine is None):
            engines.copying.map_pages(fresh)
        if alone and (engine is None or engine.is_warm(works[0])):
            faults = [self._run_lane(runs[0], works[0])]
        else:
            for run, work in zip(runs, works, strict=True):
                self._runs.append(engines.turns.submit(work.lane.engine, self._run_lane, run, work))
            faults = [run.result() for run in self._runs]
            self._runs = []
        if self.cancelled:
            raise SystemExit  # the interpreter is exiting, so this daemon thread ends quietly
        if alone and not (faults[0] or works[0].declined):
            return []
        for work, fault in zip(works, faults, strict=True):
            self._learn(work, fault)
        return [tile for work in works for tile in work.leftovers()]

    def _share(self, works: Sequence[Any]) -> None:
        lanes, meters = [work.lane for work in works], self._recording.meters
        flops_per_term = self._products[0].problem.flops_per_term
        balancer = Balancer(lanes, lambda name: meters[name].flops / flops_per_term)
        lock = Lock()
        for work in works:
            work.join(lanes, balancer, lock)

    def _run_lane(self, run: Callable[[Work], None], work: LaneWork) -> EngineFault | None:
        """Run an engine to its end. Its own fault is returned; any other error ends the job."""
        try:
            run(work)
        except Stopped:
            pass
        except EngineFault as fault:
            return type(fault)(*fault.args)  # with no traceback, which would keep its memory alive
        except BaseException:
            self._stop()
            raise
        finally:
            work.ended()
        return None

    def _blas(self, alone: bool) -> Callable[[Work], None]:
        """What runs BLAS. On another thread it has its share of the cores, in this one's limit."""
        if alone:
            return partial(blas.run, empty=self._engines.copying.scratch.empty)
        share = max(1, int(self._machine.host.cores * BLAS_SHARE_OF_CORES))
        limit = min(share, processor.blas_limit())

        def run(work: Work) -> None:
            with processor.blas_held_to(limit):
                blas.run(work)

        return run

    def _learn(self, work: LaneWork, fault: EngineFault | None) -> None:
        """Change the machine to plan for, given how one of its engines fared."""
        name = work.lane.engine
        if isinstance(fault, OutOfMemory) and (memory_bytes := _memory_to_retry_with(work)):
            self._do_without(name, memory_bytes)
        elif fault:
            self._faults.append(f"{name}: {fault}")
            self._engines.dismiss(name, work.warnings, fault)
            self._do_without(name)
        elif work.declined:
            self._declined = True
            self._do_without(name)

    def _do_without(self, name: str, memory_bytes: int = 0) -> None:
        """Without the device, or without more of its memory than this."""
        devices = (
            replace(each, memory_bytes=memory_bytes) if each.name == name else each
            for each in self._machine.accelerators
        )
        left = tuple(each for each in devices if each.memory_bytes)
        self._machine, self._as_planned = replace(self._machine, accelerators=left), False


def _memory_to_retry_with(work: LaneWork) -> int:
    """Half of what it held, or of what one tile needs if that is more. 0 if it had the least."""
    part, blocking = next(iter(work.lane.blockings.items()))
    least = footprint(work.products[part].problem, blocking).total(1, 1, 1)
    wanted = min(blocking.memory_bytes, max(work.meter.peak_bytes, least))
    half = max(wanted // 2, SMALLEST_MEMORY_BYTES)
    return half if half < blocking.memory_bytes else 0
