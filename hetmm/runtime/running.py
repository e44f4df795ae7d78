"""Turns routed products into jobs: plans them, groups them, and times them for the router."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter

from hetmm.host.threads import get_ident, sleep
from hetmm.operands.call import Product
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.runtime.engines import Engines
from hetmm.runtime.job import Job, Prepared
from hetmm.runtime.options import Options
from hetmm.runtime.plans import Plans, Restriction
from hetmm.runtime.progress import Callback, Progress, bar
from hetmm.runtime.report import Recording
from hetmm.runtime.routing import NO_DEVICE, Choice, Router, described
from hetmm.runtime.starting import Starter

_CALLBACK_SECONDS = 0.1  # a callback that lasts longer may be waiting for another thread's product

Routed = tuple[Product, Choice, Prepared]


class Runner:
    def __init__(
        self, options: Options, engines: Engines, plans: Plans, starter: Starter, router: Router
    ) -> None:
        self._options, self._engines, self._plans = options, engines, plans
        self._starter, self._router = starter, router
        self._watched: list[weakref.ref[Progress]] = []

    def run_all(self, products: Sequence[Product], recording: Recording, only: Restriction) -> None:
        together, start = [], perf_counter()
        for product in products:
            choice = self._router.choose(*described(product.problem), only)
            prepared = self.prepared(product.problem, choice)
            tiling = prepared.plan.tiling
            streams = any(blocking.group for blocking in tiling.blockings.values())
            if BLAS in tiling.blockings or tiling.parts > 1 or streams:
                self.run([(product, choice, prepared)], recording, start)
                start = perf_counter()
            else:
                together.append((product, choice, prepared))
        if together:
            self.run(self._spread(together), recording, start)

    def prepared(self, problem: Problem, choice: Choice) -> Prepared:
        """A plan whose devices are ready. Starting them may measure them, and so change it."""
        prepared = self._plans.get(problem, choice.only)
        while choice.on_devices and self._starter.wait_for(prepared.plan):
            prepared = self._plans.get(problem, choice.only)
        return prepared

    def run(
        self,
        routed: Sequence[Routed],
        recording: Recording,
        start: float,
        callback: Callback | None = None,
    ) -> None:
        """As one job. The router is told the time since `start`."""
        if not (callback or self._options.progress):
            return self._run(routed, recording, start, None)
        flops = sum(product.problem.flops for product, *_ in routed)
        with self.watching("Multiplying", flops, callback) as progress:
            return self._run(routed, recording, start, progress)

    @contextlib.contextmanager
    def watching(
        self, label: str, flops: int, callback: Callback | None = None
    ) -> Iterator[Progress | None]:
        """What tells the callback, or else the options' own, how far a call has got."""
        if not (wanted := callback or self._options.progress) or self._in_callback():
            yield None
            return
        with bar(label) if wanted is True else contextlib.nullcontext(wanted) as tell:
            progress = Progress(tell, flops)
            self._watched = [*filter(weakref.ref.__call__, self._watched), weakref.ref(progress)]
            yield progress

    def _run(
        self,
        routed: Sequence[Routed],
        recording: Recording,
        start: float,
        progress: Progress | None,
    ) -> None:
        _, choice, prepared = routed[0]
        machine = prepared.plan.machine if len(routed) == 1 else self._plans.machine(choice.only)
        planned, predicted = [], 0.0
        for product, its_choice, its in routed:
            no_device = its_choice.on_devices and its.plan.engines == (BLAS,)
            recording.explain(NO_DEVICE if no_device else its_choice, product.problem.flops)
            planned.append((product, its))
            predicted += its.plan.predicted_seconds
        while self._engines.roster.news:
            recording.warnings.append(self._engines.roster.news.pop(0))
        job = Job(planned, machine, recording, progress, not self._options.deterministic)
        if prepared.plan.engines != (BLAS,):
            self._engines.run(job.run, job)
        else:
            with self._starter.sparing_cores():
                job.run(self._engines)  # BLAS needs no turn
        scale = (perf_counter() - start) / predicted  # each is taken to have had its share
        for _, its_choice, its in routed:
            self._router.observe(its_choice, scale * its.plan.predicted_seconds)

    def _in_callback(self) -> bool:
        """Whether a callback made this call. If so, calling it in turn might never end."""
        deadline = perf_counter() + _CALLBACK_SECONDS
        for reference in self._watched:
            while (progress := reference()) and progress.teller and not progress.silenced:
                if progress.teller == get_ident() or perf_counter() > deadline:
                    return True
                sleep(_CALLBACK_SECONDS / 100)
        return False

    def _spread(self, routed: Sequence[Routed]) -> Sequence[Routed]:
        """Move each one-device product to the device that would finish it first.

        Those that share an operand stay together, so that it is uploaded once.
        """
        if len(routed) == 1:
            return routed
        plans, machine = self._plans, self._plans.machine(routed[0][1].only)
        if len(machine.accelerators) == 1 or machine.k1 is not None:
            return routed
        busy = {device.name: 0.0 for device in machine.accelerators}
        homes: dict[Hashable, Sequence[str]] = {}

        def finish_time(prepared: Prepared) -> float:
            plan = prepared.plan
            fits = not any(blocking.group for blocking in plan.tiling.blockings.values())
            waiting = busy.get(plan.engines[0], math.inf) if fits else math.inf
            return waiting + plan.predicted_seconds

        spread = []
        for product, choice, prepared in routed:
            problem = product.problem
            sides = (product.left, problem.left), (product.right, problem.right)
            shared = next((source.name for source, side in sides if side.shared), None)
            if len(prepared.plan.engines) == 1:
                names = homes.get(shared) or busy
                choices = [plans.get(problem, choice.only._replace(device=x)) for x in names]
                best = min(choices, key=finish_time)
                prepared = best if finish_time(best) < math.inf else prepared
                if shared:
                    homes[shared] = prepared.plan.engines
            for name in prepared.plan.engines:
                busy[name] += prepared.plan.predicted_seconds
            spread.append((product, choice, prepared))
        return spread
