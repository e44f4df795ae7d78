"""Trying a built kernel on its device: is it right, and how fast is it?"""

from __future__ import annotations

import contextlib
import statistics
import threading
from collections.abc import Iterable, Mapping
from itertools import product

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.commands import faults, wait
from hetmm.engines.opencl.kernels.multiply import Kernel, Layout, Panel, build
from hetmm.engines.opencl.kernels.programs import Launch
from hetmm.errors import EngineFault, OutOfMemory

# The first product spans several work-groups each way and goes round the deepest pipeline. The
# second is a stack, and so shallow that a lost slice cannot hide among the roundings.
_CHECKED_PRODUCTS = (
    (Layout(1, 131, 195, rows_first=True), Layout(1, 260, 195, rows_first=False)),
    (Layout(3, 21, 3, rows_first=False), Layout(3, 19, 3, rows_first=True)),
)
_TOLERANCE = 12
"""In units of eps·|A||B|. Losing a third slice costs up to 64."""

_TRIAL_SIZE = 2048  # enough work-groups to fill a large GPU
_WORTHWHILE = 0.9  # of the fallback's time: near a tie, the choice should not flip

# CPU devices share one compiler, one cache of loaded code and the cores, so they start in turn.
_CPU_COMPILER = threading.Lock()


def checked(
    queue: cl.CommandQueue, name: str, real: np.dtype, parameters: Mapping[str, int] | None = None
) -> Kernel:
    """Build a kernel. Raises `EngineFault` unless it passes its self-check."""
    on_cpu = queue.device.type & cl.device_type.CPU
    with faults(), _CPU_COMPILER if on_cpu else contextlib.nullcontext():
        try:
            kernel = build(queue.context, name, real, parameters)
        except ValueError as error:
            raise EngineFault(f"its profile does not suit it: {error}") from error
        self_check(queue, kernel, real)
    return kernel


def outruns(queue: cl.CommandQueue, kernel: Kernel, fallback: Kernel, real: np.dtype) -> bool:
    """With no memory to spare for a trial, the planner's choice stands."""
    try:
        slow, fast = (measure(queue, each, real, _TRIAL_SIZE) for each in (fallback, kernel))
    except OutOfMemory:
        return True
    return fast < _WORTHWHILE * slow


def self_check(queue: cl.CommandQueue, kernel: Kernel, dtype: np.dtype) -> None:
    """Raise `EngineFault` unless the kernel gets a few small, awkward products right."""
    random = np.random.default_rng(0)
    for variant, layouts in product(kernel.widths(), _CHECKED_PRODUCTS):
        a, b = (_random_blocks(random, layout, dtype) for layout in layouts)
        try:
            doubled = _product_twice(queue, variant, (a, b), layouts)
        except (cl.Error, EngineFault) as error:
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
    with faults():
        panel = _prepared(queue, kernel, blocks, layout)
        tile = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, blocks.nbytes)
        launch = kernel.multiply(panel, panel, tile, accumulate=False, upper=False)
        events = run(queue, [launch] * launches)
        last = [x.profile.end - x.profile.start for x in events[-max(2, launches // 4) :]]
    return 1e-9 * max(statistics.median_low(last), 1)


def _random_blocks(random: np.random.Generator, layout: Layout, dtype: np.dtype) -> np.ndarray:
    """Entries of either sign and full precision, with magnitudes from 0.5 to 1."""
    blocks = random.random((layout.items, layout.rows, layout.depth), dtype)
    blocks -= blocks < 0.5
    return blocks


def _prepared(queue: cl.CommandQueue, kernel: Kernel, blocks: np.ndarray, layout: Layout) -> Panel:
    stored = np.ascontiguousarray(blocks if layout.rows_first else blocks.swapaxes(1, 2))
    upload = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=stored)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, kernel.panel_bytes(layout))
    panel = Panel(buffer, layout)
    run(queue, kernel.prepare(upload, panel))
    return panel


def _product_twice(
    queue: cl.CommandQueue,
    kernel: Kernel,
    operands: tuple[np.ndarray, np.ndarray],
    layouts: tuple[Layout, Layout],
) -> np.ndarray:
    """Store the product over a tile of NaN, then add it again."""
    left, right = (_prepared(queue, kernel, *each) for each in zip(operands, layouts, strict=True))
    shape = left.layout.items, left.layout.rows, right.layout.rows
    result = np.full(shape, np.nan, operands[0].dtype)
    tile = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=result)
    twice = (kernel.multiply(left, right, tile, accumulate=x, upper=False) for x in (False, True))
    run(queue, twice)
    cl.enqueue_copy(queue, result, tile)
    return result


def run(queue: cl.CommandQueue, launches: Iterable[Launch]) -> list[cl.Event]:
    """Enqueue them in order, and raise unless all succeed."""
    events = [launch(queue, ()) for launch in launches]
    for event in events:
        wait(event)
    return events
