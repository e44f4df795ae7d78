"""Turns a blueprint into each engine's list of tasks."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hetmm.planning.blocking import Blocking, fit
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Tile, divide, divide_under, overlap


@dataclass(frozen=True, eq=False)
class Task:
    """Tiles that stay on one engine through all their steps of k: one, unless memory is short.

    They have the same `items` and `inner`, and come row by row.
    """

    tiles: tuple[Tile, ...]
    engines: tuple[str, ...]
    """Those that may run it."""
    inner_leaves: tuple[range, ...]

    def steps(self, depth: int) -> Iterator[range]:
        return _cut(self.tiles[0].inner, self.inner_leaves, depth)


@dataclass(frozen=True)
class Lane:
    """One engine's share, in the order that suits its memory."""

    engine: str
    blocking: Blocking
    speed: float
    """Predicted multiply-adds a second."""
    tasks: tuple[Task, ...]

    @property
    def most_tiles(self) -> int:
        """The size of the largest task that the engine can hold."""
        return math.prod(self.blocking.group or (1,))


@functools.lru_cache(8)
def lower(blueprint: Blueprint) -> tuple[Lane, ...]:
    """The lanes for a whole product."""
    whole, parts = blueprint.problem.whole, blueprint.tiling.parts
    regions = [
        Tile(whole.items, whole.rows, whole.columns, inner, part)
        for part, inner in enumerate(divide(whole.inner, parts))
    ]
    return lower_regions(blueprint, regions)


def lower_regions(blueprint: Blueprint, regions: Iterable[Tile]) -> tuple[Lane, ...]:
    """The lanes for some regions of the product, such as those that a failed engine left."""
    pools: dict[tuple[str, ...], list[Tile]] = defaultdict(list)
    for region in regions:
        for engines, tile in _tiles(blueprint, region):
            pools[engines].append(tile)
    shares: dict[str, dict[tuple[str, ...], list[Tile]]] = {name: {} for name in blueprint.engines}
    for engines, tiles in pools.items():
        speeds = {name: blueprint.tiling.speeds[name] for name in engines}
        for name, share in _deal(tiles, speeds, blueprint.problem.symmetric):
            shares[name][engines] = share
    return tuple(_lane(blueprint, name, share) for name, share in shares.items())


def _tiles(blueprint: Blueprint, region: Tile) -> Iterator[tuple[tuple[str, ...], Tile]]:
    """The region's tiles, none across two leaves, each with the engines that may compute it."""
    leaves, shape = blueprint.leaves, blueprint.tiling.shape
    for leaf_rows, leaf_columns in itertools.product(
        _touching(leaves.rows, region.rows), _touching(leaves.columns, region.columns)
    ):
        engines = blueprint.block_engines[len(leaf_rows), len(leaf_columns)]
        for items, rows, columns in itertools.product(
            divide_under(region.items, shape.count),
            divide_under(overlap(leaf_rows, region.rows), shape.rows),
            divide_under(overlap(leaf_columns, region.columns), shape.columns),
        ):
            if not (blueprint.problem.symmetric and rows.start >= columns.stop):
                yield engines, Tile(items, rows, columns, region.inner, region.part)


def _touching(spans: Sequence[range], span: range) -> Sequence[range]:
    first = bisect.bisect(spans, span.start, key=lambda each: each.stop)
    return spans[first : bisect.bisect_left(spans, span.stop, key=lambda each: each.start)]


def _cut(span: range, leaves: Sequence[range], limit: int) -> Iterator[range]:
    for leaf in _touching(leaves, span):
        yield from divide_under(overlap(leaf, span), limit)


def _deal(
    tiles: list[Tile], speeds: Mapping[str, float], symmetric: bool
) -> Iterator[tuple[str, list[Tile]]]:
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
    totals = [0, *itertools.accumulate(tile.terms(symmetric) for tile in tiles)]
    wanted = totals[-1] * sum(first.values()) / sum(speeds.values())
    cut = min(range(len(totals)), key=lambda index: abs(totals[index] - wanted))
    cut = min(max(min(cut, len(tiles) - len(second)), len(first)), len(tiles) - 1)
    yield from _deal(tiles[:cut], first, symmetric)
    yield from _deal(tiles[cut:], second, symmetric)


def _lane(blueprint: Blueprint, name: str, share: Mapping[tuple[str, ...], list[Tile]]) -> Lane:
    tiles = [tile for pool in share.values() for tile in pool]
    row_of = _ranks(tile.rows.start for tile in tiles)
    column_of = _ranks(tile.columns.start for tile in tiles)
    blocking = blueprint.tiling.blockings[name]
    if name != BLAS and tiles and len(blueprint.engines) > 1:  # the share is known exactly now
        device = next(each for each in blueprint.machine.accelerators if each.name == name)
        inner = min(blueprint.leaves.largest[2], max(len(tile.inner) for tile in tiles))
        grid = len(row_of), len(column_of)
        blocking = fit(blueprint.problem, device, blocking.shape, grid, inner) or blocking

    def place(tile: Tile) -> tuple[int, ...]:
        """Tiles with the same place form a task, and places sort into the order of work."""
        row, column = row_of[tile.rows.start], column_of[tile.columns.start]
        if blocking.group:  # to and fro, so that a group finds some panels of the last
            row, column = row // blocking.group[0], column // blocking.group[1]
            order = (row, -column if row % 2 else column, 0)
        else:  # in growing squares, so that each new strip of blocks gives the most work
            order = (max(row, column), int(column >= row), min(row, column))
        return tile.items.start, len(tile.items), tile.part, *order

    groups: dict[tuple[tuple[int, ...], tuple[str, ...]], list[Tile]] = defaultdict(list)
    for engines, pool in share.items():
        for tile in sorted(pool, key=lambda tile: (tile.rows.start, tile.columns.start)):
            groups[place(tile), engines].append(tile)
    tasks = tuple(
        Task(tuple(group), engines, blueprint.leaves.inner)
        for (_, engines), group in sorted(groups.items(), key=lambda item: item[0])
    )
    return Lane(name, blocking, blueprint.tiling.speeds[name], tasks)


def _ranks(values: Iterable[int]) -> dict[int, int]:
    return {value: rank for rank, value in enumerate(sorted(set(values)))}
