"""The first half of an MM queue: launches each tile's kernels, well ahead of the device."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field

import pyopencl as cl

from hetmm.engines.meter import MULTIPLY, PREPARE
from hetmm.engines.opencl.drain import Drain, Parcel
from hetmm.engines.opencl.events import Command
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.panels import PanelMaker, Subnormal
from hetmm.engines.opencl.rig import Rig
from hetmm.engines.opencl.toolkit import Tools
from hetmm.engines.protocol import Feed
from hetmm.planning import winograd
from hetmm.planning.blocking import footprint
from hetmm.planning.lowering import Task
from hetmm.planning.shapes import Tile

# Together these bound how far the host runs ahead, and so how long a cancelled job lingers.
_LAUNCHES_PER_PARCEL = 4
_PARCELS_AHEAD = 16


@dataclass
class _OpenTile:
    tile: Tile
    queue: cl.CommandQueue
    slots: tuple[Slot, ...]
    """The real tile; its products at each of Winograd's levels; the complex tile, if any."""
    begun: set[int] = field(default_factory=set)
    """The levels that hold a sum already."""


class Feeder:
    """Lasts for one run of an engine."""

    def __init__(self, feed: Feed, rig: Rig, tools: Tools, drain: Drain) -> None:
        self._feed, self._rig, self._tools, self._drain = feed, rig, tools, drain
        self._problem, blocking = feed.product.problem, feed.blocking
        self._sizes = footprint(self._problem, blocking)
        self._most_tiles = math.prod(blocking.group or (1,)) + blocking.spare_tiles
        self._queues = itertools.cycle(rig.multiply)
        self._commands: list[Command] = []
        self._panels = PanelMaker(feed, rig, tools, self._sizes, self._commands.append)
        self._tile_slots: set[Slot] = set()
        self._tiles_out = self._parcels_out = self._launches = 0

    def run(self) -> None:
        product, cache = self._feed.product, self._rig.cache
        cache.foresee(product, self._feed.likely_tasks())
        try:
            while task := self._feed.take():
                cache.begin(product, task)
                self._run_task(task)
        finally:
            self._rig.link.settle()
        if self._commands:
            self._send()

    def give_back(self) -> None:
        """Return every buffer but the panels to the pool, once nothing is in flight."""
        for slot in (*self._panels.scratch, *self._tile_slots):
            self._rig.pool.give(slot)

    def _run_task(self, task: Task) -> None:
        open_tiles: dict[Tile, _OpenTile] = {}
        try:
            for step in task.steps(self._feed.blocking.depth):
                last = step.stop == task.tiles[0].inner.stop
                # A task is declined whole, so every block must be seen before any tile leaves.
                for tile in task.tiles if last and self._rig.flushes_subnormals else ():
                    self._panels.pair(tile, step)
                for tile in task.tiles:
                    self._feed.check()
                    if tile not in open_tiles:
                        open_tiles[tile] = self._open(tile)
                    self._multiply(open_tiles[tile], step)
                    if last:
                        self._finish(open_tiles.pop(tile))
                    elif self._launches >= _LAUNCHES_PER_PARCEL:
                        self._send()
                self._rig.cache.end_round(step)
        except Subnormal:
            for opened in open_tiles.values():
                self._close(opened.slots)
            self._feed.decline(task)

    def _multiply(self, opened: _OpenTile, step: range) -> None:
        tile, queue = opened.tile, opened.queue
        left, right = self._panels.pair(tile, step)
        kernel, levels = left.method
        total, begun = opened.slots[levels], levels in opened.begun
        upper = self._problem.symmetric and tile.rows == tile.columns
        after = [left.ready, right.ready, *(() if begun else total.after)]
        event = kernel.multiply(
            queue, left.panel, right.panel, total.buffer, after, accumulate=begun, upper=upper
        )
        terms = Tile(tile.items, tile.rows, tile.columns, step).terms(upper)
        flops = round(terms * winograd.work_fraction(levels)) * self._problem.flops_per_term
        self._commands.append(Command(MULTIPLY, event, kernel.name, flops))
        queue.flush()
        opened.begun.add(levels)
        total.written(queue, event)
        left.slot.users[queue] = right.slot.users[queue] = event
        self._launches += 1

    def _finish(self, opened: _OpenTile) -> None:
        """Combine Winograd's products and fold complex ones, then hand the tile to the drain."""
        tile, queue, slots = opened.tile, opened.queue, opened.slots

        def enqueued(event: cl.Event, source: Slot, target: Slot) -> None:
            self._commands.append(Command(PREPARE, event))
            queue.flush()
            source.written(queue, event)
            target.written(queue, event)

        for level in reversed(range(max(opened.begun))):
            products, sums = slots[level + 1], slots[level]
            rows, columns = (winograd.halved(len(x), level) for x in (tile.rows, tile.columns))
            shape = len(tile.items) * 7**level, rows, columns
            given = queue, products.buffer, sums.buffer, shape, self._problem.parts, sums.after
            event = self._tools.sums.combine(*given, accumulate=level in opened.begun)
            enqueued(event, products, sums)
        if fold := self._tools.fold:
            real, folded = slots[0], slots[-1]
            enqueued(
                fold(queue, real.buffer, folded.buffer, *tile.shape, folded.after), real, folded
            )
        self._send(tile, slots if self._tools.fold else slots[::-1])

    def _open(self, tile: Tile) -> _OpenTile:
        while self._tiles_out >= self._most_tiles or not self._drain.outbox.empty():
            self._receive()
        self._tiles_out += 1
        slots = []
        for size_bytes in self._sizes.tile_buffers_bytes:
            slots.append(self._panels.allocate(size_bytes))
            self._tile_slots.add(slots[-1])
        return _OpenTile(tile, next(self._queues), tuple(slots))

    def _close(self, slots: tuple[Slot, ...]) -> None:
        self._tiles_out -= 1
        for slot in slots:
            self._tile_slots.remove(slot)
            self._rig.pool.give(slot)

    def _send(self, tile: Tile | None = None, slots: tuple[Slot, ...] = ()) -> None:
        """The last of `slots` holds the finished tile."""
        self._drain.inbox.put(Parcel(self._commands.copy(), tile, slots))
        self._commands.clear()
        self._launches = 0
        self._parcels_out += 1
        while self._parcels_out > _PARCELS_AHEAD:
            self._receive()

    def _receive(self) -> None:
        parcel = self._drain.outbox.get()
        self._feed.check()  # the drain halts the feed before it hands back None
        if parcel:
            self._parcels_out -= 1
            if parcel.tile:
                self._close(parcel.slots)
