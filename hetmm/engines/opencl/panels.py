"""Turns blocks of the operands into panels on the device, or finds them there already."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from hetmm.engines.meter import PREPARE
from hetmm.engines.opencl.cache import Entry, Key, Method
from hetmm.engines.opencl.events import Command
from hetmm.engines.opencl.kernels.contract import Layout, Panel
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.rig import Rig
from hetmm.engines.opencl.toolkit import Tools
from hetmm.engines.protocol import Feed
from hetmm.host.extent import Extent
from hetmm.operands.product import Source
from hetmm.planning import winograd
from hetmm.planning.blocking import UPLOAD_BUFFERS, Footprint
from hetmm.planning.shapes import Tile

_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


class Subnormal(Exception):
    """A block holds values that this device would flush to zero."""


class PanelMaker:
    """Lasts for one run of an engine. The guards are applied here."""

    def __init__(
        self, feed: Feed, rig: Rig, tools: Tools, sizes: Footprint, log: Callable[[Command], None]
    ) -> None:
        self._feed, self._rig, self._tools, self._sizes, self._log = feed, rig, tools, sizes, log
        self._product, self._parts = feed.product, feed.product.problem.parts
        self._real_dtype = feed.product.problem.real_dtype or ""
        self._fast = Method(tools.fast, feed.blocking.levels)
        self._plain = Method(tools.portable, 0)
        self._uploads: deque[Slot] = deque()
        self._sums: list[Slot] = []
        self._expected: Key | None = None
        self._forecast = (
            (tile, step, of_b)
            for task in feed.likely_tasks()
            for step in task.steps(feed.blocking.depth)
            for tile in task.tiles
            for of_b in (False, True)
        )

    @property
    def scratch(self) -> tuple[Slot, ...]:
        return *self._uploads, *self._sums

    def pair(self, tile: Tile, step: range) -> tuple[Entry, Entry]:
        """Panels of one method: the fast one, unless it refuses either block or their product."""
        left, right = self._both(tile, step, self._fast)
        if left.method == right.method == self._fast and self._multiplies(left, right):
            return left, right
        return self._both(tile, step, self._plain)

    def allocate(self, size_bytes: int, sparing: Entry | None = None) -> Slot:
        slot = self._rig.cache.allocate(size_bytes, sparing)
        self._feed.meter.held(self._rig.pool.taken_bytes)
        return slot

    def _multiplies(self, left: Entry, right: Entry) -> bool:
        kernel, levels = self._fast
        if levels and not winograd.is_safe(left.largest, right.largest, levels, self._real_dtype):
            return False
        return kernel.multiplies(left.panel, right.panel)

    def _both(self, tile: Tile, step: range, method: Method) -> tuple[Entry, Entry]:
        left = self._panel(tile, step, method, None)
        return left, self._panel(tile, step, method, left)

    def _block(self, tile: Tile, step: range, of_b: bool) -> tuple[Source, range, Key]:
        """The operand, the block's rows in it, and the key of its panel for the fast method."""
        product = self._product
        source, rows = (product.right, tile.columns) if of_b else (product.left, tile.rows)
        form = self._parts, of_b and bool(self._fast.levels)
        return source, rows, Key(source.strip(tile.items, rows), step, self._fast, form)

    def _next_block(self, current: Key) -> np.ndarray | None:
        """The next that the device lacks, as long as the work goes as foreseen."""
        if self._expected not in (None, current):
            return None
        for tile, step, of_b in self._forecast:
            source, rows, key = self._block(tile, step, of_b)
            if key != current and key not in self._rig.cache:
                self._expected, view = key, source.stack.view(tile.items, rows, step)
                return None if view is None else _as_lines(view)
        return None

    def _panel(self, tile: Tile, step: range, method: Method, left: Entry | None) -> Entry:
        """The left block's panel or, given that, the right one's."""
        cache, of_b = self._rig.cache, left is not None
        source, rows, fast_key = self._block(tile, step, of_b)
        key = fast_key if method == self._fast else fast_key._replace(method=method)
        if entry := cache.get(key):
            return entry
        refused = cache.get(fast_key)
        if refused and refused.method == method:
            return refused

        block = source.stack.read(tile.items, rows, step)
        layout = Layout(len(block), len(rows), len(step), _lies_by_rows(block), self._parts)
        upload = self._upload_buffer(left)
        given = _as_lines(block), self._product.dtype, upload, self._feed.meter, self._log
        extent = self._rig.link.upload(*given, lambda: self._next_block(key))
        flushes = self._rig.flushes_subnormals and self._real_dtype == "float32"
        if flushes and extent.smallest < _SMALLEST_NORMAL:
            raise Subnormal

        summed = Extent(extent.smallest, winograd.largest_sum(extent.largest, method.levels))
        finite = not method.levels or winograd.is_safe(
            extent.largest, 0, method.levels, self._real_dtype
        )
        if not (finite and method.kernel.represents(summed)):
            method, summed = self._plain, extent
        for level in range(method.levels):
            upload, layout = self._expand(upload, layout, level, left)

        slot = self.allocate(self._sizes.right_bytes if of_b else self._sizes.left_bytes, left)
        panel, queue = Panel(slot.buffer, layout, summed), self._rig.prepare
        entry = cache.put(key, Entry(slot, panel, method, extent.largest, source.lease))
        for event in method.kernel.prepare(queue, upload.buffer, panel, upload.after + slot.after):
            self._log(Command(PREPARE, event))
            entry.ready = event
        queue.flush()
        upload.written(queue, entry.ready)
        slot.written(queue, entry.ready)
        return entry

    def _expand(
        self, blocks: Slot, layout: Layout, level: int, left: Entry | None
    ) -> tuple[Slot, Layout]:
        if level == len(self._sums):
            self._sums.append(self.allocate(self._sizes.sums_bytes[level], left))
        sums, queue = self._sums[level], self._rig.prepare
        layout, event = self._tools.sums.expand(
            queue, blocks.buffer, sums.buffer, layout, left is not None, blocks.after + sums.after
        )
        self._log(Command(PREPARE, event))
        blocks.written(queue, event)
        sums.written(queue, event)
        return sums, layout

    def _upload_buffer(self, sparing: Entry | None) -> Slot:
        if len(self._uploads) < UPLOAD_BUFFERS:
            self._uploads.append(self.allocate(self._sizes.upload_bytes, sparing))
        else:
            self._uploads.rotate(-1)
        return self._uploads[-1]


def _as_lines(block: np.ndarray) -> np.ndarray:
    return block if _lies_by_rows(block) else block.swapaxes(1, 2)


def _lies_by_rows(block: np.ndarray) -> bool:
    """Whether entries along k are the closer together. A lone row or column is one long line."""
    _, rows, depth = block.shape
    if rows == 1 or depth == 1:
        return rows == 1
    return abs(block.strides[2]) <= abs(block.strides[1])
