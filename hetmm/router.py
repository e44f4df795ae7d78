"""Picks the plan for each call, and decides when the devices are worth starting.

Starting them can take a second. So BLAS does the work until the time that devices would save
passes that cost: on this call, or on the calls to come, judged by those that have gone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hetmm import hardware
from hetmm.errors import DeviceError
from hetmm.fleet import Fleet
from hetmm.inventory import Inventory
from hetmm.options import Options
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.formats import PORTABLE
from hetmm.planning.machine import BLAS, Machine
from hetmm.planning.planner import Planner
from hetmm.planning.shapes import Problem

TINY_VOLUME = 192**3
"""No device is faster than BLAS for m·n·k under this, so such products need no plan."""

BRIEF_SECONDS = 2.5e-4
"""No device answers a call sooner. An H200 takes over a millisecond."""

_FUTURE_PER_PAST = 4  # a program that has been multiplying is taken to go on this much longer
_LOOKING_SECONDS = 0.4  # of BLAS's time, before it is worth even listing the devices
_MOST_DIRECT_SHAPES = 256
_DIRECT_SECONDS = 0.1  # the longest product that skips planning


class Restriction(NamedTuple):
    """Narrows the choice for one product, to a kernel (or `"blas"`) and to one device's engine."""

    kernel: str | None = None
    device: str | None = None

    def on(self, machine: Machine) -> Machine:
        devices = [x for x in machine.accelerators if self.device in (None, x.name)]
        if self.kernel:
            offering = [x for x in devices if self.kernel in {k.name for k in x.profile.kernels}]
            devices = [x.with_kernels(self.kernel, PORTABLE) for x in offering]
            machine = replace(machine, use_cpu=False)
        return replace(machine, accelerators=tuple(devices))


UNRESTRICTED = Restriction()


class Router:
    def __init__(self, options: Options, inventory: Inventory, fleet: Fleet) -> None:
        self._options, self._inventory, self._fleet = options, inventory, fleet
        self._planners: dict[tuple[frozenset[str] | None, Restriction], Planner] = {}
        self._missed_seconds = 0.0
        self._eager = options.deterministic or not options.use_cpu
        self._listed = False

        self.direct_volume = 0
        """A product of two plain matrices whose m·n·k is under this may go straight to NumPy."""
        self.direct_shapes: set[tuple[int, int, int, str]] = set()
        """So may these: an m, n, k and type whose plan was one call of BLAS."""
        binding = (options.k0, options.k1, options.recursion_point, options.profile)
        watched = options.progress or options.trace or options.winograd not in (0, "auto")
        self._may_skip = options.use_cpu and not watched
        if self._may_skip and binding == (None,) * len(binding):
            self.direct_volume = TINY_VOLUME

    def route(self, problem: Problem, restriction: Restriction = UNRESTRICTED) -> Blueprint:
        on_host = self._planner(None)
        if hardware.forked or self._fleet.called_from_within or problem.real_dtype is None:
            return on_host.plan(problem)
        if restriction.kernel:
            return self.when_warm(problem, restriction)
        k0, k1 = on_host.machine.k0, on_host.machine.k1
        volume = problem.m * problem.n * problem.k
        bound = any(size is not None and volume >= size**3 for size in (k0, k1))
        eager = self._eager or bound or problem.left.kept or problem.right.kept
        if not (eager or self._listed):
            blueprint = on_host.plan(problem)
            if self._missed_seconds + blueprint.tiling.seconds < _LOOKING_SECONDS:
                self._set_direct_volume(on_host)
                return blueprint

        blueprint = self.when_warm(problem)
        self._note_if_direct(blueprint)
        if eager or self._fleet.started or blueprint.engines == (BLAS,):
            return blueprint
        instead = on_host.plan(problem)
        startup = max(x.profile.link.startup_seconds for x in blueprint.machine.accelerators)
        saving = instead.tiling.seconds - blueprint.tiling.seconds
        if _FUTURE_PER_PAST * self._missed_seconds + saving > startup:
            return blueprint
        self._missed_seconds += saving
        return instead

    def when_warm(self, problem: Problem, restriction: Restriction = UNRESTRICTED) -> Blueprint:
        if restriction.kernel == "blas":
            return self._planner(None).plan(problem)
        planner = self.planner()
        if not (planner.machine.use_cpu or planner.machine.accelerators):
            raise DeviceError(f"use_cpu is False, but {self._why_no_engine()}")
        return self._planner(frozenset(self._fleet.dismissed), restriction).plan(problem)

    def spent_on_blas(self, seconds: float) -> None:
        """Until the devices are listed, assume that one of them would have answered at once."""
        if not self._listed:
            self._missed_seconds += max(0.0, seconds - BRIEF_SECONDS)
            if self._missed_seconds > _LOOKING_SECONDS:
                self.direct_volume = min(self.direct_volume, TINY_VOLUME)

    def planner(self) -> Planner:
        """For the devices that are there and have not failed."""
        planner = self._planner(frozenset(self._fleet.dismissed))
        if not self._listed:
            self._listed = True
            self._set_direct_volume(planner)
        return planner

    def _planner(
        self, without: frozenset[str] | None, restriction: Restriction = UNRESTRICTED
    ) -> Planner:
        """For the machine without those devices, or without any."""
        if (without, restriction) not in self._planners:
            machine = self._inventory.host_only if without is None else self._inventory.machine
            left = tuple(x for x in machine.accelerators if x.name not in (without or ()))
            machine = restriction.on(replace(machine, accelerators=left))
            self._planners[without, restriction] = Planner(machine)
        return self._planners[without, restriction]

    def _note_if_direct(self, blueprint: Blueprint) -> None:
        if blueprint.engines != (BLAS,) or _has_bindings(blueprint.machine):
            return
        problem, blocking = blueprint.problem, blueprint.tiling.blockings[BLAS]
        one_call = blocking.shape.entries * blocking.depth >= problem.m * problem.n * problem.k
        plain = problem.in_place and problem.count == 1 and not blocking.levels
        if self._may_skip and one_call and plain and not problem.symmetric:
            if len(self.direct_shapes) >= _MOST_DIRECT_SHAPES:
                self.direct_shapes.clear()
            self.direct_shapes.add((problem.m, problem.n, problem.k, problem.dtype))

    def _set_direct_volume(self, planner: Planner) -> None:
        """Up to a brief product, or to the first cube that a device wins: no shape wins sooner."""
        machine = planner.machine
        if not self._may_skip or _has_bindings(machine):
            return
        volume = int(_DIRECT_SECONDS * machine.host.float64_blas[-1].flops_per_second / 2)
        size = round(TINY_VOLUME ** (1 / 3))
        while machine.accelerators and size**3 < volume:
            n = size * 5 // 4
            cubes = Problem(n, n, n, "float32", 4), Problem(n, n, n, "float64", 8)
            if any(planner.plan(cube).engines != (BLAS,) for cube in cubes):
                volume = size**3
            size = n
        self.direct_volume = volume

    def _why_no_engine(self) -> str:
        if self._fleet.dismissed:
            return f"every chosen device has failed: {', '.join(sorted(self._fleet.dismissed))}"
        if self._options.devices == ():
            return "no device is chosen"
        if hardware.devices():
            return "there is no GPU or accelerator; name a CPU device in `devices` to use it"
        return f"there is no device. {hardware.why_no_devices()}"


def _has_bindings(machine: Machine) -> bool:
    return (machine.k0, machine.k1, machine.recursion_point) != (None, None, None)
