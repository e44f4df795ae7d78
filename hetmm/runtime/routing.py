"""Decides where each product runs, says why, and takes note of how long it took.

Options that force a choice come first. Otherwise BLAS works until devices could have saved enough
of its time to be worth starting, and goes on while they start. Each is probed when it is
ready. From then on the corrected model proposes, and a `Comparison` of real calls decides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hetmm.engines import hardware
from hetmm.engines.protocol import Meter
from hetmm.operands.delegation import TINY_VOLUME
from hetmm.planning.cost import blas_rate
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.runtime.comparison import Comparison
from hetmm.runtime.corrections import BRIEF_SECONDS, TOLERANCE, is_bulky
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.job import Prepared
from hetmm.runtime.numpy_rule import UNPLANNED_SECONDS, NumpyRule, plain
from hetmm.runtime.options import Options
from hetmm.runtime.plans import ANY, MOST_REMEMBERED, ON_HOST, Plans, Restriction
from hetmm.runtime.probing import Prober, Timer
from hetmm.runtime.report import TOO_BRIEF, Reason

_LOOKING_SECONDS = 0.4  # that devices might save, before it is worth even listing them
_FIRST_COMPILE_SECONDS = 6.0  # on a new machine, a briefer product is over before a device is ready
_WORTH_A_PLAN_SECONDS = 0.01  # for a thin product, which starts a device only if the model says so
_STUDIED_RUNS = 5  # after these, a run that takes about its predicted time has nothing to teach

WORTH_JOINING_SECONDS = 0.3
"""A briefer product is not handed over to engines that become ready as it runs."""

_TOO_SOON = "BLAS ran it, since the products so far are too brief to be worth starting a device."
_FORKED = "BLAS ran it, since OpenCL does not survive a fork."
_STARTING = "BLAS ran it while the devices were starting."
_CPU_ALONE = "BLAS ran it, since no GPU or accelerator is in use."
_NO_DEVICE = "BLAS ran it, since no chosen device works and has a kernel for it."
_NO_GAIN = "BLAS ran it, since no device is expected to be faster at this size and shape."

_READY, _JOINABLE = Restriction(ready=True), ON_HOST._replace(joinable=True)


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
        self._savable_seconds = 0.0
        """The most that a device could have saved of BLAS's products so far."""
        self._numpy = NumpyRule(options, self.plans)
        self.leaves_to_numpy = self._numpy.holds

    def each_to_numpy(self, stack: Problem, only: Restriction) -> Reason | None:
        """Why NumPy gets these separate matrices, if it does. BLAS takes them singly anyway."""
        sizes = stack.m, stack.n, stack.k
        if only == ANY and self.leaves_to_numpy(*sizes, np.dtype(stack.dtype), stack.count):
            return TOO_BRIEF if stack.flops < 2 * TINY_VOLUME else self._why_not_a_device()
        plan = (route := self.route(stack, only)).prepared.plan
        brief = plan.predicted_seconds < UNPLANNED_SECONDS * stack.count
        return route.reason if brief and plan.engines == (BLAS,) else None

    def route(self, problem: Problem, only: Restriction = ANY) -> Route:
        plans, options, rules = self.plans, self._options, self._inventory.host_only
        volume = problem.m * problem.n * problem.k
        if hardware.forked:
            return self._on_host(problem, _FORKED)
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
            only = only if volume >= rules.k0**3 else ON_HOST
            return self._forced(problem, only, f"k0={rules.k0}")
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
            if plan.engines == (BLAS,):
                self._prober.note_blas(plan.problem, seconds)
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
        why = self._numpy.shapes.get(shape := (m, n, k, dtype))
        reason = why.reason() if isinstance(why, Comparison) else why or self._why_not_a_device()
        if not (self._options.deterministic or hardware.forked):
            self.plans.learn_from_numpy(problem := plain(*shape), seconds)
            self._prober.note_blas(problem, seconds)
            self.took(problem, (BLAS,), why, seconds)
            if isinstance(why, Comparison) and why.on_devices:
                self._numpy.shapes.pop(shape, None)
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
        if hardware.forked:  # it inherits its parent's list of devices, and must start none
            return
        on_devices = engines != (BLAS,)
        if isinstance(why, Comparison) and not self._engines.starter.busy:  # which takes a core
            why.took(on_devices, seconds)
        if not on_devices and problem.flops >= 2 * TINY_VOLUME:
            self._savable_seconds += self._savable(problem, seconds)
            least = BRIEF_SECONDS if is_bulky(problem) else _WORTH_A_PLAN_SECONDS
            if seconds > least and self._is_free():
                self._start_if_worthwhile(problem, 0.0)
        if self._prober.is_due(engines, seconds) and is_bulky(problem):
            self._prober.probe_idle(self._rivals(problem), problem, self._timer)

    def wait_for_devices(self) -> None:
        """From now on, a product waits for the devices that the model wants for it."""
        self._waits = True
        self._engines.changed()
        self._numpy.reset()

    def forget(self) -> None:
        self.plans.forget()
        self._numpy.reset()
        self._waits, self._comparisons = False, {}

    def _on_host(self, problem: Problem, reason: str) -> Route:
        return Route(self.plans.get(problem, ON_HOST), reason)

    def _forced(self, problem: Problem, only: Restriction, option: str) -> Route:
        prepared = self._awaited(problem, only)
        if prepared.plan.engines == (BLAS,) and only.kernel != "blas":
            if not prepared.plan.machine.accelerators:
                return Route(prepared, _NO_DEVICE, only)
            self._numpy.note(prepared.plan, reason := _given(option, (BLAS,)))
            return Route(prepared, reason, only)
        return Route(prepared, _given(option, prepared.plan.engines), only)

    def _awaited(self, problem: Problem, only: Restriction) -> Prepared:
        """A plan whose devices have started, since starting may measure them and change it."""
        prepared = self.plans.get(problem, only)
        needless = prepared.runs or self._options.deterministic
        while not needless and self._engines.warm(prepared.plan):
            prepared = self.plans.get(problem, only)
        return prepared

    def _chosen(self, problem: Problem) -> Route:
        """Among the engines that are ready, after any starting and probing that is due."""
        plans, engines = self.plans, self._engines
        waits = self._waits or problem.left.kept or problem.right.kept
        if waits and problem not in self._comparisons and not plans.is_all_ready(problem):
            self._awaited(problem, ANY)
        seconds = plans.get(problem, ON_HOST).plan.predicted_seconds
        self._start_if_worthwhile(problem, seconds)
        if (ready := engines.ready_kernels(problem.result_dtype)) and is_bulky(problem):
            self._prober.probe_new(ready, problem, self._timer)
            if not self._is_beyond_blas(problem):
                self._prober.probe_new([BLAS], problem, self._timer)
        if seconds > WORTH_JOINING_SECONDS:
            engines.await_return()
        version, starting = engines.version, engines.starter.busy  # before looking at what is ready
        self._revise_numpy_rule()

        on_host = plans.get(problem, ON_HOST)
        if engines.ready_kernels(problem.result_dtype) and (
            route := self._compared(problem, on_host)
        ):
            return route._replace(version=version) if starting else route
        if starting and (seconds := on_host.plan.predicted_seconds) > WORTH_JOINING_SECONDS:
            only = _JOINABLE if self._might_be_joined(seconds) else ON_HOST
            return Route(plans.get(problem, only), _STARTING, only, version)
        reason = self._why_not_a_device()
        if engines.starter.listed and not starting:
            self._numpy.note(on_host.plan, reason)
        return Route(on_host, reason)

    def _might_be_joined(self, blas_seconds: float) -> bool:
        """Tiles slow BLAS, so before a long product is cut up, it is seen that a device exists."""
        if (
            blas_seconds < _FIRST_COMPILE_SECONDS
            and not self._engines.starter.has_cached_anything()
        ):
            return False
        return blas_seconds < _LOOKING_SECONDS or bool(self._inventory.devices)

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
                self._comparisons, self._numpy.shapes = {}, {}
            comparison = self._comparisons[problem] = Comparison(on_host, rival, favourite)
        if comparison.on_devices:
            return Route(rival, comparison, _READY)
        self._numpy.note(on_host.plan, comparison)
        return Route(on_host, comparison)

    def _is_beyond_blas(self, problem: Problem) -> bool:
        """Whether the devices beat what such cores should do, whatever the profile says of them.

        BLAS then needs no probe, after which its threads would spin on the cores that copy.
        """
        plan = self.plans.get(problem, _READY).plan
        return BLAS not in plan.engines and plan.predicted_seconds < self._estimate(problem)

    def _is_surely_long(self, problem: Problem, blas_seconds: float) -> bool:
        """Whether the profile and the cores agree on that, so that a probe would only delay it."""
        return _LOOKING_SECONDS < blas_seconds < TOLERANCE * self._estimate(problem)

    def _estimate(self, problem: Problem) -> float:
        """BLAS's seconds, from the processor's description alone."""
        size = (problem.m * problem.n * problem.k) ** (1 / 3)
        return problem.flops / blas_rate(self._inventory.estimated_host, problem, size)

    def _rivals(self, problem: Problem) -> list[str]:
        """The engines among which timings may choose."""
        devices = list(self._engines.ready_kernels(problem.result_dtype))
        if not (devices and self.plans.has_choice()):
            return []
        return [*devices, BLAS] if self._is_free() else devices

    def _is_free(self) -> bool:
        """Whether the model may choose between BLAS and the devices."""
        return self._options.use_cpu and self._inventory.host_only.k0 is None

    def _savable(self, problem: Problem, blas_seconds: float) -> float:
        """Even a device that answered at once would wait for the host to copy A, B and C."""
        rate = self._inventory.estimated_host.packing_bytes_per_second
        return max(0.0, blas_seconds - max(BRIEF_SECONDS, problem.least_bytes / rate))

    def _is_worth_looking(self, problem: Problem, blas_seconds: float) -> bool:
        if self._engines.started:
            return True
        return self._savable_seconds + self._savable(problem, blas_seconds) > _LOOKING_SECONDS

    def _start_if_worthwhile(self, problem: Problem, seconds: float) -> None:
        """A bulky product starts the devices whatever their profile says, since it may be wrong."""
        engines = self._engines
        if problem.flops < 2 * TINY_VOLUME or engines.starter.was_asked(problem):
            return
        if not self._is_worth_looking(problem, seconds):
            return
        if self._waits and engines.ready_kernels(problem.result_dtype):
            return
        if (bulky := is_bulky(problem)) and not self._is_surely_long(problem, seconds):
            self._prober.probe_new([BLAS], problem, self._timer)  # while the cores are still free
            seconds = self.plans.get(problem, ON_HOST).plan.predicted_seconds if seconds else 0.0
            if not self._is_worth_looking(problem, seconds):
                return
        if self._options.devices == ():
            engines.starter.listed = True
        elif bulky and self._is_quicker_to_wait(problem, seconds):
            self._awaited(problem, ANY)
            engines.starter.listed = True
        elif bulky or (engines.starter.listed and self.plans.get(problem).plan.engines != (BLAS,)):
            engines.starter.start(engines, problem)
        elif not engines.starter.listed:
            engines.starter.start(engines, None)

    def _is_quicker_to_wait(self, problem: Problem, blas_seconds: float) -> bool:
        """BLAS on all the cores makes a start take twice as long, which a long product would feel.

        Only measured devices whose kernels are in the caches are known to start and finish soon.
        """
        engines = self._engines
        if engines.started or engines.starter.busy or blas_seconds < _LOOKING_SECONDS:
            return False
        if not engines.starter.has_cached_anything():
            return False
        plan = self.plans.get(problem, ANY).plan
        devices = [x for x in plan.machine.accelerators if x.name in plan.engines]
        start_seconds = max((x.profile.link.startup_seconds for x in devices), default=math.inf)
        known = all(engines.starter.is_cached(engines, x, problem) for x in devices)
        known = known and not any(x.profile.link.estimated for x in devices)
        return known and start_seconds + plan.predicted_seconds < blas_seconds

    def _why_not_a_device(self) -> str:
        engines = self._engines
        if hardware.forked or engines.starter.busy:
            return _FORKED if hardware.forked else _STARTING
        if not (engines.starter.listed or engines.started or self._options.devices == ()):
            return _TOO_SOON
        if not self._inventory.devices:
            return _CPU_ALONE
        return _NO_GAIN if self._inventory.devices.keys() - engines.dismissed.keys() else _NO_DEVICE

    def _revise_numpy_rule(self) -> None:
        devices = ANY if self._waits else _READY if self._engines.started else None
        self._numpy.revise(self._engines.version, devices)


@functools.lru_cache(MOST_REMEMBERED)
def _given(option: str, engines: tuple[str, ...]) -> str:
    return f"It was planned for {' and '.join(engines)}, as {option} requires."
