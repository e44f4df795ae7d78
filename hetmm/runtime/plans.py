"""The machine as it is now known, and the plans that have been made for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from hetmm.engines import hardware
from hetmm.engines.protocol import Meter
from hetmm.errors import DeviceError
from hetmm.planning import planner
from hetmm.planning.machine import BLAS, Accelerator, Machine
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import PORTABLE
from hetmm.runtime.corrections import Corrections
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.job import Prepared
from hetmm.runtime.options import Options

MOST_REMEMBERED = 256

_JOINABLE_TILE_SECONDS = 0.4  # BLAS is a fifth slower on tiles of a third of that


class Restriction(NamedTuple):
    """Narrows the choice for one product."""

    kernel: str | None = None
    """A kernel's name, or `"blas"`."""
    device: str | None = None
    ready: bool = False
    """Only the devices and kernels that have nothing left to start or to compile."""
    use_cpu: bool = True
    joinable: bool = False
    """BLAS finishes a tile every so often, so that a device can take over."""


ANY, ON_HOST = Restriction(), Restriction("blas")


class Plans:
    def __init__(self, options: Options, inventory: Inventory, engines: Engines) -> None:
        self._options, self._inventory, self._engines = options, inventory, engines
        self._corrections = Corrections()
        self._prepared: dict[tuple[Problem, Restriction], tuple[int, Prepared]] = {}

    def get(self, problem: Problem, only: Restriction = ANY) -> Prepared:
        """If planning again changes only the predictions, what was prepared is kept."""
        version, key = self._engines.version, (problem, only)
        planned_at, prepared = self._prepared.get(key, (None, None))
        if prepared and planned_at == version:
            return prepared
        if only.kernel != "blas" and not (self._options.use_cpu or self.machine().accelerators):
            raise DeviceError(f"use_cpu is False, but {self._why_no_engine()}")
        plan = planner.plan(self.corrected(problem, only), problem)
        if prepared and _runs_alike(prepared.plan, plan):
            prepared.plan = plan
        else:
            prepared = Prepared(plan)
        if len(self._prepared) >= MOST_REMEMBERED:
            self.forget()
        self._prepared[key] = version, prepared
        return prepared

    def corrected(self, problem: Problem, only: Restriction = ANY) -> Machine:
        """The machine, with the rates that it has shown on problems like this."""
        machine = self.machine(only)
        if only.ready:
            ready = self._engines.ready_kernels(problem.result_dtype)
            devices = (
                x.with_kernels(*ready[x.name]) for x in machine.accelerators if x.name in ready
            )
            machine = replace(machine, accelerators=tuple(devices))
        return self._corrections.applied(machine, problem)

    def machine(self, only: Restriction = ANY) -> Machine:
        """With the devices that are there, have not failed, and pass the restriction."""
        if only.kernel == "blas":
            host = self._inventory.host_only
            if only.joinable:
                return replace(
                    host, blas_accumulates=False, blas_call_seconds=_JOINABLE_TILE_SECONDS
                )
            return host
        machine, dismissed = self._inventory.machine, self._engines.dismissed
        devices = [self._measured(x) for x in machine.accelerators if x.name not in dismissed]
        devices = [x for x in devices if only.device in (None, x.name)]
        if kernel := only.kernel:
            offering = [x for x in devices if kernel in {each.name for each in x.profile.kernels}]
            devices = [x.with_kernels(kernel, PORTABLE) for x in offering]
        use_cpu = machine.use_cpu and only.use_cpu and not kernel
        return replace(machine, accelerators=tuple(devices), use_cpu=use_cpu)

    def is_all_ready(self, problem: Problem) -> bool:
        """Whether every device has built its best kernel for the problem."""
        ready = self._engines.ready_kernels(problem.result_dtype)
        best = ((x.name, x.kernels(problem)[:1]) for x in self.machine().accelerators)
        return all(each.name in ready.get(name, ()) for name, first in best for each in first)

    def has_choice(self) -> bool:
        """Whether the options leave it to the model which devices work, or whether any does."""
        rules = self._inventory.host_only
        if self._options.deterministic:
            return False
        if rules.use_cpu and rules.k0 is None:
            return True
        return rules.k1 is None and len(self._inventory.devices) > 1

    def learn(self, plan: Plan, meters: Iterable[Meter], seconds: float) -> bool:
        """From one run of a plan. True if that corrected a rate."""
        machine, changed = self.machine(ON_HOST if plan.engines == (BLAS,) else ANY), False
        names = [each.name for each in machine.accelerators if self.has_choice()]
        for meter in meters:
            if meter.name in plan.engines and meter.name in (BLAS, *names):
                changed |= self._corrections.note_engine(machine, plan, meter, seconds)
        return self._if_changed(changed)

    def learn_from_numpy(self, problem: Problem, seconds: float) -> None:
        host = self._inventory.host_only.host
        self._if_changed(self._corrections.note_blas(host, problem, seconds))

    def pardon(self, engine: str, problem: Problem) -> bool:
        return self._if_changed(self._corrections.pardon(engine, problem))

    def forget(self) -> None:
        self._prepared = {}

    def _if_changed(self, changed: bool) -> bool:
        if changed:
            self._engines.changed()
        return changed

    def _measured(self, device: Accelerator) -> Accelerator:
        """With the profile that its engine has measured, which differs from run to run."""
        profile = self._engines.measured.get(device.name)
        if profile is None or self._options.deterministic:
            return device
        allowed = (each.name for each in device.profile.kernels)
        return replace(device, profile=profile).with_kernels(*allowed)

    def _why_no_engine(self) -> str:
        if failed := self._engines.dismissed:
            faults = "; ".join(f"{name}: {fault}" for name, fault in sorted(failed.items()))
            return f"every chosen device has failed: {faults}"
        if self._options.devices == ():
            return "no device is chosen"
        if hardware.devices():
            return "there is no GPU or accelerator; name a CPU device in `devices` to use it"
        return f"there is no device. {hardware.why_no_devices()}"


def _runs_alike(old: Plan, new: Plan) -> bool:
    """Several engines' lanes depend on their speeds, and are not kept as scripts in any case."""
    if len(new.engines) > 1:
        return old.tiling == new.tiling and old.cuts == new.cuts
    first, second = ((x.cuts, x.tiling.blockings, x.tiling.direct) for x in (old, new))
    return first == second
