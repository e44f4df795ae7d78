"""Decides where each product runs, says why, and takes note of how long it took.

Options that force a choice come first. Otherwise BLAS works until its products have lasted long
enough for devices to be worth starting, and goes on while they start. Each is probed when it is
ready. From then on the corrected model proposes, and a `Comparison` of real calls decides.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hetmm.engines import hardware
from hetmm.engines.protocol import Meter
from hetmm.operands.delegation import TINY_VOLUME
from hetmm.planning import planner
from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.runtime.comparison import Comparison
from hetmm.runtime.corrections import BRIEF_SECONDS, TOLERANCE, is_bulky
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.job import Prepared
from hetmm.runtime.options import Options
from hetmm.runtime.plans import ANY, MOST_REMEMBERED, ON_HOST, Plans, Restriction
from hetmm.runtime.probing import Prober, Timer
from hetmm.runtime.report import TOO_BRIEF, Reason

_LOOKING_SECONDS = 0.4  # of BLAS's time, before it is worth even listing the devices
_UNPLANNED_SECONDS = 0.1  # the longest product that skips planning
_WORTH_A_PLAN_SECONDS = 0.01  # for a thin product, which starts a device only if the model says so
_STUDIED_RUNS = 5  # after these, a run that takes about its predicted time has nothing to teach
WORTH_JOINING_SECONDS = 0.3

_TOO_SOON = "BLAS ran it, since the products so far are too brief to be worth starting a device."
_STARTING = "BLAS ran it while the devices were starting."
_NO_DEVICE = "BLAS ran it, since no chosen device works and has a kernel for it."
_NO_GAIN = "BLAS ran it, since no device is expected to be faster at this size and shape."

_READY, _JOINABLE = Restriction(ready=True), ON_HOST._replace(joinable=True)

_Shape = tuple[int, int, int, np.dtype]


class Route(NamedTuple):
    prepared: Prepared
    why: str | Comparison
    only: Restriction = ON_HOST
    """What it was chosen among."""
    version: int | None = None
    """If it is only for now, that of the engines: when they change, route what is left again."""

    @property
    def reason(self) -> Reason:
        return self.why if isinstance(self.why, str) else self.why.reason()


class Router:
    def __init__(
        self, options: Options, inventory: Inventory, engines: Engines, timer: Timer
    ) -> None:
        self.plans = Plans(options, inventory, engines)
        self._waits = False
        self._options, self._inventory, self._engines = options, inventory, engines
        self._prober, self._timer = Prober(self.plans), timer
        self._comparisons: dict[Problem, Comparison] = {}
        self._blas_seconds = 0.0
        """What a device might have saved, if it had answered at once."""

        binding = (options.k0, options.k1, options.recursion_point, options.profile)
        watched = options.progress or options.trace or options.winograd not in (0, "auto")
        self._may_skip = options.use_cpu and not watched
        unbound = self._may_skip and binding == (None,) * len(binding)
        self._numpy_volume = TINY_VOLUME if unbound else 0
        self._numpy_shapes: dict[_Shape, str | Comparison] = {}
        self._numpy_version: int | None = None
        """That of the engines, when those two were last worked out."""

    def leaves_to_numpy(self, m: int, n: int, k: int, dtype: np.dtype, count: int = 1) -> bool:
        """The one rule by which a product of arrays that BLAS can read needs no plan.

        It is too brief for any device to help, or its plan has proved to be one call of BLAS.
        """
        return count * m * n * k < self._numpy_volume or (
            count == 1 and (m, n, k, dtype) in self._numpy_shapes
        )

    def each_to_numpy(self, stack: Problem, only: Restriction) -> Reason | None:
        """Why that rule holds for separate matrices, which BLAS takes one by one in any case."""
        sizes = stack.m, stack.n, stack.k
        if only == ANY and self.leaves_to_numpy(*sizes, np.dtype(stack.dtype), stack.count):
            return TOO_BRIEF if stack.flops < 2 * TINY_VOLUME else self._why_not_a_device()
        plan = (route := self.route(stack, only)).prepared.plan
        brief = plan.predicted_seconds < _UNPLANNED_SECONDS * stack.count
        return route.reason if brief and plan.engines == (BLAS,) else None

    def route(self, problem: Problem, only: Restriction = ANY) -> Route:
        plans, options, rules = self.plans, self._options, self._inventory.host_only
        volume = problem.m * problem.n * problem.k
        if hardware.forked:
            return self._on_host(problem, "BLAS ran it, since OpenCL does not survive a fork.")
        if problem.real_dtype is None:
            return self._on_host(problem, "NumPy ran it, since no kernel takes its type.")
        if not (problem.floating or options.use_cpu or plans.machine().accelerators):
            return self._on_host(problem, _NO_DEVICE)  # only floats insist on a device
        if only.kernel:
            return self._forced(problem, only, f"kernel={only.kernel!r}")
        if not options.use_cpu:
            return self._forced(problem, only, "use_cpu=False")
        if options.deterministic:
            return self._forced(problem, only, "deterministic=True")
        if rules.k0 is not None:
            return self._forced(
                problem, only if volume >= rules.k0**3 else ON_HOST, f"k0={rules.k0}"
            )
        if rules.k1 is not None and volume >= rules.k1**3:
            return self._forced(problem, only, f"k1={rules.k1}")
        return self._chosen(problem)

    def ran(self, route: Route, meters: Iterable[Meter], seconds: float) -> None:
        """The meters are of one whole run of its plan."""
        prepared, plan = route.prepared, route.prepared.plan
        prepared.runs += 1
        if self._options.deterministic or not plan.problem.real_dtype:
            return
        # The two runs that lead to a direct call are slower than it, and say little of the link.
        telling = prepared.runs > 2 * plan.tiling.direct
        as_predicted = 1 / 2 < seconds / plan.predicted_seconds < 2
        if telling and not (as_predicted and prepared.runs > _STUDIED_RUNS):
            self.plans.learn(plan, meters, seconds)
        self.took(plan.problem, plan.engines, route.why, seconds)

    def ran_together(self, routes: Sequence[Route], seconds: float) -> None:
        """One job ran them all, so each is taken to have had its predicted share of the time."""
        plans = [route.prepared.plan for route in routes]
        scale = seconds / sum(plan.predicted_seconds for plan in plans)
        for route, plan in zip(routes, plans, strict=True):
            self.took(plan.problem, plan.engines, route.why, scale * plan.predicted_seconds)

    def ran_on_numpy(self, m: int, n: int, k: int, dtype: np.dtype, seconds: float) -> Reason:
        """NumPy was handed a product whole, and it was not brief. Returns the reason for that."""
        if m * n * k < TINY_VOLUME:
            return TOO_BRIEF
        why = self._numpy_shapes.get(shape := (m, n, k, dtype))
        reason = why.reason() if isinstance(why, Comparison) else why or self._why_not_a_device()
        if not (self._options.deterministic or hardware.forked):
            self.plans.learn_from_numpy(problem := _plain(*shape), seconds)
            self.took(problem, (BLAS,), why, seconds)
            if isinstance(why, Comparison) and why.on_devices:
                self._numpy_shapes.pop(shape, None)
            if is_bulky(problem) and (ready := self._engines.ready_kernels(problem.dtype)):
                self._prober.probe_new(ready, problem, self._timer)
            self._revise_numpy_rule()
        return reason

    def ran_each_on_numpy(self, stack: Problem, seconds: float) -> None:
        if not (self._options.deterministic or hardware.forked):
            self.plans.learn_from_numpy(stack, seconds)
            self.took(stack, (BLAS,), self._comparisons.get(stack), seconds)

    def took(self, problem: Problem, engines: tuple[str, ...], why: object, seconds: float) -> None:
        """The time of a whole call, on any path."""
        on_devices = engines != (BLAS,)
        if isinstance(why, Comparison) and not self._engines.starter.busy:  # which takes a core
            why.took(on_devices, seconds)
        if not on_devices and problem.flops >= 2 * TINY_VOLUME:
            self._blas_seconds += max(0.0, seconds - BRIEF_SECONDS)
            least = BRIEF_SECONDS if is_bulky(problem) else _WORTH_A_PLAN_SECONDS
            if seconds > least and self._is_free():
                self._start_if_worthwhile(problem, 0.0)
        if self._prober.is_due(engines, seconds) and is_bulky(problem):
            devices = self._engines.ready_kernels(problem.result_dtype)
            idle = (
                [*devices, *[BLAS] * self._is_free()] if devices and self.plans.has_choice() else []
            )
            self._prober.probe_idle(idle, problem, self._timer)

    def wait_for_devices(self) -> None:
        """From now on, a product waits for the devices that the model wants for it."""
        self._waits = True
        self._engines.changed()
        self._numpy_volume, self._numpy_shapes = min(self._numpy_volume, TINY_VOLUME), {}

    def forget(self) -> None:
        self.plans.forget()
        self._waits, self._comparisons, self._numpy_shapes = False, {}, {}

    def _on_host(self, problem: Problem, reason: str) -> Route:
        return Route(self.plans.get(problem, ON_HOST), reason)

    def _forced(self, problem: Problem, only: Restriction, option: str) -> Route:
        prepared = self._awaited(problem, only)
        if prepared.plan.engines == (BLAS,) and only.kernel != "blas":
            if not prepared.plan.machine.accelerators:
                return Route(prepared, _NO_DEVICE, only)
            self._note_if_one_call(prepared.plan, reason := _given(option, (BLAS,)))
            return Route(prepared, reason, only)
        return Route(prepared, _given(option, prepared.plan.engines), only)

    def _awaited(self, problem: Problem, only: Restriction) -> Prepared:
        """A plan whose devices have started, since starting may measure them and change it."""
        prepared = self.plans.get(problem, only)
        while not (prepared.runs or self._options.deterministic) and self._engines.warm(
            prepared.plan
        ):
            prepared = self.plans.get(problem, only)
        return prepared

    def _chosen(self, problem: Problem) -> Route:
        """Among the engines that are ready, after any starting and probing that is due."""
        plans, engines = self.plans, self._engines
        waits = self._waits or problem.left.kept or problem.right.kept
        if waits and problem not in self._comparisons and not plans.is_all_ready(problem):
            self._awaited(problem, ANY)
        self._start_if_worthwhile(problem, plans.get(problem, ON_HOST).plan.predicted_seconds)
        version, starting = engines.version, engines.starter.busy  # before looking at what is ready
        if (ready := engines.ready_kernels(problem.result_dtype)) and is_bulky(problem):
            self._prober.probe_new((BLAS, *ready), problem, self._timer)
        self._revise_numpy_rule()

        on_host = plans.get(problem, ON_HOST)
        if ready and (route := self._compared(problem, on_host)):
            return route._replace(version=version) if starting else route
        if starting and on_host.plan.predicted_seconds > WORTH_JOINING_SECONDS:
            return Route(plans.get(problem, _JOINABLE), _STARTING, _JOINABLE, version)
        reason = self._why_not_a_device()
        if engines.starter.listed and not starting:
            self._note_if_one_call(on_host.plan, reason)
        return Route(on_host, reason)

    def _compared(self, problem: Problem, on_host: Prepared) -> Route | None:
        """None if no device that is ready has a kernel for it."""
        rival = self.plans.get(problem, _READY)
        if not (favourite := rival.plan.engines != (BLAS,)):
            rival = self.plans.get(problem, _READY._replace(use_cpu=False))
            if rival.plan.engines == (BLAS,):
                return None
        if comparison := self._comparisons.get(problem):
            comparison.update(on_host, rival, favourite)
        else:
            if len(self._comparisons) >= MOST_REMEMBERED:
                self._comparisons, self._numpy_shapes = {}, {}
            comparison = self._comparisons[problem] = Comparison(on_host, rival, favourite)
        if comparison.on_devices:
            return Route(rival, comparison, _READY)
        self._note_if_one_call(on_host.plan, comparison)
        return Route(on_host, comparison)

    def _is_free(self) -> bool:
        """Whether the model may choose between BLAS and the devices."""
        return self._options.use_cpu and self._inventory.host_only.k0 is None

    def _start_if_worthwhile(self, problem: Problem, seconds: float) -> None:
        """A bulky product starts the devices whatever their profile says, since it may be wrong."""
        engines = self._engines
        worthwhile = engines.started or self._blas_seconds + seconds > _LOOKING_SECONDS
        if not worthwhile or problem.flops < 2 * TINY_VOLUME or engines.starter.was_asked(problem):
            return
        if self._waits and engines.ready_kernels(problem.result_dtype):
            return
        if bulky := is_bulky(problem):
            self._prober.probe_new([BLAS], problem, self._timer)  # while the cores are still free
            seconds = self.plans.get(problem, ON_HOST).plan.predicted_seconds if seconds else 0.0
            if not (engines.started or self._blas_seconds + seconds > _LOOKING_SECONDS):
                return
        if self._options.devices == ():
            engines.starter.listed = True
        elif bulky or (engines.starter.listed and self.plans.get(problem).plan.engines != (BLAS,)):
            engines.starter.start(engines, problem)
        elif not engines.starter.listed:
            engines.starter.start(engines, None)

    def _why_not_a_device(self) -> str:
        engines = self._engines
        if engines.starter.busy:
            return _STARTING
        if not (engines.starter.listed or engines.started or self._options.devices == ()):
            return _TOO_SOON
        return _NO_GAIN if self._inventory.devices.keys() - engines.dismissed.keys() else _NO_DEVICE

    def _note_if_one_call(self, plan: Plan, why: str | Comparison) -> None:
        problem, blocking = plan.problem, plan.tiling.blockings[BLAS]
        one_call = blocking.shape.entries * blocking.depth >= problem.m * problem.n * problem.k
        plain = problem.suits_blas and problem.floating and problem.count == 1
        plain = plain and not (problem.symmetric or problem.left.kept or problem.right.kept)
        if self._may_skip and one_call and plain and not (blocking.levels or plan.machine.pinned):
            if len(self._numpy_shapes) >= MOST_REMEMBERED:
                self._numpy_shapes = {}
            self._numpy_shapes[problem.m, problem.n, problem.k, np.dtype(problem.dtype)] = why

    def _revise_numpy_rule(self) -> None:
        """NumPy gets what is brief, up to the first cube worth trying on a device.

        No other shape of that volume does better on one.
        """
        version, rules = self._engines.version, self._inventory.host_only
        if version == self._numpy_version or not self._may_skip or rules.pinned:
            return
        self._numpy_shapes, volume = {}, float("inf")
        for dtype in np.dtype("float32"), np.dtype("float64"):
            size = round(TINY_VOLUME ** (1 / 3))
            while size**3 < volume and self._is_for_numpy(_plain(*[size * 5 // 4] * 3, dtype)):
                size = size * 5 // 4
            volume = min(volume, size**3)
        self._numpy_volume, self._numpy_version = int(volume), version

    def _is_for_numpy(self, cube: Problem) -> bool:
        on_host = planner.plan(self.plans.corrected(cube, ON_HOST), cube).predicted_seconds
        if on_host > _UNPLANNED_SECONDS:
            return False
        if not (self._waits or self._engines.ready_kernels(cube.dtype)):
            return True
        only = Restriction(ready=not self._waits, use_cpu=False)
        machine = self.plans.corrected(cube, only)
        within = on_host * (TOLERANCE if on_host > BRIEF_SECONDS else 1)
        best = (kernels[0] for x in machine.accelerators if (kernels := x.kernels(cube)))
        if cube.flops > within * sum(kernel.rates[-1].flops_per_second for kernel in best):
            return True  # which spares planning for a slow device
        return planner.plan(machine, cube).predicted_seconds > within


@functools.lru_cache(MOST_REMEMBERED)
def _plain(m: int, n: int, k: int, dtype: np.dtype) -> Problem:
    return Problem(m, n, k, dtype.name, dtype.itemsize)


@functools.lru_cache(MOST_REMEMBERED)
def _given(option: str, engines: tuple[str, ...]) -> str:
    return f"It was planned for {' and '.join(engines)}, as {option} requires."
