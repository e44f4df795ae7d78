"""Measures one device's kernels and its link, apart from any pipeline."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import pyopencl as cl

from hetmm.device import Device
from hetmm.engines.opencl import discovery, events, kernels, links, pinned
from hetmm.errors import EngineFault


class Timer(Protocol):
    def __call__(self, n: int, launches: int = 2) -> float:
        """The seconds of an n × n × n launch, at the end of a run of them."""


class Gauges:
    """Each method raises `EngineFault` if the device fails it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        with events.faults():
            self._context = discovery.context(device)
            self._queue = links.profiled_queue(self._context)

    def search_space(self, dtype: np.dtype) -> list[dict[str, int]]:
        """Parameters to try for the portable kernel, the default first."""
        return kernels.portable_search_space(self._context.devices[0], dtype)

    def timer(
        self, name: str, dtype: np.dtype, parameters: Mapping[str, int] | None = None
    ) -> Timer:
        """Build a kernel and check its answers."""
        with events.faults():
            try:
                kernel = kernels.build(self._context, name, dtype, parameters)
            except ValueError as error:
                raise EngineFault(str(error)) from error
            kernels.self_check(self._queue, kernel, dtype)

        def seconds(n: int, launches: int = 2) -> float:
            with events.faults():
                return max(kernels.measure(self._queue, kernel, dtype, n, launches), 1e-9)

        return seconds

    def link_bytes_per_second(self) -> tuple[float, float]:
        """Up and down, from pinned memory, in chunks of the size that a pipeline sends."""
        size = min(links.CHUNK_BYTES, self._device.max_buffer_bytes)
        with events.faults():
            host = pinned.allocate(self._context, size)
            host[:] = 1
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            return size / self._copy_seconds(buffer, host), size / self._copy_seconds(host, buffer)

    def _copy_seconds(self, target: object, source: object, copies: int = 8) -> float:
        timings = []
        for _ in range(3):
            start = time.perf_counter()
            sent = [
                cl.enqueue_copy(self._queue, target, source, is_blocking=False)
                for _ in range(copies)
            ]
            cl.wait_for_events(sent)
            timings.append((time.perf_counter() - start) / copies)
        return min(timings)
