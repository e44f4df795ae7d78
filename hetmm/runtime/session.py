"""The one internal interface: what every front end calls to have products computed."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from hetmm.engines import hardware
from hetmm.errors import EngineFault, warn_caller
from hetmm.operands.arguments import narrow_name, result_dtype, summed_in
from hetmm.operands.call import Call, Product
from hetmm.planning import planner
from hetmm.planning.machine import BLAS, BLAS_SCRATCH_BYTES
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem, Side
from hetmm.runtime import options
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Allotment, Inventory
from hetmm.runtime.job import Job, Prepared
from hetmm.runtime.progress import Callback, Progress, bar
from hetmm.runtime.report import Recorder, Recording
from hetmm.runtime.routing import ANY, Restriction, Router
from hetmm.runtime.trace import Trace

_CALLBACK_SECONDS = 0.1  # a callback that lasts longer may be waiting for another thread's product

Planned = tuple[Product, Prepared]


class Session:
    """Its engines close when it is dropped, so whatever holds it keeps them."""

    def __init__(self, given: options.Options) -> None:
        self.options = given
        self.recorder = Recorder(Trace(given.trace) if given.trace else None)
        limit = given.memory_limit if isinstance(given.memory_limit, int) else BLAS_SCRATCH_BYTES
        self.scratch_bytes = min(limit, BLAS_SCRATCH_BYTES)
        """What a product that needs no plan may allocate."""
        self._watched: list[weakref.ref[Progress]] = []
        self._equip(None)

    def _equip(self, allotment: Allotment | None) -> None:
        self.inventory = Inventory(self.options, allotment)
        self.engines = Engines(self.inventory)
        self.router = Router(self.options, self.inventory, self.engines)
        weakref.finalize(self, self.engines.close, ending=True)

    def confine(self, allotment: Allotment) -> None:
        """From now on use only this part of the machine. Devices that were started are let go."""
        self.close()
        self._equip(allotment)

    def close(self) -> None:
        self.router.forget()
        self.engines.close()

    def precision(self, given: str | None) -> str:
        return self.options.precision if given is None else options.precision(given)

    def matmul(
        self, a: Any, b: Any, out: Any, precision: str, signature: Hashable, start: float
    ) -> np.ndarray:
        """Plain matrices, by a direct call if an engine has prepared one, and else by a plan."""
        engines, signature, warnings = self.engines, (signature, precision), list[str]()
        if name := engines.prepared_for(signature):
            c = engines.empty((len(a), b.shape[1]), a.dtype) if out is None else out
            if meter := engines.in_turn(engines.repeat, name, signature, (a, b, c), warnings):
                self.recorder.last.call = time.perf_counter() - start, meter
                return c
        call = Call(a, b, out, empty=engines.empty)
        watched = self.options.progress or self.options.trace
        self.perform(call, precision, start, None if watched else signature, warnings)
        return call.result

    def perform(
        self,
        call: Call,
        precision: str,
        start: float,
        signature: Hashable = None,
        warnings: Sequence[str] = (),
    ) -> None:
        def multiply(product: Product) -> None:
            product.signature = signature
            self.multiply(product, recording)

        with Recording(self.recorder, call.shapes, start) as recording:
            recording.warnings += warnings
            call.perform(multiply, precision)

    def multiply(self, product: Product, recording: Recording, only: Restriction = ANY) -> None:
        self._run([(product, self.router.route(product.problem, only))], recording, only)

    def multiply_all(
        self, products: Sequence[Product], recording: Recording, only: Restriction = ANY
    ) -> None:
        """Products that are free of one another. Devices take them as one job, to overlap them."""
        together = []
        for product in products:
            prepared = self.router.route(product.problem, only)
            tiling = prepared.plan.tiling
            streams = any(blocking.group for blocking in tiling.blockings.values())
            if BLAS in tiling.blockings or tiling.parts > 1 or streams:
                self._run([(product, prepared)], recording, only)
            else:
                together.append((product, prepared))
        if together:
            self._run(self._spread(together, only), recording, only)

    def plan(
        self, m: int, n: int, k: int, dtype: npt.DTypeLike, precision: str | None = None
    ) -> Plan:
        """For warm devices: a named profile's, unless devices were chosen, or else those here."""
        problem = self._problem(m, n, k, dtype, precision)
        return planner.plan(self.inventory.described or self.router.machine(), problem)

    def thresholds(self, dtype: npt.DTypeLike) -> planner.Thresholds:
        machine = self.inventory.described or self.router.machine()
        return planner.thresholds(machine, self._problem(1, 1, 1, dtype, None))

    def start(self, dtype: npt.DTypeLike) -> dict[str, str]:
        """Start all the devices for this type. Returns the kernel of each that works."""
        problem, engines = self._problem(1, 1, 1, dtype, None), self.engines
        kernels: dict[str, str] = {}
        messages: list[str] = []

        def start_all() -> None:
            starts = {}
            for device in self.router.machine().accelerators:
                if planned := device.kernels(problem):
                    warm, kernel = engines.engine(device.name).warm, planned[0].name
                    starts[device.name] = engines.submit(
                        device.name, warm, np.dtype(problem.dtype), kernel, messages
                    )
            for name, start in starts.items():
                try:
                    kernels[name] = start.result()
                except EngineFault as fault:
                    engines.dismiss(name, messages, fault)

        if not hardware.forked:
            engines.in_turn(start_all)
        for message in messages:
            warn_caller(message)
        return kernels

    def _problem(
        self, m: int, n: int, k: int, dtype: npt.DTypeLike, precision: str | None
    ) -> Problem:
        given = np.dtype(dtype)
        summed = summed_in(result := result_dtype(given, given, None))
        side = Side(narrow=narrow_name(given, summed))
        return Problem(
            m,
            n,
            k,
            summed.name,
            summed.itemsize,
            precision=self.precision(precision),
            suits_blas=summed == given,
            left=side,
            right=side,
            narrow_result=narrow_name(result, summed),
        )

    def _run(
        self,
        planned: Sequence[Planned],
        recording: Recording,
        only: Restriction,
        callback: Callback | None = None,
    ) -> None:
        progress = None
        if (wanted := callback or self.options.progress) and not self._in_callback():
            if wanted is True:
                with bar("Multiplying") as draw:
                    return self._run(planned, recording, only, draw)
            progress = Progress(wanted, sum(product.problem.flops for product, _ in planned))
            self._watched = [*filter(weakref.ref.__call__, self._watched), weakref.ref(progress)]

        plan, start = planned[0][1].plan, time.perf_counter()
        machine = plan.machine if len(planned) == 1 else self.router.machine(only)
        job = Job(planned, machine, recording, progress, not self.options.deterministic)
        if plan.engines != (BLAS,):
            return self.engines.run(job)
        job.run(self.engines)  # BLAS needs no turn
        if plan.problem.real_dtype:
            self.router.spent_on_blas(time.perf_counter() - start, plan.problem.flops)
        return None

    def _in_callback(self) -> bool:
        """Whether a callback made this call. If so, calling it in turn might never end."""
        deadline = time.perf_counter() + _CALLBACK_SECONDS
        for reference in self._watched:
            while (progress := reference()) and progress.teller and not progress.silenced:
                if progress.teller == threading.get_ident() or time.perf_counter() > deadline:
                    return True
                time.sleep(_CALLBACK_SECONDS / 100)
        return False

    def _spread(self, planned: Sequence[Planned], only: Restriction) -> Sequence[Planned]:
        """Move each one-device product to the device that would finish it first.

        Those that share an operand stay together, so that it is uploaded once.
        """
        machine = self.router.machine(only)
        if len(planned) == 1 or len(machine.accelerators) == 1 or machine.k1 is not None:
            return planned
        busy = {device.name: 0.0 for device in machine.accelerators}
        homes: dict[Hashable, Sequence[str]] = {}

        def finish_time(choice: Prepared) -> float:
            tiling = choice.plan.tiling
            fits = not any(blocking.group for blocking in tiling.blockings.values())
            return busy.get(choice.plan.engines[0], math.inf) + tiling.seconds if fits else math.inf

        spread = []
        for product, prepared in planned:
            problem = product.problem
            sides = (product.left, problem.left), (product.right, problem.right)
            shared = next((source.name for source, side in sides if side.shared), None)
            if len(prepared.plan.engines) == 1:
                names = homes.get(shared) or busy
                choices = [self.router.when_warm(problem, only._replace(device=x)) for x in names]
                best = min(choices, key=finish_time)
                prepared = best if finish_time(best) < math.inf else prepared
                if shared:
                    homes[shared] = prepared.plan.engines
            for name in prepared.plan.engines:
                busy[name] += prepared.plan.predicted_seconds
            spread.append((product, prepared))
        return spread
