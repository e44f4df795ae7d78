"""Joins the plans of several products into one set of lanes, so that their copies overlap.

The products become consecutive spans of one stack. Their tiles differ in shape, which the runtime
does not mind; each engine's buffers are as large as the largest needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hetmm.planning.blocking import Blocking, Footprint, footprint
from hetmm.planning.blueprint import Blueprint
from hetmm.planning.lowering import Lane, Task, lower
from hetmm.planning.machine import BLAS

_SPARE_TILES = 3
_PANELS = 3


def can_merge(blueprint: Blueprint) -> bool:
    """Whether the devices do all of it, classically, and have the memory to hold its panels."""
    tiling = blueprint.tiling
    simple = (each.group is None and not each.levels for each in tiling.blockings.values())
    return BLAS not in tiling.blockings and tiling.parts == 1 and all(simple)


def merge(blueprints: Sequence[Blueprint]) -> tuple[Lane, ...] | None:
    """Lanes for products of one type, or None if an engine cannot take its part as one."""
    shares: dict[str, list[tuple[Lane, Footprint, list[Task]]]] = defaultdict(list)
    first_item = 0
    for blueprint in blueprints:
        for lane in lower(blueprint):
            tasks = [_moved(task, first_item, lane.blocking.depth) for task in lane.tasks]
            shares[lane.engine].append((lane, footprint(blueprint.problem, lane.blocking), tasks))
        first_item += blueprint.problem.count

    merged = []
    for parts in shares.values():
        lanes, sizes, tasks_by_lane = zip(*parts, strict=True)
        if (blocking := _covering([lane.blocking for lane in lanes], sizes)) is None:
            return None
        tasks = [task for each in tasks_by_lane for task in each]
        merged.append(replace(lanes[0], blocking=blocking, tasks=tuple(tasks)))
    return tuple(merged)


def _moved(task: Task, first_item: int, depth: int) -> Task:
    """The task further along the stack, with its steps of k fixed as they are."""
    items = task.tiles[0].items
    items = range(first_item + items.start, first_item + items.stop)
    tiles = tuple(replace(tile, items=items) for tile in task.tiles)
    return Task(tiles, task.engines, tuple(task.steps(depth)))


def _covering(blockings: Sequence[Blocking], sizes: Sequence[Footprint]) -> Blocking | None:
    largest = Footprint(
        max(each.upload_bytes for each in sizes),
        (),
        max(each.left_bytes for each in sizes),
        max(each.right_bytes for each in sizes),
        max(each.tile_buffers_bytes for each in sizes),
    )
    first = blockings[0]
    alike = all((each.kernel, each.group) == (first.kernel, None) for each in blockings)
    if not alike or largest.total(1 + _SPARE_TILES, _PANELS, _PANELS) > first.memory_bytes:
        return None
    depth = max(each.depth for each in blockings)
    return replace(first, depth=depth, spare_tiles=_SPARE_TILES, sizes=largest)
