"""Chooses and builds what a device runs for each type of product, when it is first needed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import discovery
from hetmm.engines.opencl.commands import profiled_queue
from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.kernels.guarded import Guarded
from hetmm.engines.opencl.kernels.multiply import Kernel
from hetmm.engines.opencl.kernels.passes import Passes
from hetmm.errors import EngineFault
from hetmm.planning.winograd import SumsGuard
from hetmm.profiles.kernels import KERNELS, Guard
from hetmm.profiles.schema import Device, DeviceProfile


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


class Methods:
    """One engine's."""

    def __init__(self, device: Device, profile: DeviceProfile) -> None:
        self._device, self._profile = device, profile
        self._kernels: dict[tuple[str, np.dtype], Kernel] = {}
        self.built: dict[tuple[str, str, int], Method] = {}
        """By the type of the result, the planned kernel, and Winograd's levels."""

    def get(self, dtype: str, name: str, levels: int, warnings: list[str]) -> Method:
        if (dtype, name, levels) not in self.built:
            result, context = np.dtype(dtype), discovery.context(self._device)
            real, queue = _sums_for(result), profiled_queue(context)
            kernel = self._kernel(queue, name, real, warnings)
            fallback = self._kernel(queue, KERNELS[name].fallback or name, real, warnings)
            guard = SumsGuard(kernel.guard, levels, real.name) if levels else kernel.guard
            passes = Passes(context, real, result, winograd=levels > 0)
            flushes = self._device.flushes_subnormals and real == np.float32
            least = float(np.finfo(real).smallest_normal) if flushes else 0.0
            method = Method(result, kernel, levels, guard, fallback, passes, least)
            self.built[dtype, name, levels] = method
        return self.built[dtype, name, levels]

    def forget_refusals(self, queue: cl.CommandQueue) -> None:
        """Those of a run that was cut short must not count towards the next."""
        for kernel in self._kernels.values():
            if isinstance(kernel, Guarded):
                kernel.refusals(queue)

    def _kernel(
        self, queue: cl.CommandQueue, name: str, real: np.dtype, warnings: list[str]
    ) -> Kernel:
        """The kernel if it proves itself on this device, and otherwise its reserve or fallback."""
        if (name, real) not in self._kernels:
            tuned = (x for x in self._profile.kernels if (x.name, x.dtype) == (name, real.name))
            parameters, row = next((kernel.parameters for kernel in tuned), None), KERNELS[name]
            if (other := row.witness.reserve if row.witness else row.fallback) is None:
                chosen = trials.checked(queue, name, real, parameters)
            else:
                chosen = self._kernel(queue, other, real, warnings)
                try:
                    kernel = trials.checked(queue, name, real, reserve=chosen)
                    chosen = kernel if trials.outruns(queue, kernel, chosen) else chosen
                except EngineFault as fault:
                    warnings.append(
                        f"{self._profile.name} uses the {chosen.name} kernel in place of {name}: "
                        f"{fault}"
                    )
            self._kernels[name, real] = chosen
        return self._kernels[name, real]


def _sums_for(result: np.dtype) -> np.dtype:
    size = max(4, result.itemsize // (2 if result.kind == "c" else 1))
    return np.dtype(f"{'f' if result.kind in 'fc' else 'i'}{size}")
