"""Fits an engine's share of a product into its memory.

If the blocks that later tiles need can all stay on a device, it finishes one tile at a time.
Otherwise a *group* of tiles stays while panels stream past, one step of k at a time, so that
each panel serves a whole row or column of the group.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hetmm.planning import formats
from hetmm.planning.machine import Accelerator
from hetmm.planning.profiles import KernelProfile
from hetmm.planning.shapes import Problem, TileShape, largest_piece, pieces_under

UPLOAD_BUFFERS = 3
"""Blocks that may be on their way to becoming panels."""

_LARGEST_BLOCK_BYTES = 128 << 20
_DEEPEST_LAUNCH = 16384
_LONGEST_LAUNCH_SECONDS = 0.05  # keeps a display responsive, and Ctrl-C prompt
_MOST_SPARE_TILES = 7


@dataclass(frozen=True)
class Blocking:
    """How one engine works through its tiles."""

    kernel: str
    shape: TileShape
    depth: int
    """The longest step of k."""
    memory_bytes: int
    group: tuple[int, int] | None = None
    """Rows and columns of tiles that stay while panels stream. None: the panels stay."""
    spare_tiles: int = 0
    """Tiles that may wait for download while the next are computed."""


@dataclass(frozen=True)
class Footprint:
    """The sizes of a device's buffers under a blocking."""

    upload_bytes: int
    left_bytes: int
    right_bytes: int
    sum_bytes: int
    folded_bytes: int
    """A complex tile, which needs a buffer beside that of its four real sums."""

    @property
    def tile_bytes(self) -> int:
        return self.sum_bytes + self.folded_bytes

    def total(self, tiles: int, left_panels: int, right_panels: int) -> int:
        panels = left_panels * self.left_bytes + right_panels * self.right_bytes
        return tiles * self.tile_bytes + panels + UPLOAD_BUFFERS * self.upload_bytes


def footprint(problem: Problem, kernel: str, shape: TileShape, depth: int) -> Footprint:
    parts, real_bytes = problem.parts, problem.itemsize // problem.parts
    blocks = [
        (shape.count if side.stacked else 1, rows)
        for side, rows in ((problem.left, shape.rows), (problem.right, shape.columns))
    ]
    left, right = (
        count * formats.panel_bytes(kernel, real_bytes, rows * parts, depth)
        for count, rows in blocks
    )
    if problem.symmetric:  # one panel may serve on both sides
        left = right = max(left, right)
    upload = max(count * rows for count, rows in blocks) * depth * problem.itemsize
    tile = shape.entries * problem.itemsize
    return Footprint(upload, left, right, tile * parts, tile * (parts - 1))


def fit(
    problem: Problem, engine: Accelerator, shape: TileShape, grid: tuple[int, int], inner: int
) -> Blocking | None:
    """The best blocking for a `grid` of tiles and leaves `inner` deep, or None if nothing fits."""
    for kernel in engine.kernels(problem):
        depths = list(_depths(problem, engine, kernel, shape, inner))
        if depths and (blocking := _fit_kernel(problem, engine, kernel.name, shape, grid, depths)):
            return blocking
    return None


def _fit_kernel(
    problem: Problem,
    engine: Accelerator,
    kernel: str,
    shape: TileShape,
    grid: tuple[int, int],
    depths: list[int],
) -> Blocking | None:
    memory = engine.memory_bytes
    # Tiles are taken in growing squares, so two strips of panels are live for each row of the
    # largest square, and one more is on its way.
    sizes = footprint(problem, kernel, shape, depths[0])
    steps = math.ceil(problem.k / depths[0]) + 1
    left, right = (steps * min(strips, min(grid) + 1) for strips in grid)
    spare = (memory - sizes.total(1, left, right)) // sizes.tile_bytes
    if spare >= 1:
        return Blocking(kernel, shape, depths[0], memory, None, min(spare, _MOST_SPARE_TILES))

    # Traffic falls with the group's edge, so the group is served first and depth takes the rest.
    for share in (0.65, 0.55, 0.45, 0.3, 0.0):
        rows, columns = _group(max(1, int(share * memory / sizes.tile_bytes)), shape, grid)
        for depth in depths:
            sizes = footprint(problem, kernel, shape, depth)
            spare = (
                memory - sizes.total(rows * columns, 2 * rows, 2 * columns)
            ) // sizes.tile_bytes
            if spare >= 0:
                spare = min(spare, _MOST_SPARE_TILES)
                return Blocking(kernel, shape, depth, memory, (rows, columns), spare)
        if kernel != formats.PORTABLE and share < 0.5:
            break  # its padding would leave too little room for the group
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


def _depths(
    problem: Problem, engine: Accelerator, kernel: KernelProfile, shape: TileShape, inner: int
) -> Iterator[int]:
    """The lengths of step that the device's buffers and the launch time allow, longest first."""
    entries = shape.entries
    if problem.left.kept or problem.right.kept:  # their steps must not depend on what they meet
        entries = shape.count * max(shape.rows, shape.columns) ** 2
    tile_seconds = entries * problem.flops_per_term / kernel.rates[-1].flops_per_second
    limit, last = _DEEPEST_LAUNCH, 0
    while limit >= formats.STRIP:
        # A step may pass the limit a little, rather than leave a sliver of k for another launch.
        depth = largest_piece(inner, pieces_under(inner, limit + limit // 16))
        limit //= 2
        if depth == last:
            continue
        sizes, last = footprint(problem, kernel.name, shape, depth), depth
        largest = max(sizes.upload_bytes, sizes.left_bytes, sizes.right_bytes, sizes.sum_bytes)
        brief = depth * tile_seconds <= _LONGEST_LAUNCH_SECONDS
        small = sizes.upload_bytes <= _LARGEST_BLOCK_BYTES * 9 // 8
        if largest <= engine.profile.max_buffer_bytes and (depth <= 128 or (brief and small)):
            yield depth


def fit_blas(problem: Problem, memory_bytes: int, shape: TileShape, depth: int) -> Blocking | None:
    """The blocking for BLAS with steps of at most `depth`, or None if its scratch cannot fit."""
    if not (problem.in_place and depth >= problem.k):
        # Two tiles, the sum and a term; and two copies of each block, as read and as converted.
        room = memory_bytes // problem.itemsize - 2 * shape.entries
        if not problem.in_place:
            depth = min(depth, room // (2 * shape.count * (shape.rows + shape.columns)))
        if room < 0 or depth < min(problem.k, shape.rows, shape.columns, 256) // 2 or depth < 1:
            return None
    return Blocking("blas", shape, depth, memory_bytes)
