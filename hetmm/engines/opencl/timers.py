"""Times one device's kernels and its link, apart from any pipeline.

`hetmm tune` takes its time over that. A device that starts with only estimates is timed briefly,
once in a process: from a tiny size up, and only while the next launch is sure to be short.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import discovery, pinned
from hetmm.engines.opencl.commands import faults, profiled_queue
from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.kernels.multiply import Kernel
from hetmm.engines.opencl.kernels.parameters import candidate_shapes, portable_search_space
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.host.threads import RLock
from hetmm.planning.cost import CHUNK_BYTES
from hetmm.profiles.kernels import PORTABLE, sums_of
from hetmm.profiles.rates import at_doubling_sizes, is_plainly_wrong, rounded, scaled
from hetmm.profiles.schema import Device, DeviceProfile, Link, Rate, rate_at

_Result = TypeVar("_Result")
Shape = Mapping[str, int]
"""The portable kernel's parameters."""

BRIEF_SECONDS = 0.08
"""The longest launch of a brief timing, so that all of a kernel's take about 0.25 s at most.
With 0, nothing is timed briefly."""

_BRIEF_SIZES = (64, 128, 256, 512, 1024, 2048)  # the last has the work-groups to fill a large GPU
_BRIEF_BYTES, _BRIEF_SHARE_OF_MEMORY = 256 << 20, 1 / 16
_BRIEF_COPY_BYTES = (128 << 10, 1 << 20, 8 << 20)
_DEEP = 4096  # the size at which `hetmm tune` ends, and so at which kernels are ranked
_SHAPES_SECONDS = 3.0  # for building and timing other shapes
_CLEAR_WIN = 1.1  # of another shape over the default: less is noise in so brief a timing
_NO_COPY_BYTES_PER_SECOND = 1e12  # mapping shared memory moves nothing

_found: dict[Hashable, Any] = {}
"""The results of brief timings."""
_turns: dict[int, RLock] = {}
"""By device, so that its engines do not time one another's launches."""


class DeviceTimers:
    """Each method raises `EngineFault` if the device fails it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        with faults():
            self.queue = profiled_queue(discovery.context(device))

    def search_space(self, dtype: np.dtype) -> list[dict[str, int]]:
        """Parameters to try for the portable kernel, the default first."""
        return portable_search_space(self.queue.device, dtype)

    def for_kernel(
        self, name: str, dtype: np.dtype, parameters: Shape | None = None
    ) -> Callable[..., float]:
        """Build a kernel and check its answers. Returns `trials.measure` for it."""
        kernel = trials.checked(self.queue, name, dtype, parameters)
        return functools.partial(trials.measure, self.queue, kernel)

    def link(self, estimate: Link) -> Link:
        """With the rates of pinned chunks of the size that a pipeline sends."""
        return _with_rates(estimate, self._copy_rates((CHUNK_BYTES,), copies=8))

    def brief_link(self, estimate: Link) -> Link:
        """The estimate stands if there is no memory for a timing."""
        if not BRIEF_SECONDS:
            return estimate
        key = "link", self._device.shares_host_memory
        rates = self._once(key, lambda: self._copy_rates(_BRIEF_COPY_BYTES, copies=2))
        return _with_rates(estimate, rates) if rates else estimate

    def brief_rates(self, kernel: Kernel, shape: Shape) -> tuple[Rate, ...]:
        """There are none if there is no memory for a timing."""
        if not BRIEF_SECONDS:
            return ()
        key = kernel.name, kernel.real, tuple(shape.items())
        return self._once(key, lambda: self._kernel_rates(kernel)) or ()

    def verified(self, profile: DeviceProfile, portable: Kernel) -> DeviceProfile:
        """The profile itself, unless brief timings of this kernel or of the link contradict it.

        All the kernels that sum in this one's type are then taken to be equally wrong.
        """
        alike = [x for x in profile.kernels if sums_of(x.dtype) == portable.real.name]
        stored = next(x for x in alike if x.name == PORTABLE)
        rates = self.brief_rates(portable, stored.parameters)
        if rates and is_plainly_wrong(factor := _ratio(rates, stored.rates)):
            kernels = (
                replace(x, rates=scaled(x.rates, factor)) if x in alike else x
                for x in profile.kernels
            )
            profile = replace(profile, kernels=tuple(kernels))
        link, timed = profile.link, self.brief_link(profile.link)
        if is_plainly_wrong(factor := timed.upload_bytes_per_second / link.upload_bytes_per_second):
            call, launch = link.call_seconds / factor, link.launch_seconds / factor
            profile = replace(
                profile, link=replace(timed, call_seconds=call, launch_seconds=launch)
            )
        return profile

    def fastest_shape(self, kernel: Kernel, shape: Shape) -> Shape:
        """Of the portable `kernel`, which has `shape`, and the candidates that follow that one."""
        if not self.brief_rates(kernel, shape):
            return shape
        return self._once(("shape", kernel.real), lambda: self._search(kernel, shape)) or shape

    def _once(self, key: Hashable, timing: Callable[[], _Result]) -> _Result | None:
        index = self._device.index
        with _turns.setdefault(index, RLock()), contextlib.suppress(OutOfMemory):
            if (index, key) not in _found:
                _found[index, key] = timing()
        return _found.get((index, key))

    def _kernel_rates(self, kernel: Kernel) -> tuple[Rate, ...]:
        device, terms = self._device, kernel.row.launch_terms
        room = min(
            _BRIEF_BYTES, device.memory_bytes * _BRIEF_SHARE_OF_MEMORY, device.max_buffer_bytes
        )
        sizes = [n for n in _BRIEF_SIZES if trials.measuring_bytes(kernel, n) <= room]
        seconds_at = functools.partial(trials.measure, self.queue, kernel)
        *_, last = rates = at_doubling_sizes(seconds_at, sizes or _BRIEF_SIZES[:1], BRIEF_SECONDS)
        if not terms:
            return rates
        # Such a kernel wins only at depths that would take too much memory to time.
        deep = last.flops_per_second * (1 + terms / last.size) / (1 + terms / _DEEP)
        return *rates, Rate(_DEEP, rounded(deep))

    def _search(self, kernel: Kernel, shape: Shape) -> Shape:
        shapes = candidate_shapes(self.queue.device, kernel.real)[:-1]
        others = shapes[shapes.index(dict(shape)) + 1 :] if shape in shapes else []
        best, start = self.brief_rates(kernel, shape), time.perf_counter()
        for tried, other in enumerate(others):
            if tried and (time.perf_counter() - start) * (tried + 1) / tried > _SHAPES_SECONDS:
                break
            try:
                rival = trials.checked(self.queue, PORTABLE, kernel.real, other)
            except EngineFault:
                continue
            rates = self.brief_rates(rival, other)
            if rates and _ratio(rates, best) > _CLEAR_WIN:
                shape, best = other, rates
        return shape

    def _copy_rates(self, sizes: tuple[int, ...], copies: int) -> tuple[float, float]:
        """Up and down, at the last of the sizes, each 8 times the one before, that is brief."""
        up = down = _NO_COPY_BYTES_PER_SECOND
        for wanted in () if self._device.shares_host_memory else sizes:
            size, context = min(wanted, self._device.max_buffer_bytes), self.queue.context
            with faults():
                host = pinned.allocate(context, size)
                host[:] = 1
                buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, size)
                start = time.perf_counter()
                up = size / self._copy_seconds(buffer, host, copies)
                down = size / self._copy_seconds(host, buffer, copies)
            if 8 * (time.perf_counter() - start) > 2 * BRIEF_SECONDS:
                break
        return rounded(up), rounded(down)

    def _copy_seconds(self, target: object, source: object, copies: int) -> float:
        copy = functools.partial(cl.enqueue_copy, self.queue, target, source, is_blocking=False)
        timings = []
        for _ in range(3):
            start = time.perf_counter()
            cl.wait_for_events([copy() for _ in range(copies)])
            timings.append((time.perf_counter() - start) / copies)
        return min(timings)


def _ratio(rates: tuple[Rate, ...], others: tuple[Rate, ...]) -> float:
    """At the largest size that both reached."""
    size = min(rates[-1].size, others[-1].size)
    return rate_at(rates, size) / rate_at(others, size)


def _with_rates(link: Link, rates: tuple[float, float]) -> Link:
    up, down = rates
    return replace(
        link, upload_bytes_per_second=up, download_bytes_per_second=down, estimated=False
    )
