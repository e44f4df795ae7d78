"""Turns a plan into each engine's tasks, a region of C at a time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from hetmm.planning.blocking import Blocking, fits
from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Tile, divide, divide_under, overlap
from hetmm.planning.spans import Spans

_REGION_TILES = 4096  # enough that draining the pipelines between regions costs nothing


@dataclass(frozen=True, eq=False)
class Task:
    """Tiles that stay on one engine through all their steps of k: one, unless memory is short.

    They have the same `items`, `inner` and `part`, and come row by row.
    """

    tiles: tuple[Tile, ...]
    engines: tuple[str, ...]
    """Those that may run it."""
    inner_leaves: Spans

    @property
    def terms(self) -> int:
        return sum(tile.terms for tile in self.tiles)

    def steps(self, depth: int) -> Iterator[range]:
        inner = self.tiles[0].inner
        for leaf in self.inner_leaves.touching(inner):
            yield from divide_under(overlap(leaf, inner), depth)


@dataclass(frozen=True, eq=False)
class Lane:
    """One engine's tasks, in the order that suits its memory."""

    engine: str
    blockings: Mapping[int, Blocking]
    """By the tiles' `part`."""
    speed: float
    """Predicted multiply-adds a second."""
    tasks: tuple[Task, ...]
    direct: bool = False
    """It is a whole product, and so brief that it is worth preparing as a direct call."""
    sharers: int = 1
    """The engines, this one included, for which a block is packed only once."""

    @property
    def most_tiles(self) -> int:
        """The size of the largest task that the engine can hold."""
        return math.prod(next(iter(self.blockings.values())).group or (1,))


def regions(plan: Plan) -> Iterator[list[Tile]]:
    """Boxes of C, each with its parts of k, of so few tiles that their tasks are quickly made."""
    whole, shape = plan.problem.whole, plan.tiling.shape
    group = next(iter(plan.tiling.blockings.values())).group or (1, 1)
    # Each engine needs a few tasks, and a task is a whole group.
    tasks = max(_REGION_TILES // math.prod(group) // plan.tiling.parts, 4 * len(plan.engines))
    rows, columns = group[0] * shape.rows, group[1] * shape.columns
    down, across = math.ceil(len(whole.rows) / rows), math.ceil(len(whole.columns) / columns)
    edge = math.isqrt(tasks)
    down, across = min(down, max(edge, tasks // across)), min(across, max(edge, tasks // down))
    for items in divide_under(whole.items, max(1, tasks // (down * across)) * shape.count):
        for i in _joined(plan.cuts[-1].rows, down * rows):
            for j in _joined(plan.cuts[-1].columns, across * columns):
                parts = enumerate(divide(whole.inner, plan.tiling.parts))
                yield [Tile(items, i, j, inner, whole.symmetric, part) for part, inner in parts]


def lanes(plan: Plan, boxes: Sequence[Tile]) -> tuple[Lane, ...]:
    """The lanes for a region, or for the tiles that a failed engine left."""
    pools: dict[tuple[str, ...], list[Tile]] = defaultdict(list)
    for box in boxes:
        for engines, tile in _tiles(plan, box):
            pools[engines].append(tile)
    shares: dict[str, dict[tuple[str, ...], list[Tile]]] = {name: {} for name in plan.engines}
    for engines, tiles in pools.items():
        for name, share in _deal(tiles, {name: plan.tiling.speeds[name] for name in engines}):
            shares[name][engines] = share
    parts = {box.part for box in boxes}
    sharers = _sharers(plan, [name for name, share in shares.items() if share])
    direct = plan.tiling.direct and list(boxes) == [plan.problem.whole]
    return tuple(
        replace(_lane(plan, name, share, parts), direct=direct, sharers=sharers.get(name, 1))
        for name, share in shares.items()
    )


def merged(lanes: Iterable[Lane]) -> tuple[Lane, ...]:
    """One lane for each engine, from those of several products, so that their copies overlap."""
    by_engine: dict[str, list[Lane]] = defaultdict(list)
    for lane in lanes:
        by_engine[lane.engine].append(lane)
    return tuple(
        Lane(
            engine,
            {part: each for lane in own for part, each in lane.blockings.items()},
            own[0].speed,
            tuple(task for lane in own for task in lane.tasks),
            sharers=max(lane.sharers for lane in own),
        )
        for engine, own in by_engine.items()
    )


def _joined(leaves: Spans, limit: int) -> Iterator[range]:
    """Spans of at most `limit`: runs of whole leaves, or else pieces of one."""
    count = len(leaves) if leaves.length <= limit else max(1, limit // len(leaves[0]))
    for first in range(0, len(leaves), count):
        last = min(first + count, len(leaves)) - 1
        yield from divide_under(range(leaves[first].start, leaves[last].stop), limit)


def _tiles(plan: Plan, box: Tile) -> Iterator[tuple[tuple[str, ...], Tile]]:
    """The box's tiles, none across two leaves, each with the engines that may compute it."""
    leaves, shape = plan.cuts[-1], plan.tiling.shape
    for leaf_rows, leaf_columns in itertools.product(
        leaves.rows.touching(box.rows), leaves.columns.touching(box.columns)
    ):
        engines = plan.leaf_engines[len(leaf_rows), len(leaf_columns)]
        for items, rows, columns in itertools.product(
            divide_under(box.items, shape.count),
            divide_under(overlap(leaf_rows, box.rows), shape.rows),
            divide_under(overlap(leaf_columns, box.columns), shape.columns),
        ):
            if not (box.symmetric and rows.start >= columns.stop):
                yield engines, Tile(items, rows, columns, box.inner, box.symmetric, box.part)


def _deal(tiles: list[Tile], speeds: Mapping[str, float]) -> Iterator[tuple[str, list[Tile]]]:
    """Give each engine a compact set of tiles in proportion to its speed, by repeated halving."""
    names = list(speeds)
    if len(names) == 1 or len(tiles) == 1:
        yield names[0], tiles
        return
    height = max(tile.rows.stop for tile in tiles) - min(tile.rows.start for tile in tiles)
    width = max(tile.columns.stop for tile in tiles) - min(tile.columns.start for tile in tiles)
    flip = -1 if width > height else 1
    tiles.sort(key=lambda t: (t.items.start, t.part, (t.rows.start, t.columns.start)[::flip]))

    middle = len(names) // 2
    first, second = ({name: speeds[name] for name in x} for x in (names[:middle], names[middle:]))
    totals = [0, *itertools.accumulate(tile.terms for tile in tiles)]
    wanted = totals[-1] * sum(first.values()) / sum(speeds.values())
    cut = min(range(len(totals)), key=lambda index: abs(totals[index] - wanted))
    cut = min(max(min(cut, len(tiles) - len(second)), len(first)), len(tiles) - 1)
    yield from _deal(tiles[:cut], first)
    yield from _deal(tiles[cut:], second)


def _sharers(plan: Plan, engines: Sequence[str]) -> dict[str, int]:
    """Engines that each have their own parts of k, or their own matrices, have none."""
    problem = plan.problem
    stacked = problem.left.stacked and problem.right.stacked
    if plan.tiling.parts > 1 or (stacked and problem.count >= len(engines)):
        return {}
    devices = [x for x in plan.machine.accelerators if x.pinning and x.name in engines]
    return {x.name: sum(x.pinning == other.pinning for other in devices) for x in devices}


def _lane(
    plan: Plan,
    name: str,
    share: Mapping[tuple[str, ...], list[Tile]],
    parts: Iterable[int],
) -> Lane:
    tiles = [tile for pool in share.values() for tile in pool]
    row_of = _ranks(tile.rows.start for tile in tiles)
    column_of = _ranks(tile.columns.start for tile in tiles)
    blocking = plan.tiling.blockings[name]
    if name != BLAS and tiles and len(plan.engines) > 1:  # the share is known exactly now
        device = next(each for each in plan.machine.accelerators if each.name == name)
        inner = min(plan.cuts[-1].largest[2], max(len(tile.inner) for tile in tiles))
        grid = len(row_of), len(column_of)
        fitting = fits(plan.problem, device, blocking.shape, grid, inner)
        blocking = next((each for each in fitting if each.kernel == blocking.kernel), blocking)

    def place(tile: Tile) -> tuple[int, ...]:
        """Tiles with the same place form a task, and places sort into the order of work."""
        row, column = row_of[tile.rows.start], column_of[tile.columns.start]
        if blocking.group:  # to and fro, so that a group finds some panels of the last
            row, column = row // blocking.group[0], column // blocking.group[1]
            order = (row, -column if row % 2 else column, 0)
        else:  # in growing squares, so that each new band of blocks gives the most work
            order = (max(row, column), int(column >= row), min(row, column))
        return tile.items.start, len(tile.items), tile.part, *order

    groups: dict[tuple[tuple[int, ...], tuple[str, ...]], list[Tile]] = defaultdict(list)
    for engines, pool in share.items():
        for tile in sorted(pool, key=lambda tile: (tile.rows.start, tile.columns.start)):
            groups[place(tile), engines].append(tile)
    tasks = tuple(
        Task(tuple(group), engines, plan.cuts[-1].inner)
        for (_, engines), group in sorted(groups.items(), key=lambda item: item[0])
    )
    blockings = dict.fromkeys(parts, blocking)
    return Lane(name, blockings, plan.tiling.speeds[name], tasks)


def _ranks(values: Iterable[int]) -> dict[int, int]:
    return {value: rank for rank, value in enumerate(sorted(set(values)))}
