"""The panels on a device. The order of work is known, so the one needed last is evicted first."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyopencl as cl

from hetmm.engines.opencl.kernels.contract import Kernel, Panel
from hetmm.engines.opencl.memory import Pool, Slot
from hetmm.errors import OutOfMemory
from hetmm.operands.kept import Lease
from hetmm.operands.product import Product
from hetmm.planning.lowering import Task


class Method(NamedTuple):
    """A way to multiply: a kernel, under some levels of Winograd's recursion."""

    kernel: Kernel
    levels: int


class Key(NamedTuple):
    strip: Hashable
    step: range
    method: Method
    """The one that was wanted. The entry is for the plain one if a guard refused the block."""
    form: Hashable
    """Whatever else makes two panels of one block differ."""


@dataclass(eq=False, slots=True)
class Entry:
    slot: Slot
    panel: Panel
    method: Method
    largest: float
    """The block's largest magnitude."""
    lease: Lease | None
    ready: cl.Event = None
    last_round: int = 0


class PanelCache:
    """A *round* is one step of k over one task's tiles. Only one thread uses the cache."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._entries: dict[Key, Entry] = {}
        self._round = 0
        self._this_round: set[Key] = set()
        self._positions: dict[Task, int] = {}
        self._uses: dict[Hashable, deque[tuple[int, range]]] = {}
        """For each strip, the positions and inner spans of the later tasks that read it."""
        self._position = self._step_start = 0
        self._current: dict[Hashable, range] = {}

    def foresee(self, product: Product, tasks: Iterable[Task]) -> None:
        self._positions, self._uses = {}, defaultdict(deque)
        self._position = 0
        for position, task in enumerate(tasks):
            self._positions[task] = position
            for strip in _strips(product, task):
                self._uses[strip].append((position, task.tiles[0].inner))

    def begin(self, product: Product, task: Task) -> None:
        self._position = max(self._position, self._positions.get(task, 0))
        self._current = dict.fromkeys(_strips(product, task), task.tiles[0].inner)
        self._step_start = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def get(self, key: Key) -> Entry | None:
        if entry := self._entries.get(key):
            entry.last_round = self._round
            self._this_round.add(key)
        return entry

    def put(self, key: Key, entry: Entry) -> Entry:
        self._entries[key] = entry
        self.get(key)
        return entry

    def end_round(self, step: range) -> None:
        """Free the round's panels that nothing will read again."""
        self._step_start = step.stop
        for key in self._this_round:
            if (entry := self._entries.get(key)) and not entry.lease and self._is_dead(key):
                self._evict(key)
        self._this_round.clear()
        self._round += 1

    def allocate(self, size_bytes: int, sparing: Entry | None = None) -> Slot:
        """A buffer for any purpose, at the cost of other panels if need be."""
        while (slot := self._pool.take(size_bytes)) is None:
            victims = [key for key, entry in self._entries.items() if entry is not sparing]
            if not victims:
                raise OutOfMemory(f"{size_bytes} more bytes would pass the memory limit")
            self._evict(max(victims, key=self._dispensability))
        return slot

    def drop(self, everything: bool = False) -> None:
        """Free all but the panels of operands that are still kept."""
        for key, entry in list(self._entries.items()):
            if everything or entry.lease is None or entry.lease.released:
                self._evict(key)
        self._positions, self._uses, self._current = {}, {}, {}

    def shrink(self) -> None:
        """Evict kept panels until the pool is within its limit, which may have been lowered."""
        while self._entries and self._pool.taken_bytes > self._pool.limit_bytes:
            self._evict(max(self._entries, key=self._dispensability))

    def _next_use(self, key: Key) -> float:
        inner = self._current.get(key.strip)
        if inner and key.step.start in inner and key.step.start >= self._step_start:
            return self._position
        uses = self._uses.get(key.strip, deque())
        while uses and uses[0][0] <= self._position:
            uses.popleft()
        return next((position for position, inner in uses if key.step.start in inner), math.inf)

    def _is_dead(self, key: Key) -> bool:
        return self._next_use(key) == math.inf

    def _dispensability(self, key: Key) -> tuple[float, ...]:
        """Kernels of the last two rounds may still be reading, and reuse would wait for them."""
        entry = self._entries[key]
        recency = max(0, entry.last_round - self._round + 2)
        return -recency, self._next_use(key), entry.lease is None, key.step.start

    def _evict(self, key: Key) -> None:
        self._pool.give(self._entries.pop(key).slot)


def _strips(product: Product, task: Task) -> Iterator[Hashable]:
    items = task.tiles[0].items
    for rows in {tile.rows for tile in task.tiles}:
        yield product.left.strip(items, rows)
    for columns in {tile.columns for tile in task.tiles}:
        yield product.right.strip(items, columns)
