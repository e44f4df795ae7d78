"""Fits an engine's share of a product into its memory.

If the blocks that later tiles need can all stay on a device, it finishes one tile at a time.
Otherwise a *group* of tiles stays while panels stream past, one step of k at a time, so that
each panel serves a whole row or column of the group.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from hetmm.planning import winograd
from hetmm.planning.machine import Accelerator
from hetmm.planning.shapes import Problem, TileShape, largest_piece, pieces_under
from hetmm.profiles.kernels import KERNELS, PORTABLE, STRIP
from hetmm.profiles.schema import KernelProfile

UPLOAD_BUFFERS = 3
"""Blocks that may be on their way to becoming panels."""

LAUNCHES_AT_ONCE = 2
"""Tiles take turns on so many queues, so that one's first work-groups fill in behind another's."""

INTEGER_SCRATCH_BYTES = 16
"""What BLAS needs for each entry of an integer block or tile: a part of it, in two types."""

_LARGEST_BLOCK_BYTES = 128 << 20
_LONGEST_LAUNCH_SECONDS = 0.05  # keeps a display responsive, and Ctrl-C prompt
# At the portable kernel's rate, which is the worst that a guard can send blocks to. Windows resets
# a display's card after 2 s, and two launches may share it.
_WATCHDOG_SECONDS = 0.5
_MOST_SPARE_TILES = 11
_GROUP_SHARES = (0.65, 0.55, 0.45, 0.3, 0.0)  # of the memory, in the order tried


@dataclass(frozen=True)
class Blocking:
    """How one engine works through its tiles."""

    kernel: str
    shape: TileShape
    depth: int
    """The longest step of k."""
    memory_bytes: int
    levels: int = 0
    """Of Winograd's recursion within each step."""
    group: tuple[int, int] | None = None
    """Rows and columns of tiles that stay while panels stream. None: the panels stay."""
    spare_tiles: int = 0
    """Tiles that may wait for download while the next are computed."""
    call_terms: float = math.inf
    """On BLAS, the multiply-adds in one call within Winograd's recursion."""


class Epilogue(NamedTuple):
    """A pass from one of a tile's buffers to another, after its last step."""

    kind: str
    source: str
    target: str
    level: int = 0
    """The target's level of Winograd's recursion."""


def sums_at(level: int) -> str:
    """The name of the buffer in which products are summed at a level of Winograd's recursion."""
    return f"sums {level}"


@dataclass(frozen=True)
class Footprint:
    """A device's buffers under a blocking."""

    upload_bytes: int
    operands_bytes: tuple[int, ...]
    """A block's operands at each of Winograd's levels."""
    left_bytes: int
    right_bytes: int
    tile_buffers: dict[str, int]
    """The bytes of each, by name. The last holds the result."""
    epilogues: tuple[Epilogue, ...]
    scratch_bytes: int
    """For one launch, if the kernel needs any."""

    @property
    def tile_bytes(self) -> int:
        return sum(self.tile_buffers.values())

    @property
    def largest_bytes(self) -> int:
        blocks = self.upload_bytes, self.left_bytes, self.right_bytes, self.scratch_bytes
        return max(*blocks, *self.operands_bytes, *self.tile_buffers.values())

    def total(self, tiles: int, left_panels: int, right_panels: int) -> int:
        panels = left_panels * self.left_bytes + right_panels * self.right_bytes
        scratch = UPLOAD_BUFFERS * self.upload_bytes + sum(self.operands_bytes)
        scratch += LAUNCHES_AT_ONCE * self.scratch_bytes
        return tiles * self.tile_bytes + panels + scratch


_Steps = Callable[[], Iterator[tuple[Blocking, Footprint]]]


def footprint(problem: Problem, blocking: Blocking) -> Footprint:
    shape, reals, real_bytes = blocking.shape, problem.reals, problem.real_bytes
    row = KERNELS[blocking.kernel]
    sides = (problem.left, shape.rows), (problem.right, shape.columns)
    widths = [problem.bytes_of(problem.travels_as(side, blocking.levels)) for side, _ in sides]
    blocks, panels, buffers, epilogues = [], [], {}, []
    for level in reversed(range(blocking.levels + 1)):
        depth = winograd.halved(blocking.depth, level)
        left, right = halves = [
            (7**level * (shape.count if side.stacked else 1), winograd.halved(rows, level))
            for side, rows in sides
        ]
        blocks.append(max(math.prod(left) * widths[0], math.prod(right) * widths[1]) * depth)
        count, rows, columns = 7**level * shape.count, left[1] * reals, right[1] * reals
        buffers[sums_at(level)] = count * rows * columns * real_bytes
        if level == blocking.levels:
            panels = [n * row.panel_bytes(real_bytes, x * reals, depth) for n, x in halves]
            scratch = count * row.scratch_bytes(rows, columns)
        else:
            epilogues.append(Epilogue("combine", sums_at(level + 1), sums_at(level), level))
    if problem.symmetric:  # one panel may serve on both sides
        panels = [max(panels)] * 2
    if (result_bytes := problem.bytes_of(problem.result_dtype)) != real_bytes:
        buffers["result"] = shape.entries * result_bytes
        epilogues.append(Epilogue("fold" if reals > 1 else "narrow", sums_at(0), "result"))
    (upload, *operands), (left_bytes, right_bytes) = reversed(blocks), panels
    return Footprint(
        upload, tuple(operands), left_bytes, right_bytes, buffers, tuple(epilogues), scratch
    )


def fits(
    problem: Problem, engine: Accelerator, shape: TileShape, grid: tuple[int, int], inner: int
) -> Iterator[Blocking]:
    """Blockings for a `grid` of tiles and leaves `inner` deep: the fastest kernel's that fits.

    A kernel with the device's guard costs more to launch, so its reserve's follows as a rival.
    """
    levels = min(problem.levels, winograd.MOST_DEVICE_LEVELS)
    levels = winograd.usable_levels(levels, shape.rows, shape.columns, inner)
    rival = None
    for kernel in engine.kernels(problem):
        if rival not in (None, kernel.name):
            continue
        deepest = Blocking(kernel.name, shape, inner, engine.memory_bytes, levels)
        steps = functools.partial(_steps, problem, engine, kernel, deepest)
        if blocking := _holding_panels(problem, steps, grid) or _holding_tiles(steps, grid):
            yield blocking
            if not (witness := KERNELS[kernel.name].witness):
                return
            rival = witness.reserve


def _holding_panels(problem: Problem, steps: _Steps, grid: tuple[int, int]) -> Blocking | None:
    """Tiles are taken in growing squares, so two bands of panels are live for each row of the
    largest square, and one more is on its way.
    """
    for blocking, sizes in itertools.islice(steps(), 1):
        per_band = math.ceil(problem.k / blocking.depth) + 1
        left, right = (per_band * min(bands, min(grid) + 1) for bands in grid)
        spare = (blocking.memory_bytes - sizes.total(1, left, right)) // sizes.tile_bytes
        if spare >= 1:
            return replace(blocking, spare_tiles=min(spare, _MOST_SPARE_TILES))
    return None


def _holding_tiles(steps: _Steps, grid: tuple[int, int]) -> Blocking | None:
    """Traffic falls with the group's edge, so the group comes first and depth takes the rest."""
    choices = list(steps())
    if not choices:
        return None
    first, first_sizes = choices[0]
    # Another kernel's padding may leave too little room for a group. The portable one then does.
    for share in _GROUP_SHARES if first.kernel == PORTABLE else _GROUP_SHARES[:3]:
        tiles = max(1, int(share * first.memory_bytes / first_sizes.tile_bytes))
        rows, columns = _group(tiles, first.shape, grid)
        for blocking, sizes in choices:
            room = blocking.memory_bytes - sizes.total(rows * columns, 2 * rows, 2 * columns)
            if room >= 0:
                spare = min(room // sizes.tile_bytes, _MOST_SPARE_TILES)
                return replace(blocking, group=(rows, columns), spare_tiles=spare)
    return None


def _group(tiles: int, shape: TileShape, grid: tuple[int, int]) -> tuple[int, int]:
    """The group of at most `tiles` that uploads least, no larger than the even cuts need."""

    def passes(rows: int) -> tuple[int, int]:
        return math.ceil(grid[0] / rows), math.ceil(grid[1] / (tiles // rows))

    def traffic(rows: int) -> int:
        down, across = passes(rows)
        return across * grid[0] * shape.rows + down * grid[1] * shape.columns

    down, across = passes(min(range(1, min(tiles, grid[0]) + 1), key=traffic))
    return math.ceil(grid[0] / down), math.ceil(grid[1] / across)


def _steps(
    problem: Problem, engine: Accelerator, kernel: KernelProfile, deepest: Blocking
) -> Iterator[tuple[Blocking, Footprint]]:
    """The lengths of step that the device's buffers and the launch time allow, longest first."""
    shape, inner = deepest.shape, deepest.depth
    entries = shape.entries
    if steady := problem.left.steady or problem.right.steady:
        entries = shape.count * max(shape.rows, shape.columns) ** 2
    tile_seconds = entries * problem.flops_per_term / kernel.rates[-1].flops_per_second
    longest = _LONGEST_LAUNCH_SECONDS * (5 if problem.fewest_launches else 1)
    slowest = engine.kernels(problem)[-1].rates[-1].flops_per_second
    safe_depth = _WATCHDOG_SECONDS * slowest / (entries * problem.flops_per_term)
    if safe_depth < min(inner, 128) and entries > 128**2 and not steady:
        return  # smaller tiles serve better than such short steps
    row = KERNELS[kernel.name]
    limit, last = row.longest_step, 0
    # A kernel that rebuilds its tile after each step needs long ones.
    block_bytes = _LARGEST_BLOCK_BYTES * (4 if row.format.scratch_bytes else 1) * 9 // 8
    while limit >= STRIP:
        # A step may pass the limit a little, rather than leave a sliver of k for another launch.
        depth = largest_piece(inner, pieces_under(inner, limit + limit // 16))
        limit //= 2
        if depth == last or (depth > 128 and depth * tile_seconds > longest):
            continue
        if depth > safe_depth and limit >= STRIP:  # the shortest step is always allowed
            continue
        blocking, last = replace(deepest, depth=depth), depth
        sizes = footprint(problem, blocking)
        small = depth <= 128 or sizes.upload_bytes <= block_bytes
        if small and sizes.largest_bytes <= engine.profile.max_buffer_bytes:
            yield blocking, sizes


def fit_blas(
    problem: Problem, memory_bytes: int, shape: TileShape, depth: int, accumulates: bool
) -> Blocking | None:
    """The blocking for BLAS with steps of at most `depth`, or None if its scratch cannot fit."""
    rows, columns = shape.rows, shape.columns
    levels = winograd.usable_levels(problem.levels, rows, columns, depth)
    while depth >= max(1, min(problem.k, rows, columns, 256) // 2):
        entries = winograd.host_scratch_entries(rows, columns, depth, levels)
        if not (problem.suits_blas and (accumulates or depth >= problem.k)):
            entries += 2 * shape.entries  # the sum, and a term of it
        if not problem.suits_blas:  # each block as it is read, and as it is converted
            entries += 2 * shape.count * (rows + columns) * depth
        size_bytes = entries * problem.itemsize
        if problem.real_dtype and not problem.floating:
            size_bytes += (
                INTEGER_SCRATCH_BYTES * shape.count * (rows * columns + (rows + columns) * depth)
            )
        if size_bytes <= memory_bytes:
            return Blocking("blas", shape, depth, memory_bytes, levels)
        depth = depth * 3 // 4
    return None
