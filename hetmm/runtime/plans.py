"""The machine as it is now known, and the plans that have been made for it."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import NamedTuple, TypeVar

from hetmm.engines import hardware
from hetmm.errors import DeviceError
from hetmm.planning import classes, planner
from hetmm.planning.machine import BLAS, Accelerator, Machine
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import PORTABLE
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.job import Prepared
from hetmm.runtime.options import Options
from hetmm.runtime.roster import Roster

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_MOST_REMEMBERED = 256


class Restriction(NamedTuple):
    """Narrows the engines that a plan may use."""

    kernel: str | None = None
    """A kernel's name, or `"blas"`."""
    device: str | None = None
    ready: bool = False
    """Only the devices that have nothing left to start or to compile. BLAS may only help them."""


ANY, ON_HOST, ON_DEVICES = Restriction(), Restriction("blas"), Restriction(ready=True)


class Plans:
    def __init__(self, options: Options, inventory: Inventory, roster: Roster) -> None:
        self._options, self.inventory, self.roster = options, inventory, roster
        self._version = 0
        self._prepared: dict[tuple[Problem, Restriction], Prepared] = {}
        self._classes: dict[tuple[Problem, Restriction], Plan] = {}

    def get(self, problem: Problem, only: Restriction = ANY) -> Prepared:
        """A brief product on one device takes the plan of its class, which is searched for once."""
        if self._version != (version := self.roster.version):
            self._prepared, self._classes, self._version = {}, {}, version
        cache, of_classes, key = self._prepared, self._classes, (problem, only)
        if prepared := cache.get(key):
            return prepared
        if only.kernel != "blas":
            largest = classes.largest_of(problem), only
            plan = of_classes.get(largest) or _remember(of_classes, largest, self._search(*largest))
            if classes.serves_its_class(plan):
                return _remember(cache, key, Prepared(classes.fitted(plan, problem), of_class=True))
            if largest == key:
                return _remember(cache, key, Prepared(plan))
        return _remember(cache, key, Prepared(self._search(*key)))

    def shown(self, problem: Problem) -> Plan:
        """For ready devices: a named profile's, unless devices were chosen, or else those here."""
        machine = self.inventory.described or self.machine()
        plan = planner.plan(machine, problem)
        if plan.engines and BLAS not in plan.engines:
            machine = replace(machine, needs_device=not self._options.deterministic)
            with contextlib.suppress(ValueError):  # the class passes the longest dimension
                shared = planner.plan(machine, classes.largest_of(problem))
                if classes.serves_its_class(shared):
                    return classes.fitted(shared, problem, plan.predicted_seconds)
        return plan

    def machine(self, only: Restriction = ANY) -> Machine:
        """With the devices that are there, have not failed, and pass the restriction."""
        if only.kernel == "blas":
            return self.inventory.host_only
        listed, machine = self.inventory.listed, self.inventory.machine
        if not listed:
            self.roster.changed()
        devices = [x for x in machine.accelerators if x.name not in self.roster.failed]
        devices = [self._measured(x) for x in devices if only.device in (None, x.name)]
        if kernel := only.kernel:
            offering = [x for x in devices if kernel in {each.name for each in x.profile.kernels}]
            devices = [x.with_kernels(kernel, PORTABLE) for x in offering]
        return replace(machine, accelerators=tuple(devices), use_cpu=machine.use_cpu and not kernel)

    def ready(self, problem: Problem, only: Restriction = ANY) -> tuple[Accelerator, ...]:
        """The devices that could run it at once, each with only the kernels that it has built."""
        ready = self.roster.ready_kernels(problem.result_dtype)
        started = self.machine(only).accelerators if ready else ()
        devices = (x.with_kernels(*ready[x.name]) for x in started if x.name in ready)
        return tuple(device for device in devices if device.kernels(problem))

    def _search(self, problem: Problem, only: Restriction) -> Plan:
        machine = self.machine(only)
        if only.ready:
            machine = replace(machine, accelerators=self.ready(problem, only), needs_device=True)
        insists = problem.floating and only.kernel != "blas" and not self._options.use_cpu
        if insists and not self.machine().accelerators:
            raise DeviceError(f"use_cpu is False, but {self._why_no_engine()}")
        return planner.plan(machine, problem)

    def _measured(self, device: Accelerator) -> Accelerator:
        """With the profile that its engine has measured, which differs from run to run."""
        profile = self.roster.measured.get(device.name)
        if profile is None or self._options.deterministic:
            return device
        allowed = (each.name for each in device.profile.kernels)
        return replace(device, profile=profile).with_kernels(*allowed)

    def _why_no_engine(self) -> str:
        if failed := self.roster.failed:
            faults = "; ".join(f"{name}: {fault}" for name, fault in sorted(failed.items()))
            return f"every chosen device has failed: {faults}"
        if self._options.devices == ():
            return "no device is chosen"
        if hardware.devices():
            return "there is no GPU or accelerator; name a CPU device in `devices` to use it"
        return f"there is no device. {hardware.why_no_devices()}"


def _remember(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value
