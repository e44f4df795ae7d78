"""Chooses and builds what a device runs for each type of product, when it is first needed.

Whatever the device's profile only estimates is timed then, and the profile is corrected.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels import leaf_trials, trials
from hetmm.engines.opencl.kernels.guarded import Guarded
from hetmm.engines.opencl.kernels.leaves import Leaves
from hetmm.engines.opencl.kernels.multiply import Kernel
from hetmm.engines.opencl.kernels.parameters import candidate_shapes
from hetmm.engines.opencl.kernels.passes import Passes
from hetmm.engines.opencl.timers import DeviceTimers, Shape
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.planning.residence import Residence
from hetmm.planning.winograd import SumsGuard
from hetmm.profiles import lookup
from hetmm.profiles.kernels import KERNELS, PORTABLE, Guard, sums_of
from hetmm.profiles.rates import scaled
from hetmm.profiles.schema import Device, DeviceProfile, KernelProfile, Rate

_RANKED_BELOW = 0.9  # a failed kernel's rates, over those of the one that runs in its place


class Method(NamedTuple):
    """How one type of product is multiplied on a device."""

    dtype: np.dtype
    """Of the tiles that come down."""
    kernel: Kernel
    levels: int
    """Of Winograd's recursion."""
    guard: Guard
    fallback: Kernel
    """Takes, with no such levels, the blocks that the guard refuses."""
    passes: Passes
    least_magnitude: float
    """The device flushes smaller entries to zero, so it declines their tiles."""

    @property
    def needs_extents(self) -> bool:
        """Whether the magnitudes in a block can change how it is multiplied."""
        return type(self.guard) is not Guard or self.least_magnitude > 0


class Toolkit(NamedTuple):
    """The kernels of a factorization. None of them needs the host's guard."""

    leaves: Leaves
    plain: Kernel
    guarded: Kernel
    least_magnitude: float
    """Beside smaller entries, what the device flushes to zero could matter."""


class Methods:
    """One engine's."""

    def __init__(self, device: Device, profile: DeviceProfile) -> None:
        self._device, self._given = device, profile
        self.profile = profile
        """With what has been measured since. It is replaced, and never changed."""
        self._kernels: dict[tuple[str, np.dtype], Kernel] = {}
        self.leaves: dict[np.dtype, Leaves | None] = {}
        """None if they do not work here."""
        self.built: dict[tuple[str, str, int], Method] = {}
        """By the type of the result, the planned kernel, and Winograd's levels."""

    def get(self, dtype: str, name: str, levels: int, warnings: list[str]) -> Method:
        if (dtype, name, levels) not in self.built:
            result, context = np.dtype(dtype), self._timers.queue.context
            real = _sums_for(result)
            kernel = self._kernel(name, real, warnings)
            fallback = self._kernel(KERNELS[name].fallback or name, real, warnings)
            guard = SumsGuard(kernel.guard, levels, real.name) if levels else kernel.guard
            passes = Passes(context, real, result, winograd=levels > 0)
            flushes = self._device.flushes_subnormals and real == np.float32
            least = float(np.finfo(real).smallest_normal) if flushes else 0.0
            method = Method(result, kernel, levels, guard, fallback, passes, least)
            self._time_link()
            self.built[dtype, name, levels] = method
        return self.built[dtype, name, levels]

    def leaves_for(self, dtype: np.dtype, warnings: list[str]) -> Leaves | None:
        if dtype not in self.leaves:
            try:
                self.leaves[dtype] = leaf_trials.checked(self._timers.queue, dtype)
            except OutOfMemory:
                raise
            except EngineFault as fault:
                warnings.append(f"{self.profile.name} leaves {dtype} factors to LAPACK: {fault}")
                self.leaves[dtype] = None
        return self.leaves[dtype]

    def toolkit(self, dtype: np.dtype, plan: Residence, warnings: list[str]) -> Toolkit | None:
        if not (leaves := self.leaves_for(dtype, warnings)):
            return None
        plain, better = (self.get(dtype.name, x, 0, warnings) for x in (plan.plain, plan.guarded))
        kernel = better.kernel if isinstance(better.kernel, Guarded) else plain.kernel
        if isinstance(kernel, Guarded) and kernel.reserve.row.format.name != "strips":
            kernel = kernel.with_reserve(better.fallback)
        least = plain.least_magnitude / float(np.finfo(dtype).eps)
        return Toolkit(leaves, plain.kernel, kernel, least)

    def verify(self, dtype: str) -> None:
        kernel = self.get(dtype, PORTABLE, 0, []).kernel
        self.profile = self._timers.verified(self.profile, kernel)

    def forget_refusals(self, queue: cl.CommandQueue) -> None:
        """Those of a run that was cut short must not count towards the next."""
        for kernel in self._kernels.values():
            if isinstance(kernel, Guarded):
                kernel.refusals(queue)

    @cached_property
    def _timers(self) -> DeviceTimers:
        return DeviceTimers(self._device)

    def _time_link(self) -> None:
        link = self.profile.link
        if link.estimated and (timed := self._timers.brief_link(link)) is not link:
            self.profile = replace(self.profile, link=timed)

    def _kernel(self, name: str, real: np.dtype, warnings: list[str]) -> Kernel:
        """The kernel if it proves itself on this device, and otherwise its reserve or fallback."""
        if (name, real) not in self._kernels:
            row = KERNELS[name]
            if (other := row.witness.reserve if row.witness else row.fallback) is None:
                chosen = self._portable(real, warnings)
            else:
                chosen = self._better(name, self._kernel(other, real, warnings), warnings)
            self._kernels[name, real] = chosen
        return self._kernels[name, real]

    def _better(self, name: str, rival: Kernel, warnings: list[str]) -> Kernel:
        """The kernel, unless it is unsound or slower. The profile then ranks it below `rival`."""
        real = rival.real
        given = [_entry(self._given, each, real) for each in (name, rival.name)]
        settled = all(entry and not entry.estimated for entry in given)
        if settled and _is_slower(self._given, name, rival):
            return rival
        try:
            kernel = trials.checked(self._timers.queue, name, real, reserve=rival)
            if settled or not self._time(kernel, {}):
                return kernel
        except EngineFault as fault:
            warnings.append(
                f"{self.profile.name} uses the {rival.name} kernel in place of {name}: {fault}"
            )
            if entry := _entry(self.profile, rival.name, real):
                self._record(name, real, scaled(entry.rates, _RANKED_BELOW), {})
            return rival
        return rival if _is_slower(self.profile, name, rival) else kernel

    def _portable(self, real: np.dtype, warnings: list[str]) -> Kernel:
        """In its stored shape, or else in the first that works, or in a faster one."""
        timers, entry = self._timers, _entry(self._given, PORTABLE, real)
        stored = entry.parameters if entry else {}
        shapes: list[Shape] = [stored] if stored else []
        shapes += [x for x in candidate_shapes(timers.queue.device, real) if x != stored]
        kernel, shape, fault = _first_sound(timers.queue, real, shapes)
        if fault and stored:
            warnings.append(
                f"{self.profile.name} cannot use the shape that its profile has for the {real} "
                f"portable kernel, so it uses another. Run `hetmm tune` again: {fault}"
            )
        searches = entry and entry.estimated and self._rests_on_portable(real)
        if searches and (fastest := timers.fastest_shape(kernel, shape)) != shape:
            kernel, shape, _ = _first_sound(timers.queue, real, [fastest, shape])
        self._time(kernel, shape, anew=fault is not None)
        return kernel

    def _rests_on_portable(self, real: np.dtype) -> bool:
        """Whether other shapes are worth compiling: a GPU has no better kernel for these floats."""
        names = {each.name for each in self._given.kernels if each.dtype == real.name}
        return self._device.kind != "cpu" and real.kind == "f" and names == {PORTABLE}

    def _time(self, kernel: Kernel, shape: Shape, anew: bool = False) -> bool:
        """Replace an estimate of its rates. Returns whether they are now measured ones."""
        entry = _entry(self.profile, kernel.name, kernel.real)
        if entry is None or not (entry.estimated or anew):
            return entry is not None
        if rates := self._timers.brief_rates(kernel, shape):
            self._record(kernel.name, kernel.real, rates, shape)
        return bool(rates)

    def _record(self, name: str, real: np.dtype, rates: tuple[Rate, ...], shape: Shape) -> None:
        if entry := _entry(self.profile, name, real):
            measured = replace(entry, rates=rates, parameters=shape, estimated=False)
            self.profile = lookup.with_measured(self.profile, measured)


def _entry(profile: DeviceProfile, name: str, real: np.dtype) -> KernelProfile | None:
    return next(
        (x for x in profile.kernels if (x.name, sums_of(x.dtype)) == (name, real.name)), None
    )


def _is_slower(profile: DeviceProfile, name: str, rival: Kernel) -> bool:
    """By the rates that the planner ranks kernels by, so that it does not plan a loser again."""
    own, other = (_entry(profile, each, rival.real) for each in (name, rival.name))
    if own is None or other is None:
        return False
    return own.rates[-1].flops_per_second < other.rates[-1].flops_per_second


def _first_sound(
    queue: cl.CommandQueue, real: np.dtype, shapes: Sequence[Shape]
) -> tuple[Kernel, Shape, str | None]:
    """The portable kernel in the first shape that passes, and why any before it failed.

    Only a launch tells whether the compiled kernel has the registers for its work-groups.
    """
    fault = None
    for shape in shapes[:-1]:
        try:
            return trials.checked(queue, PORTABLE, real, shape), shape, fault
        except EngineFault as error:
            fault = fault or str(error)
    return trials.checked(queue, PORTABLE, real, shapes[-1]), shapes[-1], fault


def _sums_for(result: np.dtype) -> np.dtype:
    size = max(4, result.itemsize // (2 if result.kind == "c" else 1))
    return np.dtype(f"{'f' if result.kind in 'fc' else 'i'}{size}")
