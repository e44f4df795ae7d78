"""The cost model: how long engines take over a product, cut a given way.

A device is a pipeline of three stages: upload, multiply, download. It runs at the pace of the
slowest stage, plus the time to fill and to drain. All devices pack through the host's one memory.
The threads that feed and drain a device take turns in Python, so their calls add up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hetmm.planning import formats, winograd
from hetmm.planning.blocking import Blocking
from hetmm.planning.machine import Accelerator
from hetmm.planning.profiles import HostProfile, rate_at
from hetmm.planning.shapes import Problem, Side, TileShape

BLAS_SHARE_OF_CORES = 0.75
"""What BLAS may use while devices run. The other cores pack."""

_PLAIN_LOOP_FLOPS_PER_SECOND = 5e8  # NumPy's own loops, for types that BLAS lacks
_BLAS_CALL_SECONDS = 1e-4
_FLOPS_PER_BYTE = 20  # of a device's float32 rate to its memory's: 10 to 40 on most

# Fitted to about a hundred shapes and tilings on H200s, with hosts of several speeds.
_CALLS_PER_BLOCK = 3  # the host's work, counted in launches
_CALLS_PER_TILE = 3
_CALLS_BESIDE_PACKING = 0.75  # the part that is hidden, since packing runs a chunk ahead
_LINE_START_BYTES = 256  # what could have been copied in the time that a new line costs


@dataclass(frozen=True)
class Share:
    """An engine's part of a product: `stacks` grids of `down` × `across` tiles, `k` deep.

    The grids are items of the stack, or parts of k.
    """

    stacks: float
    down: float
    across: float
    k: float

    @classmethod
    def of(cls, problem: Problem, shape: TileShape, fraction: float, parts: int) -> Share:
        """A compact `fraction` of the work: of the stack, else of k if it is split, else of C."""
        stacks = math.ceil(problem.count / shape.count)
        down, across = math.ceil(problem.m / shape.rows), math.ceil(problem.n / shape.columns)
        if stacks * fraction >= 1:
            return cls(stacks * fraction, down, across, problem.k)
        if parts > 1:
            return cls(max(1.0, parts * fraction), down, across, problem.k / parts)
        tiles = max(1.0, stacks * down * across * fraction)
        rows = min(down, max(math.sqrt(tiles), tiles / across))
        return cls(1, rows, tiles / rows, problem.k)

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.down), math.ceil(self.across)


@dataclass(frozen=True)
class Cost:
    """One engine's part in a product."""

    seconds: float
    tile_seconds: float
    """The pace of its tiles."""
    host_bytes: float = 0.0
    """What the host copies for it, or could have copied in the time that it takes of the cores."""
    idle_seconds: float = 0.0
    """When the host copies nothing: at the start, at the finish, and between tiles."""


def blas_rate(host: HostProfile, problem: Problem, size: float) -> float:
    if problem.real_dtype is None:
        return _PLAIN_LOOP_FLOPS_PER_SECOND
    return rate_at(getattr(host, f"{problem.real_dtype}_blas"), size)


def on_blas(host: HostProfile, problem: Problem, blocking: Blocking) -> Cost:
    rows, columns = blocking.shape.rows, blocking.shape.columns
    tiles = max(1.0, problem.count * problem.m * problem.n / blocking.shape.entries)
    depth, levels = min(blocking.depth, problem.k), blocking.levels
    rate = blas_rate(host, problem, (rows * columns * depth) ** (1 / 3) / 2**levels)
    seconds = problem.flops * winograd.work_fraction(levels) / rate
    seconds += (tiles * 7**levels - 1) * _BLAS_CALL_SECONDS
    # The rates are those of cubes. A flatter product has more entries to move than its cube.
    m, n, k = problem.m, problem.n, problem.k
    extra = problem.count * (m * k + k * n + m * n - 3 * (m * n * k) ** (2 / 3))
    extra += (
        3 * tiles * problem.k / depth * winograd.host_summed_entries(rows, columns, depth, levels)
    )
    seconds += extra * problem.itemsize / (2 * host.packing_bytes_per_second)
    return Cost(seconds, seconds / tiles)


def beside_devices(
    host: HostProfile, problem: Problem, blocking: Blocking, fraction: float
) -> Cost:
    """The cost of a fraction of the work on BLAS. Its cores are lost to packing meanwhile."""
    alone = on_blas(host, problem, blocking)
    return Cost(
        alone.seconds * fraction / BLAS_SHARE_OF_CORES,
        alone.tile_seconds / BLAS_SHARE_OF_CORES,
        alone.seconds * fraction * host.packing_bytes_per_second,
    )


def on_device(
    host: HostProfile, problem: Problem, engine: Accelerator, blocking: Blocking, share: Share
) -> Cost:
    link, packing = engine.profile.link, host.packing_bytes_per_second
    tiles = share.stacks * share.down * share.across
    if problem.symmetric:
        tiles = (tiles + share.stacks * min(share.down, share.across)) / 2
    launches = tiles * math.ceil(share.k / blocking.depth)
    blocks, up_bytes = _uploads(problem, blocking, share)
    down_bytes = tiles * blocking.shape.entries * problem.itemsize

    # Copying is slower over short lines, which a narrow tile cuts out of B and of C.
    if blocking.shape.columns < problem.n:
        packing /= 1 + _LINE_START_BYTES / (blocking.shape.columns * problem.itemsize)
    feeding_calls = (blocks * _CALLS_PER_BLOCK + launches) * link.launch_seconds
    draining_calls = tiles * _CALLS_PER_TILE * link.launch_seconds
    feeding = feeding_calls + max(0, up_bytes / packing - feeding_calls * _CALLS_BESIDE_PACKING)
    draining = draining_calls + down_bytes / packing
    upload = max(feeding, up_bytes / link.upload_bytes_per_second)
    download = max(draining, down_bytes / link.download_bytes_per_second)
    compute = tiles * share.k * _seconds_per_k(problem, engine, blocking, min(tiles, 2))
    passed_bytes = up_bytes + (down_bytes if blocking.levels else 0)
    compute += passed_bytes * _seconds_per_byte(problem, engine, blocking.levels)

    # The first two blocks, the last launch and the last tile overlap with nothing.
    first = upload * min(1.0, 2 / max(blocks, 1))
    ends = link.call_seconds + compute / launches + download / tiles
    download *= 1 - 1 / tiles
    if blocking.group:
        # A group's tiles all finish in its last step. Those with no spare buffer hold up the next.
        group = math.prod(blocking.group)
        stalled = max(1 - blocking.spare_tiles / group, min(1.0, group / tiles))
        middle = max(upload, first + compute, download) + download * stalled
    else:
        pace = max(compute, download)
        edge = min(share.down, share.across)
        middle = max(
            pace + max(first, _fill(upload, pace, share)), upload + pace * (edge - 1) / tiles
        )
    seconds = ends + max(middle, feeding_calls + draining)
    host_bytes = (up_bytes + down_bytes) * host.packing_bytes_per_second / packing
    idle = link.call_seconds + draining_calls + compute / launches / tiles
    return Cost(seconds, max(upload, compute, download) / tiles, host_bytes, idle)


def together(host: HostProfile, costs: Sequence[Cost]) -> float:
    """The time of engines that run at once."""
    copying = sum(cost.host_bytes for cost in costs) / host.packing_bytes_per_second
    seconds = max(max(cost.seconds, copying + cost.idle_seconds) for cost in costs)
    if len(costs) > 1:  # they cannot finish closer together than their tiles allow
        paces = [cost.tile_seconds for cost in costs]
        seconds += min(paces) + max(paces) / 2
    return seconds


def _fill(upload: float, pace: float, share: Share) -> float:
    """How long the later stages starve: a fraction x of a square's blocks feeds x² of its tiles."""
    edge = min(share.down, share.across)
    upload *= 2 * edge / (share.down + share.across) / share.stacks
    pace *= edge / max(share.down, share.across) / share.stacks
    worst = min(1.0, upload / (2 * pace))
    return upload * worst - pace * worst**2


def _uploads(problem: Problem, blocking: Blocking, share: Share) -> tuple[float, float]:
    """The number of blocks that go up, and their bytes."""
    shape, (down, across) = blocking.shape, blocking.group or share.grid

    def side(operand: Side, strips: float, rows: int, passes: int) -> tuple[float, float]:
        if operand.stacked or problem.count == 1:
            strips, rows = strips * share.stacks, rows * shape.count
        size = strips * rows * share.k * problem.itemsize
        if operand.kept:  # what fits beside the tiles is there already
            passes_left = passes * max(0.0, 1 - blocking.memory_bytes / 2 / size)
            return strips * passes_left, size * passes_left
        return strips * passes, size * passes

    left = side(problem.left, share.down, shape.rows, math.ceil(share.across / across))
    right = side(problem.right, share.across, shape.columns, math.ceil(share.down / down))
    strips, size = (
        max(left, right) if problem.symmetric else map(sum, zip(left, right, strict=True))
    )
    return strips * math.ceil(share.k / blocking.depth), size


def _seconds_per_k(
    problem: Problem, engine: Accelerator, blocking: Blocking, at_once: float
) -> float:
    """The kernel's time for one tile, over the tile's depth, with so many tiles running at once."""
    kernel = next(each for each in engine.kernels(problem) if each.name == blocking.kernel)
    edge = formats.STRIP if engine.profile.kind == "cpu" else formats.SLAB_ROWS
    shape, levels = blocking.shape, blocking.levels
    rows, columns = (
        formats.round_up(winograd.halved(x, levels) * problem.parts, edge)
        for x in (shape.rows, shape.columns)
    )
    entries, depth = (
        7**levels * shape.count * rows * columns,
        winograd.halved(blocking.depth, levels),
    )
    # A launch runs like the cube that has as many work-groups, or as much work if that is less.
    size = min(math.sqrt(entries * at_once), (entries * depth) ** (1 / 3))
    return 2 * entries / 2**levels / rate_at(kernel.rates, size)


def _seconds_per_byte(problem: Problem, engine: Accelerator, levels: int) -> float:
    """The device's passes over a block or a tile: each reads one form and writes the next."""
    portable = engine.kernels(replace(problem, dtype="float32"))[-1:] or engine.kernels(problem)
    bandwidth = portable[0].rates[-1].flops_per_second / _FLOPS_PER_BYTE
    passes = (
        sum((7 / 4) ** level * (1 + 7 / 4) for level in range(levels)) + 2.5 * (7 / 4) ** levels
    )
    return passes / bandwidth
