"""Trying a built kernel on its device: is it right, and how fast is it?"""

from __future__ import annotations

import statistics
from itertools import product

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.contract import Kernel, Layout, Panel
from hetmm.engines.opencl.kernels.widths import variants
from hetmm.errors import EngineFault
from hetmm.host.extent import Extent

# The first product spans several work-groups each way and goes round the deepest pipeline. The
# second is a stack, and so shallow that a lost slice cannot hide among the roundings.
_CHECKED_PRODUCTS = (
    (Layout(1, 131, 195, rows_first=True), Layout(1, 260, 195, rows_first=False)),
    (Layout(3, 21, 3, rows_first=False), Layout(3, 19, 3, rows_first=True)),
)
_TOLERANCE = 12
"""In units of eps·|A||B|. Losing a third slice costs up to 64."""


def self_check(queue: cl.CommandQueue, kernel: Kernel, dtype: np.dtype) -> None:
    """Raise `EngineFault` unless the kernel gets a few small, awkward products right."""
    random = np.random.default_rng(0)
    for variant, layouts in product(variants(kernel), _CHECKED_PRODUCTS):
        a, b = (_random_blocks(random, layout, dtype) for layout in layouts)
        try:
            doubled = _product_twice(queue, variant, (a, b), layouts)
        except cl.Error as error:
            raise EngineFault(f"kernel {kernel.name} failed its self-check: {error}") from error

        a, b = a.astype(np.float64), b.astype(np.float64).swapaxes(1, 2)
        worst = np.max(abs(doubled / 2 - a @ b) / (abs(a) @ abs(b))) / np.finfo(dtype).eps
        if not worst <= _TOLERANCE:
            raise EngineFault(
                f"kernel {kernel.name} failed its self-check: the error of a {a.shape} by "
                f"{b.shape} product is {worst:.3g} times eps·|A||B|"
            )


def measure(
    queue: cl.CommandQueue, kernel: Kernel, dtype: np.dtype, n: int, launches: int = 2
) -> float:
    """The seconds of the last of some n × n × n multiplies. The queue must have profiling on.

    A card that is limited by power shows its lasting rate only after many launches.
    """
    layout = Layout(1, n, n, rows_first=True)
    blocks = _random_blocks(np.random.default_rng(0), layout, dtype)
    panel = _prepared(queue, kernel, blocks, layout)
    tile = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, blocks.nbytes)
    events = [
        kernel.multiply(queue, panel, panel, tile, (), accumulate=False, upper=False)
        for _ in range(launches)
    ]
    _wait(kernel, events)
    last = events[-max(2, launches // 4) :]
    return 1e-9 * statistics.median_low(event.profile.end - event.profile.start for event in last)


def _random_blocks(random: np.random.Generator, layout: Layout, dtype: np.dtype) -> np.ndarray:
    """Entries of either sign and full precision, with magnitudes from 0.5 to 1."""
    blocks = random.random((layout.count, layout.rows, layout.depth), dtype)
    blocks -= blocks < 0.5
    return blocks


def _prepared(queue: cl.CommandQueue, kernel: Kernel, blocks: np.ndarray, layout: Layout) -> Panel:
    stored = np.ascontiguousarray(blocks if layout.rows_first else blocks.swapaxes(1, 2))
    upload = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=stored)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, kernel.panel_bytes(layout))
    panel = Panel(buffer, layout, Extent(0.5, 1.0))
    _wait(kernel, kernel.prepare(queue, upload, panel, ()))
    return panel


def _product_twice(
    queue: cl.CommandQueue,
    kernel: Kernel,
    operands: tuple[np.ndarray, np.ndarray],
    layouts: tuple[Layout, Layout],
) -> np.ndarray:
    """Store the product over a tile of NaN, then add it again."""
    left, right = (_prepared(queue, kernel, *each) for each in zip(operands, layouts, strict=True))
    shape = left.layout.count, left.real_rows, right.real_rows
    result = np.full(shape, np.nan, operands[0].dtype)
    tile = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=result)
    stored = kernel.multiply(queue, left, right, tile, (), accumulate=False, upper=False)
    added = kernel.multiply(queue, left, right, tile, [stored], accumulate=True, upper=False)
    _wait(kernel, [stored, added])
    cl.enqueue_copy(queue, result, tile)
    return result


def _wait(kernel: Kernel, events: list[cl.Event]) -> None:
    cl.wait_for_events(events)
    if status := min(event.command_execution_status for event in events):
        raise EngineFault(f"kernel {kernel.name} ended with status {status}")
