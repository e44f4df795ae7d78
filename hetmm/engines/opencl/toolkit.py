"""Builds a device's kernels on first use, and trusts only those that prove themselves on it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import events, kernels
from hetmm.engines.opencl.kernels.contract import Kernel
from hetmm.engines.opencl.kernels.winograd import WinogradSums
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.planning.formats import PORTABLE
from hetmm.planning.profiles import DeviceProfile

_TRIAL_SIZE = 2048  # enough work-groups to fill a large GPU
_WORTHWHILE = 0.9  # of the portable kernel's time: near a tie, the choice should not flip

# CPU devices share one compiler, one cache of loaded code and the cores, so they start in turn.
_CPU_COMPILER = threading.Lock()


@dataclass(frozen=True)
class Tools:
    """The kernels for one product."""

    fast: Kernel
    portable: Kernel
    """Takes the blocks that `fast` cannot. It may be `fast` itself."""
    fold: kernels.Fold | None
    sums: WinogradSums


class Toolkit:
    def __init__(self, queue: cl.CommandQueue, profile: DeviceProfile) -> None:
        self._queue, self._profile = queue, profile
        self._kernels: dict[tuple[str, np.dtype], Kernel] = {}
        self._folds: dict[np.dtype, kernels.Fold] = {}
        self._sums: dict[np.dtype, WinogradSums] = {}

    def tools(self, dtype: np.dtype, name: str, warn: Callable[[str], None]) -> Tools:
        """Raises `EngineFault` if the portable kernel fails. Any other is replaced by that one."""
        real = np.finfo(dtype).dtype
        if (PORTABLE, real) not in self._kernels:
            self._kernels[PORTABLE, real] = self._checked(PORTABLE, real)
        portable = self._kernels[PORTABLE, real]
        if (name, real) not in self._kernels:
            self._kernels[name, real] = self._faster(name, real, portable, warn)
        if dtype.kind == "c" and real not in self._folds:
            self._folds[real] = kernels.Fold(self._queue.context, real)
        fold = self._folds[real] if dtype.kind == "c" else None
        sums = self._sums.setdefault(real, WinogradSums(self._queue.context, real))
        return Tools(self._kernels[name, real], portable, fold, sums)

    def _faster(
        self, name: str, real: np.dtype, portable: Kernel, warn: Callable[[str], None]
    ) -> Kernel:
        try:
            rival = self._checked(name, real)
            return rival if self._outruns(rival, portable, real) else portable
        except EngineFault as fault:
            warn(f"{self._profile.name} uses the portable kernel in place of {name}: {fault}")
            return portable

    def _outruns(self, rival: Kernel, portable: Kernel, real: np.dtype) -> bool:
        """With no memory to spare for a trial, the planner's choice stands."""
        try:
            with events.faults():
                ours, theirs = (
                    kernels.measure(self._queue, kernel, real, _TRIAL_SIZE)
                    for kernel in (portable, rival)
                )
        except OutOfMemory:
            return True
        return theirs < _WORTHWHILE * ours

    def _checked(self, name: str, real: np.dtype) -> Kernel:
        tuned = (x for x in self._profile.kernels if (x.name, x.dtype) == (name, real.name))
        parameters = next((kernel.parameters for kernel in tuned), None)
        with events.faults(), _CPU_COMPILER if self._profile.kind == "cpu" else nullcontext():
            try:
                kernel = kernels.build(self._queue.context, name, real, parameters or None)
            except ValueError as error:
                raise EngineFault(f"its profile does not suit it: {error}") from error
            kernels.self_check(self._queue, kernel, real)
        return kernel
