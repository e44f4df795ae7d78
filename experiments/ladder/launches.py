"""The device rungs that differ only in their kernel: copy A and B up, launch, copy C down."""

from __future__ import annotations

import functools
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl

from experiments.stopwatch import Missing
from hetmm.engines.opencl import discovery
from hetmm.engines.opencl.commands import profiled_queue
from hetmm.engines.opencl.kernels.building import build
from hetmm.engines.opencl.kernels.multiply import Kernel, Layout, Panel, Target
from hetmm.profiles.kernels import KERNELS, PORTABLE, round_up
from hetmm.profiles.schema import Device

_SOURCE = Path(__file__).with_name("kernels.cl")

"""Taken on trust. It is hetmm's pipeline that looks for inf, NaN and extreme magnitudes."""


class RoundTrip:
    """One step after another, from and to ordinary memory. Buffers last from call to call."""

    def __init__(self, device: Device) -> None:
        self._context = discovery.context(device)
        self._queue = profiled_queue(self._context)
        self._buffers: dict[str, cl.Buffer] = {}

    def __call__(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> float:
        """Returns the seconds of the kernels alone, by the device's clock."""
        buffers = [self._buffer(name, x.nbytes) for name, x in zip("abc", (a, b, c), strict=True)]
        cl.enqueue_copy(self._queue, buffers[0], a)
        cl.enqueue_copy(self._queue, buffers[1], b)
        events = self._launch(buffers, a.dtype, len(c), b.shape[1], len(b))
        cl.enqueue_copy(self._queue, c, buffers[2])
        cl.wait_for_events(events)
        return 1e-9 * sum(event.profile.end - event.profile.start for event in events)

    def _launch(
        self, buffers: list[cl.Buffer], dtype: np.dtype, m: int, n: int, k: int
    ) -> list[cl.Event]:
        raise NotImplementedError

    def _buffer(self, name: str, size_bytes: int) -> cl.Buffer:
        """A new one is full of NaN, so that no earlier rung's answer can pass for this one's."""
        if name not in self._buffers or self._buffers[name].size < size_bytes:
            self._buffers[name] = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size_bytes)
            cl.enqueue_fill_buffer(self._queue, self._buffers[name], np.int32(-1), 0, size_bytes)
        return self._buffers[name]


class SimpleKernel(RoundTrip):
    """One of those in kernels.cl, in work-groups of `edge`² items."""

    def __init__(self, device: Device, name: str, edge: int) -> None:
        super().__init__(device)
        if edge**2 > (most := self._context.devices[0].max_work_group_size):
            raise Missing(f"{device.name} allows only {most} items in a work-group")
        self._name, self._edge = name, edge
        self._kernel = functools.cache(
            lambda dtype: cl.Kernel(_program(self._context, dtype, edge), name)
        )

    def _launch(
        self, buffers: list[cl.Buffer], dtype: np.dtype, m: int, n: int, k: int
    ) -> list[cl.Event]:
        items = {"flat": (m * n,), "strided": (m, n)}.get(self._name, (n, m))
        group = (self._edge**2,) if len(items) == 1 else (self._edge, self._edge)
        whole_groups = tuple(map(round_up, items, group))
        sizes = map(np.uint32, (m, n, k))
        return [self._kernel(dtype)(self._queue, whole_groups, group, *buffers, *sizes)]


class HetmmKernel(RoundTrip):
    """The portable kernel or the best for tensor cores. Preparing its panels is kernel time too."""

    def __init__(self, device: Device, tensor_cores: bool) -> None:
        super().__init__(device)
        if tensor_cores and device.kernels["float32"][0] == PORTABLE:
            raise Missing(f"{device.name} has no tensor cores that hetmm can use")

        @functools.cache
        def kernel(dtype: np.dtype) -> Kernel:
            names = [name for name in device.kernels[dtype.name] if not KERNELS[name].witness]
            return build(self._context, names[0 if tensor_cores else -1], dtype)

        self._kernel = kernel

    def _launch(
        self, buffers: list[cl.Buffer], dtype: np.dtype, m: int, n: int, k: int
    ) -> list[cl.Event]:
        kernel, (a, b, c) = self._kernel(dtype), buffers
        layouts = {"left": Layout(1, m, k, True), "right": Layout(1, n, k, False)}
        left, right = (
            Panel(self._buffer(side, kernel.panel_bytes(layout)), layout)
            for side, layout in layouts.items()
        )
        multiply = kernel.multiply(left, right, Target(c))
        launches = *kernel.prepare(a, left), *kernel.prepare(b, right), *multiply
        return [launch(self._queue, ()) for launch in launches]


@functools.cache
def _program(context: cl.Context, dtype: np.dtype, edge: int) -> cl.Program:
    real = "double" if dtype == np.float64 else "float"
    source = f"#define REAL {real}\n#define EDGE {edge}\n{_SOURCE.read_text()}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA's log is never empty
        return cl.Program(context, source).build()
