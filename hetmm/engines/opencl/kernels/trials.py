"""Trying a built kernel on its device: is it right, and how fast is it?"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterable, Mapping
from itertools import product

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.clock import tick_seconds
from hetmm.engines.opencl.commands import faults, wait
from hetmm.engines.opencl.kernels.building import REPORTED_SHARED_KIB, build
from hetmm.engines.opencl.kernels.guarded import Guarded
from hetmm.engines.opencl.kernels.multiply import Kernel, Layout, Panel, Target
from hetmm.engines.opencl.kernels.programs import Launch
from hetmm.errors import EngineFault
from hetmm.host.threads import Lock
from hetmm.profiles.kernels import Extent

# The first product spans several work-groups each way and goes round the deepest pipeline. The
# second is a stack, and so shallow that a lost slice cannot hide among the roundings, and that the
# device's guard must refuse it.
_CHECKED_PRODUCTS = (
    (Layout(1, 131, 195, rows_first=True), Layout(1, 260, 195, rows_first=False)),
    (Layout(3, 21, 3, rows_first=False), Layout(3, 19, 3, rows_first=True)),
)
_TOLERANCE = 12
"""In units of eps·|A||B|. Losing a third slice costs up to 64."""

_START, _END = cl.profiling_info.START, cl.profiling_info.END

_NOISE_ENTRIES = 16381  # a prime, so that the rows of a timed block differ

# CPU devices share one compiler, one cache of loaded code and the cores, so they start in turn.
_CPU_COMPILER = Lock()


def compiling(device: cl.Device) -> contextlib.AbstractContextManager[object]:
    """Wraps a build and its first launches."""
    return _CPU_COMPILER if device.type & cl.device_type.CPU else contextlib.nullcontext()


def checked(
    queue: cl.CommandQueue,
    name: str,
    real: np.dtype,
    parameters: Mapping[str, int] | None = None,
    reserve: Kernel | None = None,
    shared_kib: int | None = None,
) -> Kernel:
    """Build a kernel. Raises `EngineFault` unless it passes its self-check."""
    try:
        with faults(), compiling(queue.device):
            kernel = build(queue.context, name, real, parameters, reserve, shared_kib)
            self_check(queue, kernel)
    except ValueError as error:
        raise EngineFault(f"its profile does not suit it: {error}") from error
    except EngineFault:
        if shared_kib or not name.startswith("mma"):
            raise
        # Some drivers refuse more shared memory than they report.
        return checked(queue, name, real, parameters, reserve, REPORTED_SHARED_KIB)
    return kernel


def self_check(queue: cl.CommandQueue, kernel: Kernel) -> None:
    """Raise `EngineFault` unless the kernel gets a few small, awkward products right."""
    random, failed = np.random.default_rng(0), f"kernel {kernel.name} failed its self-check"
    for variant, layouts in product(kernel.widths(), _CHECKED_PRODUCTS):
        a, b = (_random_blocks(random, layout, kernel) for layout in layouts)
        try:
            doubled = _product_twice(queue, variant, (a, b), layouts)
            refusals = variant.refusals(queue) if isinstance(variant, Guarded) else None
        except (cl.Error, EngineFault) as error:
            raise EngineFault(f"{failed}: {error}") from error
        if refusals not in (None, 2 * (layouts is _CHECKED_PRODUCTS[1])):
            raise EngineFault(f"{failed}: its guard misjudged blocks of {a.shape} and {b.shape}")

        if a.dtype.kind == "i":
            if not np.array_equal(doubled, 2 * (a @ b.swapaxes(1, 2))):
                raise EngineFault(f"{failed}: blocks of {a.shape} and {b.shape} gave wrong sums")
            continue
        a, b = a.astype(np.float64), b.astype(np.float64).swapaxes(1, 2)
        worst = np.max(abs(doubled / 2 - a @ b) / (abs(a) @ abs(b))) / np.finfo(kernel.real).eps
        if not worst <= _TOLERANCE:
            raise EngineFault(
                f"{failed}: the error of a {a.shape} by {b.shape} product is {worst:.3g} times "
                "eps·|A||B|"
            )


def measure(queue: cl.CommandQueue, kernel: Kernel, n: int, launches: int = 2) -> float:
    """The seconds of the last of some n³ multiplies. The queue must have profiling on.

    A card that is limited by power shows its lasting rate only after many launches.
    """
    noise = _random_blocks(np.random.default_rng(0), Layout(1, 1, _NOISE_ENTRIES, True), kernel, 8)
    with faults():
        tile = _filled(queue, noise.ravel(), n * n)  # it is the block first
        panel = _panel(queue, kernel, tile, Layout(1, n, n, rows_first=True), noise)
        each = kernel.multiply(panel, panel, Target(tile, scratch=scratch(queue, kernel, 1, n, n)))
        tick, start = tick_seconds(queue), time.perf_counter()
        events = run(queue, each * launches)
        on_host = (time.perf_counter() - start) / launches
        if isinstance(kernel, Guarded):
            kernel.refusals(queue)
        spans = zip(events[:: len(each)], events[len(each) - 1 :: len(each)], strict=True)
        times = [
            last.get_profiling_info(_END) - first.get_profiling_info(_START)
            for first, last in spans
        ]
    return float(tick * statistics.median_low(times[-max(2, launches // 4) :])) or on_host


def measuring_bytes(kernel: Kernel, n: int) -> int:
    """What `measure` takes of the device's memory."""
    row, real_bytes = kernel.row, kernel.real.itemsize
    return n * n * real_bytes + row.panel_bytes(real_bytes, n, n) + row.scratch_bytes(n, n)


def scratch(
    queue: cl.CommandQueue, kernel: Kernel, items: int, rows: int, columns: int
) -> cl.Buffer | None:
    size = items * kernel.row.scratch_bytes(rows, columns)
    return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) if size else None


def _random_blocks(
    random: np.random.Generator, layout: Layout, kernel: Kernel, whole_bits: int | None = None
) -> np.ndarray:
    """Of either sign, with all the bits that the kernel keeps. Floats are from 0.5 to 1 in size."""
    shape, real = (layout.items, layout.rows, layout.depth), kernel.real
    if real.kind == "i":
        limit = 2 ** ((whole_bits or 8 * real.itemsize) - 1)
        return random.integers(-limit, limit, shape, real)
    blocks = random.random(shape, real)
    blocks -= blocks < 0.5
    return blocks if real.name in kernel.row.dtypes else np.round(blocks * 256) / 256


def _prepared(queue: cl.CommandQueue, kernel: Kernel, blocks: np.ndarray, layout: Layout) -> Panel:
    stored = np.ascontiguousarray(blocks if layout.rows_first else blocks.swapaxes(1, 2))
    upload = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=stored)
    return _panel(queue, kernel, upload, layout, blocks)


def _filled(queue: cl.CommandQueue, pattern: np.ndarray, entries: int) -> cl.Buffer:
    """The device repeats the pattern, in far less time than the host would take to make it all."""
    pattern, size = pattern[:entries], entries * pattern.itemsize
    buffer, done = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size), pattern.nbytes
    cl.enqueue_copy(queue, buffer, pattern)
    while done < size:
        cl.enqueue_copy(queue, buffer, buffer, byte_count=min(done, size - done), dst_offset=done)
        done *= 2
    return buffer


def _panel(
    queue: cl.CommandQueue, kernel: Kernel, upload: cl.Buffer, layout: Layout, values: np.ndarray
) -> Panel:
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, kernel.panel_bytes(layout))
    largest = max(values.max(), ~values.min()) if values.dtype.kind == "i" else 1.0
    panel = Panel(buffer, layout, kernel.guard.shift(Extent(0.5, float(largest))) or 0)
    run(queue, kernel.prepare(upload, panel))
    return panel


def _product_twice(
    queue: cl.CommandQueue,
    kernel: Kernel,
    operands: tuple[np.ndarray, np.ndarray],
    layouts: tuple[Layout, Layout],
) -> np.ndarray:
    """Store the product over a tile of NaN, or of -1, then add it again."""
    left, right = (_prepared(queue, kernel, *each) for each in zip(operands, layouts, strict=True))
    shape = left.layout.items, left.layout.rows, right.layout.rows
    result = np.full(shape, -1, f"i{kernel.real.itemsize}").view(kernel.real)
    tile = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=result)
    room = scratch(queue, kernel, *shape)
    for accumulate in False, True:
        run(queue, kernel.multiply(left, right, Target(tile, accumulate, scratch=room)))
    cl.enqueue_copy(queue, result, tile)
    return result


def run(queue: cl.CommandQueue, launches: Iterable[Launch]) -> list[cl.Event]:
    """Enqueue them in order, and raise unless all succeed."""
    events = [launch(queue, ()) for launch in launches]
    for event in events:
        wait(event)
    return events
