"""Runs a batch's waves on a scheduler: groups on the devices together, the others one by one."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from hetmm.batch import grouping
from hetmm.batch.entries import Entry
from hetmm.batch.grouping import Group
from hetmm.engines.meter import MULTIPLY
from hetmm.operands.call import Call, summed_in
from hetmm.operands.destination import Destination
from hetmm.operands.lists import ListStack
from hetmm.operands.product import Product, Source
from hetmm.planning import merging
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.formats import WGMMA_F16X3
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.router import TINY_VOLUME, Restriction
from hetmm.runtime.journal import Journal
from hetmm.scheduler import Scheduler

_BRIEF_SECONDS = 0.3

Planned = tuple[Group, Blueprint]


class Execution:
    def __init__(self, scheduler: Scheduler, kernel: str | None) -> None:
        self.done: set[int] = set()
        """The ids of the entries whose results are complete."""
        self._conductor, self._recorder = scheduler._conductor, scheduler._recorder
        self._router = self._conductor.router
        self._restriction = Restriction(kernel)
        self._precision = scheduler._precision("high" if kernel == WGMMA_F16X3 else None)

    def kernels_offered(self) -> list[str]:
        devices = self._router.planner().machine.accelerators
        return sorted({kernel.name for device in devices for kernel in device.profile.kernels})

    def run(self, waves: Sequence[Sequence[Entry]]) -> None:
        label = f"a batch of {sum(map(len, waves))}"
        with self._recorder.recording(label, time.perf_counter()) as journal:
            for wave in waves:
                self._run_wave(wave, journal)

    def predict(self, waves: Sequence[Sequence[Entry]]) -> float:
        """As if each group ran alone, so it errs on the long side."""
        problems = [x.problem(self._precision) for wave in waves for x in grouping.groups(wave)]
        problems += [self._alone(x) for wave in waves for x in wave if x.kind is None]
        plans = (self._router.when_warm(x, self._restriction) for x in problems if x.flops)
        return float(sum(plan.tiling.seconds for plan in plans))

    def _run_wave(self, wave: Sequence[Entry], journal: Journal) -> None:
        by_type: dict[np.dtype, list[Planned]] = defaultdict(list)
        for group in grouping.groups(wave):
            problem = group.problem(self._precision)
            if self._restriction.kernel is None and (
                problem.flops < 2 * min(TINY_VOLUME, self._router.direct_volume)
            ):
                self._on_blas(group, problem, journal)
                continue
            blueprint = self._router.route(problem, self._restriction)
            brief = blueprint.tiling.seconds < _BRIEF_SECONDS * problem.count
            if blueprint.engines == (BLAS,) and brief:
                self._on_blas(group, problem, journal)
            elif merging.can_merge(blueprint):
                by_type[group.entries[0].dtype].append((group, blueprint))
            else:
                self._one_group(group, journal)
        for planned in by_type.values():
            if len(planned) == 1 or not self._together(self._spread(planned), journal):
                for group, _ in planned:
                    self._one_group(group, journal)
        for entry in wave:
            if entry.kind is None:
                call = Call.matmul(entry.a, entry.b, entry.out)
                call.perform(lambda product: self._multiply(product, journal), self._precision)
                self._finished([entry])

    def _on_blas(self, group: Group, problem: Problem, journal: Journal) -> None:
        """NumPy needs no stack, so nothing is gathered."""
        start = time.perf_counter()
        with np.errstate(all="ignore"):
            for entry in group.entries:
                np.matmul(entry.a, entry.b, entry.out, dtype=summed_in(entry.dtype))
        meter = journal.meter(BLAS, "blas")
        meter.spent(MULTIPLY, start)
        meter.flops += problem.flops
        self._router.spent_on_blas(time.perf_counter() - start)
        self._finished(group.entries)

    def _one_group(self, group: Group, journal: Journal) -> None:
        self._multiply(_product(group.problem(self._precision), [group]), journal)
        self._finished(group.entries)

    def _together(self, planned: Sequence[Planned], journal: Journal) -> bool:
        """Run groups as one job. False if they do not merge, or a device failed on the way.

        No product of a wave reads what another writes, so any of them may be run again.
        """
        blueprints = [blueprint for _, blueprint in planned]
        lanes = merging.merge(blueprints) if all(map(merging.can_merge, blueprints)) else None
        if lanes is None:
            return False
        groups = [group for group, _ in planned]
        terms = sum(blueprint.problem.whole.terms() for blueprint in blueprints)
        # The lanes hold the shapes. Of the problem, only its type and its total are left to read.
        total = replace(blueprints[0].problem, m=1, n=1, k=terms, count=1)
        if not self._conductor.try_lanes(_product(total, groups), lanes, journal):
            return False
        self._finished(entry for group in groups for entry in group.entries)
        return True

    def _spread(self, planned: Sequence[Planned]) -> list[Planned]:
        """Move each one-device group to the device that would finish it first.

        Groups that share an operand stay together, so that it is uploaded once.
        """
        machine = self._router.planner().machine
        busy = {device.name: 0.0 for device in machine.accelerators}
        homes: dict[Hashable, list[str]] = {}
        spread = []
        for group, blueprint in planned:
            if len(blueprint.engines) == 1 < len(busy) and machine.k1 is None:
                choices = (
                    self._router.when_warm(blueprint.problem, self._restriction._replace(device=x))
                    for x in homes.get(group.shared) or busy
                )
                blueprint = min(
                    choices, key=lambda x: busy.get(x.engines[0], math.inf) + x.tiling.seconds
                )
                if group.shared:
                    homes[group.shared] = list(blueprint.engines)
            for name in busy.keys() & blueprint.engines:
                busy[name] += blueprint.tiling.seconds
            spread.append((group, blueprint))
        return spread

    def _multiply(self, product: Product, journal: Journal) -> None:
        self._conductor.multiply(product, journal, self._restriction)

    def _alone(self, entry: Entry) -> Problem:
        shapes, dtype = Call.matmul(entry.a, entry.b, entry.out).shapes, summed_in(entry.dtype)
        sizes = shapes.m, shapes.n, shapes.k
        return Problem(*sizes, dtype.name, dtype.itemsize, math.prod(shapes.batch), self._precision)

    def _finished(self, entries: Iterable[Entry]) -> None:
        self.done.update(map(id, entries))


def _product(problem: Problem, groups: Sequence[Group]) -> Product:
    entries = [entry for group in groups for entry in group.entries]
    dtype = entries[0].dtype
    names = [[name for group in groups for name in group.names(side)] for side in range(2)]
    left = ListStack([entry.a for entry in entries], names[0], dtype)
    right = ListStack([entry.b.T for entry in entries], names[1], dtype)
    out = ListStack([np.asarray(entry.out) for entry in entries], range(len(entries)), dtype)
    destination = Destination(out, summed_in(dtype), dtype)
    return Product(problem, Source(left, "left"), Source(right, "right"), destination)
