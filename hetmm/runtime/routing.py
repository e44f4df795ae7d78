"""Decides between NumPy and a plan, picks the plan, and says when devices are worth starting.

Starting them can take a second. So BLAS does the work until the time that devices would save
passes that cost: on this call, or on the calls to come, judged by those that have gone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hetmm.engines import hardware
from hetmm.errors import DeviceError
from hetmm.operands.delegation import TINY_VOLUME
from hetmm.planning import planner
from hetmm.planning.machine import BLAS, Machine
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import PORTABLE
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.job import Prepared
from hetmm.runtime.options import Options

BRIEF_SECONDS = 2.5e-4
"""No device saves enough on a product that BLAS does sooner than this to be worth starting."""

_FUTURE_PER_PAST = 4  # a program that has been multiplying is taken to go on this much longer
_LOOKING_SECONDS = 0.4  # of BLAS's time, before it is worth even listing the devices
_UNPLANNED_SECONDS = 0.1  # the longest product that skips planning
_MOST_REMEMBERED = 256


class Restriction(NamedTuple):
    """Narrows the choice for one product, to a kernel (or `"blas"`) and to one device's engine."""

    kernel: str | None = None
    device: str | None = None


ANY, ON_HOST = Restriction(), Restriction("blas")


class Router:
    def __init__(self, options: Options, inventory: Inventory, engines: Engines) -> None:
        self._options, self._inventory, self._engines = options, inventory, engines
        self._prepared: dict[tuple[Problem, Restriction, int], Prepared] = {}
        self._missed_seconds, self._listed = 0.0, False
        self._eager = options.deterministic or not options.use_cpu

        binding = (options.k0, options.k1, options.recursion_point, options.profile)
        watched = options.progress or options.trace or options.winograd not in (0, "auto")
        self._may_skip = options.use_cpu and not watched
        unbound = self._may_skip and binding == (None,) * len(binding)
        self._numpy_volume = TINY_VOLUME if unbound else 0
        self._numpy_shapes: set[tuple[int, int, int, np.dtype]] = set()

    def leaves_to_numpy(self, m: int, n: int, k: int, dtype: np.dtype, count: int = 1) -> bool:
        """The one rule by which a product of arrays that BLAS can read needs no plan.

        It is too brief for any device to help, or its plan has proved to be one call of BLAS.
        """
        return count * m * n * k < self._numpy_volume or (
            count == 1 and (m, n, k, dtype) in self._numpy_shapes
        )

    def leaves_each_to_numpy(self, stack: Problem, restriction: Restriction) -> bool:
        """That rule for separate matrices, which BLAS would take one by one in any case."""
        sizes = stack.m, stack.n, stack.k
        if restriction == ANY and self.leaves_to_numpy(*sizes, np.dtype(stack.dtype), stack.count):
            return True
        plan = self.route(stack, restriction).plan
        return plan.engines == (BLAS,) and plan.predicted_seconds < _UNPLANNED_SECONDS * stack.count

    def route(self, problem: Problem, restriction: Restriction = ANY) -> Prepared:
        if hardware.forked or problem.real_dtype is None:
            return self.when_warm(problem, ON_HOST)
        if not (problem.floating or self._options.use_cpu or self.machine().accelerators):
            return self.when_warm(problem, ON_HOST)  # only floats insist on a device
        if restriction.kernel:
            return self.when_warm(problem, restriction)
        host, volume = self._inventory.host_only, problem.m * problem.n * problem.k
        eager = self._eager or problem.left.kept or problem.right.kept
        for size in host.k0, host.k1:
            eager = eager or (size is not None and volume >= size**3)
        if not (eager or self._listed):
            on_host = self.when_warm(problem, ON_HOST)
            if self._missed_seconds + on_host.plan.predicted_seconds < _LOOKING_SECONDS:
                self._set_numpy_volume(host)
                return on_host

        best = self.when_warm(problem)
        if best.plan.engines == (BLAS,):
            self._note_if_one_call(best.plan)
        elif not (eager or self._engines.started):
            on_host = self.when_warm(problem, ON_HOST)
            startup = max(x.profile.link.startup_seconds for x in best.plan.machine.accelerators)
            saving = on_host.plan.predicted_seconds - best.plan.predicted_seconds
            if _FUTURE_PER_PAST * self._missed_seconds + saving <= startup:
                self._missed_seconds += saving
                return on_host
        return best

    def when_warm(self, problem: Problem, restriction: Restriction = ANY) -> Prepared:
        key = problem, restriction, len(self._engines.dismissed)
        if prepared := self._prepared.get(key):
            return prepared
        if restriction != ON_HOST and not (self._options.use_cpu or self.machine().accelerators):
            raise DeviceError(f"use_cpu is False, but {self._why_no_engine()}")
        if len(self._prepared) >= _MOST_REMEMBERED:
            self.forget()
        prepared = self._prepared[key] = Prepared(planner.plan(self.machine(restriction), problem))
        return prepared

    def machine(self, restriction: Restriction = ANY) -> Machine:
        """With the devices that are there, have not failed, and pass the restriction."""
        if restriction == ON_HOST:
            return self._inventory.host_only
        (kernel, only), machine = restriction, self._inventory.machine
        if not self._listed:
            self._set_numpy_volume(machine)
            self._listed = True
        devices = [x for x in machine.accelerators if x.name not in self._engines.dismissed]
        devices = [x for x in devices if only in (None, x.name)]
        if kernel:
            offering = [x for x in devices if kernel in {each.name for each in x.profile.kernels}]
            devices = [x.with_kernels(kernel, PORTABLE) for x in offering]
        use_cpu = machine.use_cpu and not kernel
        return replace(machine, accelerators=tuple(devices), use_cpu=use_cpu)

    def spent_on_blas(self, seconds: float, flops: int) -> None:
        """Until the devices are listed, assume that one of them would have answered at once."""
        if not self._listed and flops >= 2 * TINY_VOLUME:
            self._missed_seconds += max(0.0, seconds - BRIEF_SECONDS)
            if self._missed_seconds > _LOOKING_SECONDS:
                self._numpy_volume = min(self._numpy_volume, TINY_VOLUME)

    def forget(self) -> None:
        self._prepared = {}

    def _note_if_one_call(self, plan: Plan) -> None:
        problem, blocking = plan.problem, plan.tiling.blockings[BLAS]
        one_call = blocking.shape.entries * blocking.depth >= problem.m * problem.n * problem.k
        plain = problem.suits_blas and problem.floating and problem.count == 1
        plain = plain and not problem.symmetric
        if self._may_skip and one_call and plain and not (blocking.levels or plan.machine.pinned):
            if len(self._numpy_shapes) >= _MOST_REMEMBERED:
                self._numpy_shapes = set()
            self._numpy_shapes.add((problem.m, problem.n, problem.k, np.dtype(problem.dtype)))

    def _set_numpy_volume(self, machine: Machine) -> None:
        """Up to a brief product, or to the first cube that a device wins: no shape wins sooner."""
        if not self._may_skip or machine.pinned:
            return
        volume = int(_UNPLANNED_SECONDS * machine.host.float64_blas[-1].flops_per_second / 2)
        size = round(TINY_VOLUME ** (1 / 3))
        while machine.accelerators and size**3 < volume:
            n = size * 5 // 4
            cubes = Problem(n, n, n, "float32", 4), Problem(n, n, n, "float64", 8)
            if any(planner.plan(machine, cube).engines != (BLAS,) for cube in cubes):
                volume = size**3
            size = n
        self._numpy_volume = volume

    def _why_no_engine(self) -> str:
        if self._engines.dismissed:
            return f"every chosen device has failed: {', '.join(sorted(self._engines.dismissed))}"
        if self._options.devices == ():
            return "no device is chosen"
        if hardware.devices():
            return "there is no GPU or accelerator; name a CPU device in `devices` to use it"
        return f"there is no device. {hardware.why_no_devices()}"
