"""One call of a factorization or a solve: its route, its turns on the devices, and their faults."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import inf
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hetmm.engines.matrices import Operand, Outcome, Part, Routine
from hetmm.engines.precompiling import Compilation
from hetmm.engines.protocol import MULTIPLY, Factorizer, Meter, Stopped
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.host.copier import Channel
from hetmm.operands.call import Call, Product
from hetmm.planning import factorizations, planner
from hetmm.planning.factorizations import Workload
from hetmm.planning.machine import BLAS, Accelerator
from hetmm.planning.plan import Plan
from hetmm.planning.residence import Residence, residence
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import LEAVES
from hetmm.runtime import routing
from hetmm.runtime.engines import Engines
from hetmm.runtime.plans import ANY, ON_HOST, Restriction
from hetmm.runtime.progress import Progress
from hetmm.runtime.race import CLEAR_WIN
from hetmm.runtime.report import Recording
from hetmm.runtime.routing import Choice
from hetmm.runtime.session import Session

_Result = TypeVar("_Result")

_OUT_OF_MEMORY_RETRIES = 6
_WORTH_HALVING_BYTES = 128 << 20  # with less, the pieces are too small to beat LAPACK
_USUAL_LAUNCH_SECONDS = 1.2e-4  # as in the profiles of the H100 and H200
_COMPILE_SECONDS = 5.0  # of the leaves, with no cache, measured on an H100

_UNKNOWN = Choice(False, ON_HOST, "The original ran it, since the engines take no such arguments.")
_COMPILING = Choice(False, ON_HOST, "LAPACK ran it while the devices' kernels were being compiled.")
_DECLINED = "LAPACK ran it, since the devices could not take this data, or had no room for it."

is_under_way = ContextVar("is_under_way", default=False)
"""Whether this thread is within an `attempt`. Hooks leave alone whatever that calls."""

_compilations: weakref.WeakKeyDictionary[Engines, dict[np.dtype, Compilation]]
_compilations = weakref.WeakKeyDictionary()


class Request(NamedTuple):
    """A call that the engines could do."""

    workload: Workload
    run: Callable[[Factoring], Any]
    """Gives the call's result, or None if the original must do it after all."""
    rough: tuple[Hashable, int] = None, 0
    """The function, and its flops as they are compared with `Session.brief_flops`."""


@contextlib.contextmanager
def attempt(session: Session, request: Request | None) -> Iterator[Any]:
    """Route and record one call. This gives its result, or None for the block to call the original.

    The block does that, and not this, so that the original's warnings name the program's line.
    """
    start, flops = perf_counter(), request.workload.flops if request else 0
    choice = _choose(session, request.workload) if request else _UNKNOWN
    watched, token = session.options.progress or session.options.trace, is_under_way.set(True)
    try:
        if not (request and (choice.on_devices or watched)):
            with session.sparing_cores():
                yield None
            session.record((seconds := perf_counter() - start, flops, choice))
            if session.observe(choice, seconds) and request:
                function, rough_flops = request.rough
                session.brief_flops[function] = min(rough_flops + 1, session.unplanned_volume)
            return
        starting = session.starting_seconds  # building the leaves is no guide to later calls
        recorded, shown = session.recording(request.workload, start), session.runner.watching
        with recorded as recording, shown("Factoring", flops) as progress:
            call, found = (
                Factoring(session, request.workload, choice.only, recording, progress),
                None,
            )
            recording.explain(choice, 2 * flops)  # over the reasons of any products within it
            try:
                with contextlib.suppress(MemoryError):  # the original may need less
                    found = request.run(call) if choice.on_devices else None
            finally:
                recording.warnings += call.shortages()
            if found is None:
                recording.explain(_DECLINED if choice.on_devices else choice, 2 * flops)
            with call.on_lapack(flops) if found is None else contextlib.nullcontext():
                yield found
            if progress:
                progress.finish()
        session.observe(choice, perf_counter() - start - (session.starting_seconds - starting))
    finally:
        is_under_way.reset(token)


@dataclass(frozen=True, eq=False)
class _Operation(routing.Operation):
    name: str = ""

    def seconds(self, plan: Plan) -> float:
        return factorizations.seconds(self.name, plan)

    def least_seconds(self, problem: Problem) -> float:
        return factorizations.launches(self.name, problem) * _USUAL_LAUNCH_SECONDS


@functools.cache
def _operation(name: str) -> _Operation:
    return _Operation(routing.product(scaled=True).like, name)


def predicted_seconds(session: Session, workload: Workload, on_devices: bool) -> float:
    """The first guess, once the devices have started."""
    operation = _operation(workload.operation)
    problem = operation.problem(np.dtype(workload.dtype), workload.sizes)
    machine = session.plans.machine(ANY if on_devices else ON_HOST)
    return operation.seconds(planner.plan(replace(machine, use_cpu=not on_devices), problem))


def is_for_devices(session: Session, workload: Workload) -> bool:
    """By the first guess."""
    on_lapack, on_devices = (predicted_seconds(session, workload, x) for x in (False, True))
    return on_devices < CLEAR_WIN * on_lapack


def _choose(session: Session, workload: Workload) -> Choice:
    operation, dtype = _operation(workload.operation), np.dtype(workload.dtype)
    sizes = workload.sizes
    choice = session.choose(operation, dtype, sizes)
    if choice.only.ready and _is_compiling(session, operation.problem(dtype, sizes)):
        on_lapack = predicted_seconds(session, workload, on_devices=False)
        return choice if session.router.waits or on_lapack > _COMPILE_SECONDS else _COMPILING
    return choice


def _is_compiling(session: Session, problem: Problem) -> bool:
    """The first time on a machine, a helper process compiles the leaves into the driver's cache."""
    known, dtype = _compilations.setdefault(session.engines, {}), np.dtype(problem.dtype)
    if dtype not in known and (able := _fastest_first(session.plans.ready(problem), problem)):
        device = able[0]
        hardware = session.inventory.devices[device.name]
        given = next(x for x in session.inventory.machine.accelerators if x.name == device.name)
        known[dtype] = Compilation(hardware, given.profile, dtype, [LEAVES])
    return dtype in known and known[dtype].begin()


def _fastest_first(devices: tuple[Accelerator, ...], kind: Problem) -> list[Accelerator]:
    able = (device for device in devices if device.kernels(kind))
    return sorted(able, key=lambda x: -x.kernels(kind)[0].rates[-1].flops_per_second)


class Factoring:
    """What the algorithms may ask of a session, during one call."""

    meter: Meter
    """Of the device that is at work."""

    def __init__(
        self,
        session: Session,
        workload: Workload,
        only: Restriction,
        recording: Recording,
        progress: Progress | None,
    ) -> None:
        self.workload, self.warnings, self.empty = workload, recording.warnings, session.empty
        self.dtype = dtype = np.dtype(workload.dtype)
        self._session, self._only, self._cancelled = session, only, False
        self._recording, self._progress = recording, progress
        self._kind = Problem(1, 1, 1, dtype.name, dtype.itemsize)
        self._limits: dict[str, list[int]] = {}
        """For each device that has run out of memory, what it was allowed after each time."""

    def residence(self, operands: Sequence[Operand]) -> Residence | None:
        """On the fastest device that can hold them whole."""
        shapes, streams = [x.shape for x in operands], operands[0].writes is Part.UPPER
        plans = (residence(device, self._kind, shapes, streams) for device in self._devices())
        return next(filter(None, plans), None)

    def is_worth_halving(self) -> bool:
        """Whether what fits no device should go to them in pieces, rather than to LAPACK whole."""
        least = _WORTH_HALVING_BYTES if self._session.pinned_volume == inf else 0
        return any(device.memory_bytes >= least for device in self._devices())

    def is_below_k0(self, terms: int) -> bool:
        """Whether the options give LAPACK a piece of so many multiply-adds."""
        rules = self._session.plans.machine(ON_HOST)
        return rules.use_cpu and terms < (rules.k0 or 0) ** 3

    def on_device(self, routine: Routine, plan: Residence) -> Outcome:
        """A fault changes what `residence` gives, so that there is reason to try AGAIN."""
        return self._session.engines.run(functools.partial(self._factor, routine, plan), self)

    @contextlib.contextmanager
    def on_lapack(self, flops: int) -> Iterator[None]:
        meter, start = self._meter(BLAS, "blas"), perf_counter()
        with self._session.sparing_cores():
            yield
        meter.spent(MULTIPLY, start)
        meter.multiplied(flops)

    def multiply(
        self, c: np.ndarray, a: np.ndarray, b: np.ndarray, alpha: int = 1, beta: int = 0
    ) -> None:
        """c = alpha·a·b + beta·c on the host, as an ordinary product."""
        session, told = self._session, [0]

        def tell(done_flops: int, _total_flops: int) -> None:
            if self._progress:
                self._progress.advance(done_flops - told[0])
            told[0] = done_flops

        def run(product: Product) -> None:
            start, choice = perf_counter(), session.choose_product(product.problem)
            routed = product, choice, session.runner.prepared(product.problem, choice)
            session.runner.run([routed], self._recording, start, tell)

        Call(a, b, c, (alpha, beta), scratch_bytes=session.scratch_bytes).perform(run, "highest")

    def copying(self, action: Callable[[Channel], _Result]) -> _Result:
        """Lend the copying threads to the action, and finish its copies."""

        def in_turn(engines: Engines) -> list[_Result]:
            channel, _ = engines.copying.channels(self._session.inventory.machine, 0)
            try:
                return [action(channel)]
            finally:
                channel.settle()

        return self._session.engines.run(in_turn, self)[0]

    def shortages(self) -> list[str]:
        """A warning for each device that ran out of memory, unless it has had one for failing."""
        short = (name for name in self._limits if name not in self._session.roster.failed)
        return [f"{name} ran out of memory, so the work began again with less" for name in short]

    # As the job whose turn it is.

    @property
    def in_callers_code(self) -> bool:
        return bool(self._progress and self._progress.teller)

    def cancel(self) -> None:
        self._cancelled = True

    def check(self) -> None:
        if self._cancelled:
            raise Stopped

    def _factor(self, routine: Routine, plan: Residence, engines: Engines) -> Outcome:
        if (name := plan.device) in engines.roster.failed:  # while this call awaited its turn
            return Outcome.AGAIN
        start, engine = perf_counter(), engines.engine(name)
        if not isinstance(engine, Factorizer):
            return Outcome.DECLINED
        self.meter, result = self._meter(name, engine.kind), routine.operands[-1]
        whole = result.writes is Part.ALL and result.target is not result.source
        if whole and (fresh := result.target) is not None and fresh.flags.forc:
            engines.copying.map_pages(fresh.ravel("K"))
        try:
            if not engine.can_factor(self.dtype, plan.kernels):
                for each in *plan.kernels, LEAVES:  # on its own thread, so that Ctrl-C is seen
                    engines.turns.submit(
                        name, engine.warm, self.dtype, each, self.warnings
                    ).result()
                self._session.starter.waited_seconds += perf_counter() - start
            return engine.factor(routine, plan, self)
        except Stopped:
            raise SystemExit from None  # the interpreter is exiting, so this thread ends quietly
        except EngineFault as fault:
            limits = self._limits.get(name, [])
            if isinstance(fault, OutOfMemory) and len(limits) < _OUT_OF_MEMORY_RETRIES:
                self._limits[name] = [*limits, plan.total_bytes // 2]
            else:
                engines.dismiss(name, self.warnings, fault)
        return Outcome.AGAIN

    def _meter(self, name: str, kind: str) -> Meter:
        meter = self._recording.meter(name, kind)
        meter.on_flops = self._progress.advance if self._progress else None
        return meter

    def _devices(self) -> list[Accelerator]:
        plans, kind = self._session.plans, self._kind
        if not (devices := plans.ready(kind) if self._only.ready else plans.machine().accelerators):
            plans.get(kind)  # which raises if the options allow nothing else
        return [
            replace(x, memory_bytes=min([x.memory_bytes, *self._limits.get(x.name, ())]))
            for x in _fastest_first(devices, kind)
        ]
