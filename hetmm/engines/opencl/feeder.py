"""The first half of an MM queue: uploads blocks and launches kernels, well ahead of the device."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from hetmm.engines.meter import MULTIPLY, PREPARE
from hetmm.engines.opencl.cache import Entry, Key, PanelCache
from hetmm.engines.opencl.drain import Drain, Parcel
from hetmm.engines.opencl.events import Command
from hetmm.engines.opencl.kernels.contract import Kernel, Layout, Panel
from hetmm.engines.opencl.links import Link
from hetmm.engines.opencl.memory import Pool, Slot
from hetmm.engines.opencl.toolkit import Tools
from hetmm.engines.protocol import Feed
from hetmm.operands.product import Source
from hetmm.planning.blocking import UPLOAD_BUFFERS, footprint
from hetmm.planning.lowering import Task
from hetmm.planning.shapes import Tile

# Together these bound how far the host runs ahead, and so how long a cancelled job lingers.
_LAUNCHES_PER_PARCEL = 4
_PARCELS_AHEAD = 12

_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@dataclass(frozen=True)
class Rig:
    """What an engine keeps from call to call."""

    link: Link
    prepare: cl.CommandQueue
    multiply: Sequence[cl.CommandQueue]
    """Tiles take turns on these, so that one's first work-groups fill in behind another's last."""
    pool: Pool
    cache: PanelCache
    flushes_subnormals: bool

    @property
    def queues(self) -> tuple[cl.CommandQueue, ...]:
        return self.link.up, self.prepare, *self.multiply, self.link.down


class _Subnormal(Exception):
    """A block holds values that this device would flush to zero."""


class Feeder:
    """Lasts for one run of an engine."""

    def __init__(self, feed: Feed, rig: Rig, tools: Tools, drain: Drain) -> None:
        self._feed, self._rig, self._tools, self._drain = feed, rig, tools, drain
        self._product, blocking = feed.product, feed.blocking
        self._sizes = footprint(
            feed.product.problem, tools.fast.name, blocking.shape, blocking.depth
        )
        self._most_tiles = math.prod(blocking.group or (1,)) + blocking.spare_tiles
        self._queues = itertools.cycle(rig.multiply)
        self._uploads: deque[Slot] = deque()
        self._tile_slots: set[Slot] = set()
        self._tiles_out = self._parcels_out = self._launches = 0
        self._commands: list[Command] = []

    def run(self) -> None:
        self._rig.cache.foresee(self._product, self._feed.likely_tasks())
        while task := self._feed.take():
            self._rig.cache.begin(self._product, task)
            self._run_task(task)
        self._send()

    def give_back(self) -> None:
        """Return every buffer but the panels to the pool, once nothing is in flight."""
        for slot in (*self._uploads, *self._tile_slots):
            self._rig.pool.give(slot)

    def _run_task(self, task: Task) -> None:
        open_tiles: dict[Tile, tuple[cl.CommandQueue, tuple[Slot, ...]]] = {}
        inner = task.tiles[0].inner
        try:
            for step in task.steps(self._feed.blocking.depth):
                last = step.stop == inner.stop
                if last and self._rig.flushes_subnormals:
                    self._screen(task, step)
                for tile in task.tiles:
                    self._feed.check()
                    if tile not in open_tiles:
                        open_tiles[tile] = next(self._queues), self._tile_buffers()
                    self._multiply(tile, step, *open_tiles[tile])
                    if last:
                        self._finish(tile, *open_tiles.pop(tile))
                    elif self._launches >= _LAUNCHES_PER_PARCEL:
                        self._send()
                self._rig.cache.end_round(step)
        except _Subnormal:
            for _, slots in open_tiles.values():
                self._free_tile(slots)
            self._feed.decline(task)

    def _screen(self, task: Task, step: range) -> None:
        """Meet the last step's blocks before any tile leaves, so that none of the task has."""
        for tile in task.tiles:
            self._panels(tile, step, self._tools.fast)

    def _multiply(
        self, tile: Tile, step: range, queue: cl.CommandQueue, slots: tuple[Slot, ...]
    ) -> None:
        kernel, total = self._tools.fast, slots[0]
        left, right = self._panels(tile, step, kernel)
        if not (
            left.kernel is right.kernel is kernel and kernel.multiplies(left.panel, right.panel)
        ):
            kernel = self._tools.portable
            left, right = self._panels(tile, step, kernel)

        problem, first = self._product.problem, step.start == tile.inner.start
        upper = problem.symmetric and tile.rows == tile.columns
        after = [left.ready, right.ready, *(total.after if first else ())]
        event = kernel.multiply(
            queue, left.panel, right.panel, total.buffer, after, accumulate=not first, upper=upper
        )
        terms = Tile(tile.items, tile.rows, tile.columns, step).terms(upper)
        self._commands.append(Command(MULTIPLY, event, kernel.name, terms * problem.flops_per_term))
        queue.flush()
        total.written(queue, event)
        left.slot.users[queue] = right.slot.users[queue] = event
        self._launches += 1

    def _finish(self, tile: Tile, queue: cl.CommandQueue, slots: tuple[Slot, ...]) -> None:
        if fold := self._tools.fold:
            total, folded = slots
            event = fold(queue, total.buffer, folded.buffer, *tile.shape, folded.after)
            self._commands.append(Command(PREPARE, event))
            queue.flush()
            folded.written(queue, event)
        self._send(tile, slots)

    def _panels(self, tile: Tile, step: range, kernel: Kernel) -> tuple[Entry, Entry]:
        product, sizes = self._product, self._sizes
        left = self._panel(product.left, tile, tile.rows, step, kernel, sizes.left_bytes, None)
        right = self._panel(
            product.right, tile, tile.columns, step, kernel, sizes.right_bytes, left
        )
        return left, right

    def _panel(
        self,
        source: Source,
        tile: Tile,
        rows: range,
        step: range,
        kernel: Kernel,
        size_bytes: int,
        partner: Entry | None,
    ) -> Entry:
        """The block's panel for `kernel`, or for the portable one if `kernel` cannot hold it."""
        cache, parts = self._rig.cache, self._product.problem.parts
        key = Key(source.strip(tile.items, rows), step, kernel, parts)
        if entry := cache.get(key):
            return entry
        refused = cache.get(key._replace(kernel=self._tools.fast))
        if refused and refused.kernel is kernel:
            return refused

        block = source.stack.read(tile.items, rows, step)
        rows_first = _lies_by_rows(block)
        layout = Layout(len(block), len(rows), len(step), rows_first, parts)
        upload = self._upload_buffer(partner)
        lines = block if rows_first else block.swapaxes(1, 2)
        extent = self._rig.link.upload(
            lines, self._product.dtype, upload, self._feed.meter, self._commands.append
        )
        single = self._product.problem.real_dtype == "float32"
        if self._rig.flushes_subnormals and single and extent.smallest < _SMALLEST_NORMAL:
            raise _Subnormal
        if not kernel.represents(extent):
            kernel = self._tools.portable

        slot, queue = self._allocate(size_bytes, partner), self._rig.prepare
        panel = Panel(slot.buffer, layout, extent)
        entry = cache.put(key, Entry(slot, panel, kernel, upload.after[0], source.lease))
        launched = kernel.prepare(queue, upload.buffer, panel, upload.after + slot.after)
        self._commands += (Command(PREPARE, event) for event in launched)
        queue.flush()
        entry.ready = launched[-1]
        upload.written(queue, entry.ready)
        slot.written(queue, entry.ready)
        return entry

    def _upload_buffer(self, partner: Entry | None) -> Slot:
        if len(self._uploads) < UPLOAD_BUFFERS:
            self._uploads.append(self._allocate(self._sizes.upload_bytes, partner))
        else:
            self._uploads.rotate(-1)
        return self._uploads[-1]

    def _tile_buffers(self) -> tuple[Slot, ...]:
        while self._tiles_out >= self._most_tiles or not self._drain.outbox.empty():
            self._receive()
        self._tiles_out += 1
        slots = []
        for size_bytes in filter(None, (self._sizes.sum_bytes, self._sizes.folded_bytes)):
            slots.append(self._allocate(size_bytes, None))
            self._tile_slots.add(slots[-1])
        return tuple(slots)

    def _free_tile(self, slots: tuple[Slot, ...]) -> None:
        self._tiles_out -= 1
        for slot in slots:
            self._tile_slots.remove(slot)
            self._rig.pool.give(slot)

    def _allocate(self, size_bytes: int, sparing: Entry | None) -> Slot:
        slot = self._rig.cache.allocate(size_bytes, sparing)
        self._feed.meter.held(self._rig.pool.taken_bytes)
        return slot

    def _send(self, tile: Tile | None = None, slots: tuple[Slot, ...] = ()) -> None:
        self._drain.inbox.put(Parcel(self._commands, tile, slots))
        self._commands, self._launches = [], 0
        self._parcels_out += 1
        while self._parcels_out > _PARCELS_AHEAD:
            self._receive()

    def _receive(self) -> None:
        parcel = self._drain.outbox.get()
        self._feed.check()  # the drain halts the feed before it hands back None
        if parcel:
            self._parcels_out -= 1
            if parcel.tile:
                self._free_tile(parcel.slots)


def _lies_by_rows(block: np.ndarray) -> bool:
    """Whether entries along k are the closer together. A lone row or column is one long line."""
    _, rows, depth = block.shape
    if rows == 1 or depth == 1:
        return rows == 1
    return abs(block.strides[2]) <= abs(block.strides[1])
