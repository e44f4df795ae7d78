"""Times one device's kernels and its link, apart from any pipeline."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl import discovery, pinned
from hetmm.engines.opencl.commands import faults, profiled_queue
from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.kernels.parameters import portable_search_space
from hetmm.planning.cost import CHUNK_BYTES
from hetmm.profiles.schema import Device


class DeviceTimers:
    """Each method raises `EngineFault` if the device fails it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        with faults():
            self._queue = profiled_queue(discovery.context(device))

    def search_space(self, dtype: np.dtype) -> list[dict[str, int]]:
        """Parameters to try for the portable kernel, the default first."""
        return portable_search_space(self._queue.device, dtype)

    def for_kernel(
        self, name: str, dtype: np.dtype, parameters: Mapping[str, int] | None = None
    ) -> Callable[..., float]:
        """Build a kernel and check its answers. Returns `trials.measure` for it."""
        kernel = trials.checked(self._queue, name, dtype, parameters)
        return functools.partial(trials.measure, self._queue, kernel)

    def link_bytes_per_second(self) -> tuple[float, float]:
        """Up and down, from pinned memory, in chunks of the size that a pipeline sends."""
        size, context = min(CHUNK_BYTES, self._device.max_buffer_bytes), self._queue.context
        with faults():
            host = pinned.allocate(context, size)
            host[:] = 1
            buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, size)
            return size / self._copy_seconds(buffer, host), size / self._copy_seconds(host, buffer)

    def _copy_seconds(self, target: object, source: object, copies: int = 8) -> float:
        copy = functools.partial(cl.enqueue_copy, self._queue, target, source, is_blocking=False)
        timings = []
        for _ in range(3):
            start = time.perf_counter()
            cl.wait_for_events([copy() for _ in range(copies)])
            timings.append((time.perf_counter() - start) / copies)
        return min(timings)
