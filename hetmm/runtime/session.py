"""The one internal interface: what every front end calls to have its work routed and done."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np
import numpy.typing as npt

from hetmm.engines import hardware
from hetmm.engines.protocol import Meter
from hetmm.errors import warn_caller
from hetmm.host.scattered import Matrices
from hetmm.operands.arguments import narrow_name, result_dtype, summed_in
from hetmm.operands.call import Call, Product
from hetmm.operands.plain import likeness, may_go_direct
from hetmm.operands.sink import Sink
from hetmm.operands.sources import Matrix
from hetmm.planning import planner
from hetmm.planning.classes import rounded
from hetmm.planning.machine import BLAS_SCRATCH_BYTES
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem, Side
from hetmm.profiles.schema import Device
from hetmm.runtime import options, routing
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Allotment, Inventory
from hetmm.runtime.plans import ANY, Plans, Restriction
from hetmm.runtime.report import TOO_BRIEF, Reason, Recorder, Recording, Report
from hetmm.runtime.roster import Roster
from hetmm.runtime.routing import Choice, Router
from hetmm.runtime.running import Runner
from hetmm.runtime.starting import Starter
from hetmm.runtime.trace import Trace

_ROOM_TO_OVERFLOW = 2**12  # for rounding, complex numbers and the sums of Winograd's recursion
_WORTH_SCANNING_BYTES = 256 << 10


class Session:
    """Its engines close when it is dropped, so whatever holds it keeps them.

    Its parts are for the rest of `runtime`. Front ends use its methods.
    """

    def __init__(self, given: options.Options) -> None:
        self.options = given
        self.recorder = Recorder(Trace(given.trace) if given.trace else None)
        limit = given.memory_limit if isinstance(given.memory_limit, int) else BLAS_SCRATCH_BYTES
        self.scratch_bytes = min(limit, BLAS_SCRATCH_BYTES)
        """What a product that needs no plan may allocate."""
        self._is_watched = bool(given.progress or given.trace)
        self._equip(None)

    def _equip(self, allotment: Allotment | None) -> None:
        self.allotment, self.roster = allotment, Roster()
        self.inventory = Inventory(self.options, allotment)
        self.engines = Engines(self.inventory, self.roster)
        self.plans = Plans(self.options, self.inventory, self.roster)
        self.starter = Starter(self.inventory, self.engines, not self.options.deterministic)
        self.router = router = Router(self.options, self.plans, self.starter)
        self.runner = Runner(self.options, self.engines, self.plans, self.starter, router)
        self.choose, self.sparing_cores = router.choose, self.starter.sparing_cores
        self.brief_volumes = router.brief_volumes
        self.pinned_volume, self.unplanned_volume = router.pinned_volume, router.unplanned_volume
        self.brief_flops, self.least_flops = router.brief_flops, router.least_flops
        weakref.finalize(self, _close, self.starter, self.engines, ending=True)

    def confine(self, allotment: Allotment) -> None:
        """From now on use only this part of the machine. Devices that were started are let go."""
        self.close()
        self._equip(allotment)

    def close(self) -> None:
        self.router.waits = False
        _close(self.starter, self.engines, ending=False)

    def precision(self, given: str | None) -> str:
        return self.options.precision if given is None else options.precision(given)

    # Choosing, and what became of it.

    def choose_plain(
        self, a: np.ndarray, b: np.ndarray, precision: str, scaled: bool = False
    ) -> Choice:
        """For matrices that `plain_volume` takes. A `scaled` product has an alpha or a beta."""
        operation = routing.product(precision, likeness(a, b), scaled)
        return self.choose(operation, a.dtype, (len(a), b.shape[1], len(b), 1))

    def choose_product(self, problem: Problem, only: Restriction = ANY) -> Choice:
        return self.choose(*routing.described(problem), only)

    def observe(self, choice: Choice, seconds: float) -> bool:
        is_brief = self.router.observe(choice, seconds)
        if self.roster.news:
            self.tell_news()
        return is_brief

    def ran_on_numpy(self, choice: Choice | None, flops: int, start: float) -> None:
        """Leave the report of a call that NumPy did. One with no choice was too brief for one."""
        seconds = perf_counter() - start
        self.recorder.last.call = seconds, flops, choice or TOO_BRIEF
        if choice:
            self.observe(choice, seconds)

    def tell_news(self) -> None:
        """Give the warnings that arose outside any call."""
        with contextlib.suppress(IndexError):
            while True:
                warn_caller(self.roster.news.pop(0))

    def recording(self, label: object, start: float) -> Recording:
        return Recording(self.recorder, label, start)

    def record(self, call: Report | tuple[float, int, Reason]) -> None:
        """A report for this thread, or the seconds, flops and reason of a call that was NumPy's."""
        self.recorder.last.call = call

    @property
    def report(self) -> Report:
        return self.recorder.report

    @property
    def outline(self) -> tuple[str, Reason, int]:
        return self.recorder.outline

    def trace_to(self, path: Path) -> None:
        self.recorder.trace, self._is_watched = Trace(path), True

    def add_to_trace(self, label: str, start: float, stop: float, meter: Meter) -> None:
        if self.recorder.trace:
            self.recorder.trace.add(label, start, stop, [meter])

    # Multiplying.

    def matmul(
        self,
        a: np.ndarray,
        b: np.ndarray,
        out: np.ndarray | None,
        precision: str,
        choice: Choice,
        start: float,
        empty: Callable[..., np.ndarray] | None = None,
        scalars: tuple[complex, complex] | None = None,
    ) -> np.ndarray:
        """As `choose_plain` chose: by the direct path if that is open, and else by a plan.

        With alpha, which is not 0, and beta, it is `gemm`.
        """
        engines, warnings, kind = self.engines, list[str](), None
        empty = empty or engines.copying.empty
        if choice.on_devices and not self._is_watched and may_go_direct(a, b, out):
            kind, sizes = (likeness(a, b), a.dtype, precision), (len(a), b.shape[1], len(b))
            for of_class in True, False:
                signature = self._signature(kind, sizes, of_class)
                if name := engines.with_direct_path(signature):
                    c = empty(sizes[:2], a.dtype) if out is None else out
                    copies = not scalars and kind[0] != "symmetric"
                    sink = None if copies else Sink(Matrix(c), c.dtype, c.dtype, *scalars or ())
                    given = name, signature, (a, b, c, sink), warnings
                    if meter := engines.turns.take(engines.repeat, *given):
                        seconds = perf_counter() - start
                        self.recorder.last.call = seconds, {name: meter}, choice
                        self.observe(choice, seconds)
                        return c
        self.roster.news += warnings
        call = Call(a, b, out, scalars, empty, self.scratch_bytes)
        self.perform(call, precision, start, choice, kind)
        return call.result

    def signature_of(self, problem: Problem, choice: Choice) -> Hashable:
        """With it, a product opens the direct path for `repeat`. None if it may not."""
        is_open = choice.on_devices and not self._is_watched
        return (problem, choice.only, self.roster.version) if is_open else None

    def repeat(
        self, signature: Hashable, matrices: Sequence[Matrices], recording: Recording
    ) -> bool:
        """Take the direct path with these as A, B and C. False if it is not open to them."""
        engines, meter = self.engines, None
        if name := engines.with_direct_path(signature):
            meter = engines.turns.take(
                engines.repeat, name, signature, matrices, recording.warnings
            )
        if meter:
            recording.meter(meter.name, meter.kind).add(meter)
        return bool(meter)

    def perform(
        self,
        call: Call,
        precision: str,
        start: float,
        choice: Choice | None = None,
        kind: Hashable = None,
    ) -> None:
        """One whole call. If it has a `kind`, it opens the direct path for others of that kind."""

        def multiply(product: Product) -> None:
            problem = product.problem
            chosen = choice or self.choose_product(problem)
            prepared = self.runner.prepared(problem, chosen)
            if kind:
                sizes = problem.m, problem.n, problem.k
                product.signature = self._signature(kind, sizes, prepared.of_class)
            self.runner.run([(product, chosen, prepared)], recording, start)

        with self.recording(call.shapes, start) as recording:
            call.perform(multiply, precision)

    def multiply(self, product: Product, recording: Recording, only: Restriction = ANY) -> None:
        self.multiply_all([product], recording, only)

    def multiply_all(
        self, products: Sequence[Product], recording: Recording, only: Restriction = ANY
    ) -> None:
        """Products that are free of one another. Devices take them as one job, to overlap them."""
        self.runner.run_all(products, recording, only)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """For a new result."""
        return self.engines.copying.empty(shape, dtype)

    def is_finite(self, result: np.ndarray, k: int) -> bool:
        """Of the floats that this thread's last call summed. Few need to be looked at."""
        if _ROOM_TO_OVERFLOW * k * self.recorder.largest_term < float(np.finfo(result.dtype).max):
            return True
        engines = self.engines
        suits = result.nbytes >= _WORTH_SCANNING_BYTES and result.flags.carray
        if suits and (largest := engines.turns.take(engines.copying.largest, result)) is not False:
            return bool(largest < np.inf)
        return bool(np.isfinite(result).all())

    def settle(self) -> None:
        """Wait until no engine is still reading the operands of a call that was cut short."""
        self.engines.turns.take(tuple)

    def tidy(self) -> Callable[[], None]:
        """What frees the blocks of released operands. It does not keep the session alive."""
        return self.engines.tidy

    # The machine.

    @property
    def devices(self) -> list[Device]:
        """Those chosen, one for each engine."""
        return list(self.inventory.devices.values())

    @property
    def is_starting(self) -> bool:
        """Whether devices are starting in the background."""
        return self.roster.is_starting

    @property
    def starting_seconds(self) -> float:
        """For which calls have waited for devices to start, in all."""
        return self.starter.waited_seconds

    def kernels(self) -> set[str]:
        """The names of those that the devices offer."""
        return {x.name for each in self.plans.machine().accelerators for x in each.profile.kernels}

    def plan(
        self, m: int, n: int, k: int, dtype: npt.DTypeLike, precision: str | None = None
    ) -> Plan:
        return self.plans.shown(self._problem(m, n, k, dtype, precision))

    def predicted_seconds(self, problem: Problem, only: Restriction) -> float:
        return self.plans.get(problem, only).plan.predicted_seconds

    def thresholds(self, dtype: npt.DTypeLike) -> planner.Thresholds:
        machine = self.inventory.described or self.plans.machine()
        return planner.thresholds(machine, self._problem(1, 1, 1, dtype, None))

    def start(self, dtype: npt.DTypeLike, size: int = 1) -> dict[str, str]:
        """Start all the devices for cubes of this type. Returns the kernel of each that works."""
        if hardware.forked:
            return {}
        problem = self._problem(size, size, size, dtype, None)
        devices = self.plans.machine().accelerators
        best = {x.name: kernels[0].name for x in devices if (kernels := x.kernels(problem))}
        self.router.waits = True
        running = self.starter.wait_for_kernels(problem, best)
        self.tell_news()
        return {name: kernel for name, kernel in running.items() if kernel}

    def _signature(self, kind: Hashable, sizes: tuple[int, ...], of_class: bool) -> Hashable:
        """Equal for the products that one direct path serves."""
        return kind, self.roster.version, of_class, *(map(rounded, sizes) if of_class else sizes)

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


def _close(starter: Starter, engines: Engines, ending: bool) -> None:
    starter.stop()
    engines.close(ending)
