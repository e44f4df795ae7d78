"""Takes a product from its plan to its end, on one scheduler's engines."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

import numpy as np

from hetmm.errors import EngineFault, warn_caller
from hetmm.fleet import Fleet
from hetmm.inventory import Allotment, Inventory
from hetmm.operands.product import Product
from hetmm.options import Options
from hetmm.planning.lowering import Lane, lower
from hetmm.planning.machine import BLAS, Machine
from hetmm.planning.shapes import Problem
from hetmm.router import TINY_VOLUME, UNRESTRICTED, Restriction, Router
from hetmm.runtime import progress
from hetmm.runtime.driver import Driver
from hetmm.runtime.job import Job
from hetmm.runtime.journal import Journal


class Conductor:
    """It holds nothing of its scheduler, so that a scheduler that is dropped can close it."""

    def __init__(self, options: Options, allotment: Allotment | None = None) -> None:
        self.inventory = Inventory(options, allotment)
        self.fleet = Fleet(self.inventory)
        self.router = Router(options, self.inventory, self.fleet)
        self._options = options

    def multiply(
        self, product: Product, journal: Journal, restriction: Restriction = UNRESTRICTED
    ) -> None:
        problem, start = product.problem, time.perf_counter()
        blueprint = self.router.route(problem, restriction)
        with contextlib.nullcontext() if blueprint.engines == (BLAS,) else self.fleet.turn():
            if self.fleet.dismissed.intersection(blueprint.engines):  # while it awaited its turn
                blueprint = self.router.when_warm(problem, restriction)
            with self._job(product, blueprint.tiling.parts, journal) as job:
                self._driver(job, blueprint.machine, blueprint.engines).run(lower(blueprint))
        if problem.real_dtype and problem.flops >= 2 * TINY_VOLUME:
            self.router.spent_on_blas(time.perf_counter() - start)

    def try_lanes(self, product: Product, lanes: Sequence[Lane], journal: Journal) -> bool:
        """Run lanes of devices once. False if a fault left part of the product undone."""
        engines = tuple(lane.engine for lane in lanes)
        with self.fleet.turn(), self._job(product, 1, journal) as job:
            driver = self._driver(job, self.router.planner().machine, engines)
            return self.fleet.dismissed.isdisjoint(engines) and driver.run(lanes, persist=False)

    def start(self, problem: Problem) -> dict[str, str]:
        """Start all the devices for this type of problem. Returns the kernel of each that works."""
        fleet, kernels = self.fleet, {}
        messages: list[str] = []
        with fleet.turn():
            starts = {}
            for device in self.router.planner().machine.accelerators:
                if planned := device.kernels(problem):
                    given = np.dtype(problem.dtype), planned[0].name, messages.append
                    warm = fleet.engine(device.name).warm
                    starts[device.name] = fleet.submit(device.name, warm, *given)
            for name, start in starts.items():
                try:
                    kernels[name] = start.result()
                except EngineFault as fault:
                    messages.append(f"{name} failed to start, and will not be used: {fault}")
                    fleet.dismiss(name)
        warn_caller(messages)
        return kernels

    @contextlib.contextmanager
    def _job(self, product: Product, parts: int, journal: Journal) -> Iterator[Job]:
        wanted = self._options.progress
        if wanted is True:
            with progress.bar("Multiplying") as advance:
                yield Job(product, parts, advance, journal)
        else:
            yield Job(product, parts, wanted or None, journal)

    def _driver(self, job: Job, machine: Machine, engines: tuple[str, ...]) -> Driver:
        if engines != (BLAS,):
            self.fleet.running = job
        return Driver(job, machine, self.fleet, adaptive=not self._options.deterministic)
