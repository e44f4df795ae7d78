"""Turns an engine's tasks into a *script*: the operations on its buffers, in order.

All the thinking about device memory is here, and none of it depends on the data. So a pipeline
can read a script ahead of running it, and a repeated call runs the same script again.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hetmm.engines.opencl.kernels.multiply import Panel
from hetmm.engines.opencl.memory import IDLE_BYTES, Allocate, Free, Pool, Slot
from hetmm.engines.opencl.methods import Method
from hetmm.engines.protocol import Work
from hetmm.errors import OutOfMemory
from hetmm.operands.leases import Lease
from hetmm.planning.blocking import LAUNCHES_AT_ONCE, UPLOAD_BUFFERS, Footprint, footprint
from hetmm.planning.shapes import Tile
from hetmm.planning.tasks import Task
from hetmm.profiles.kernels import Extent

_MOST_SCRIPTS, _LONGEST_KEPT_SCRIPT = 64, 1024


@dataclass(eq=False, slots=True)
class Resident:
    """A block on the device. The fields after `last_round` are the pipeline's."""

    slot: Slot
    lease: Lease | None
    last_round: int = 0
    panel: Panel = field(init=False)
    extent: Extent = field(init=False)
    shift: int | None = None
    """For the method's own kernel; None if the guard refuses the block."""
    fast: bool = False
    """Whether the panel is that kernel's, and not the fallback's."""


@dataclass(eq=False, slots=True)
class OpenTile:
    tile: Tile
    slots: dict[str, Slot]
    """By the names in the footprint. The last holds the result."""
    turn: int
    """Which of the queues multiplies it."""
    filled: set[str] = field(default_factory=set)
    declined: bool = False


class Load(NamedTuple):
    """Upload a block of A or B to the first of `scratch`, and prepare it by way of the others."""

    method: Method
    resident: Resident
    tile: Tile
    step: range
    of_b: bool
    dtype: np.dtype
    """In which it goes up."""
    scratch: tuple[Slot, ...]
    twin: Resident | None = None
    """In A @ A, the other side's panel that is made from the same upload."""


class Multiply(NamedTuple):
    """One step of one tile. The loads are run again if the guards want the other kind of panel."""

    left: Load
    right: Load
    target: OpenTile
    upper: bool
    flops: int
    scratch: Slot | None


class Store(NamedTuple):
    """Run a tile's epilogues, then download and commit it."""

    method: Method
    sizes: Footprint
    target: OpenTile


Operation = Allocate | Free | Load | Multiply | Store

_Key = tuple[Hashable, range]
"""Of a block: its band and its step."""


class Scripts:
    """Writes an engine's scripts, and knows what they leave on the device."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._residents: dict[_Key, Resident] = {}
        """Between runs, only those of kept operands."""
        self._leases: set[Lease] = set()
        self._written: dict[Hashable, tuple[list[Operation], int]] = {}
        """Scripts that may be run again, each with its peak of memory."""
        self.direct_calls: dict[Hashable, Any] = {}
        """The direct paths, by the signature of their arguments. They use the same buffers."""

    def forget(self) -> None:
        self._written, self.direct_calls = {}, {}

    def repeated(self, work: Work) -> list[Operation] | None:
        """The script for this work, if it has been written and is still good."""
        found = self._written.get((work.lane, work.products[0].form))
        if found is None or any(lease.released for lease in self._leases):
            return None
        work.meter.peak_bytes = max(work.meter.peak_bytes, found[1])
        return found[0]

    def tidy(self) -> None:
        """Free all but the panels of operands that are still kept. Nothing may be running."""
        self.forget()
        self._drop_residents()
        self._pool.clear()
        self._carry_out(context=None)

    def lend(
        self, wanted: Iterable[tuple[str, int, int]], limit_bytes: int, context: Any
    ) -> list[list[Slot]] | None:
        """So many buffers of each role and size, for use between scripts. None if they do not fit.

        They are good until the scripts are forgotten.
        """
        pool = self._pool
        pool.begin(limit_bytes)
        taken: Any = [[pool.take(role, size, 0) for _ in range(n)] for role, size, n in wanted]
        for slot in filter(None, itertools.chain(*taken)):
            pool.give(slot)
        self._carry_out(context)
        return taken if all(map(all, taken)) else None

    def surrender(
        self, wanted: Sequence[tuple[str, int, int]], limit_bytes: int, context: Any
    ) -> list[list[Slot]]:
        """As `lend`, for a long call. If need be, the panels of kept operands make way."""
        pool = self._pool
        while (slots := self.lend(wanted, limit_bytes, context)) is None:
            if not self._residents:
                raise OutOfMemory("the matrices would pass the memory limit")
            while self._residents:
                pool.give(self._residents.popitem()[1].slot)
        pool.shrink_to(pool.used_bytes + IDLE_BYTES)
        self._carry_out(context)
        if pool.held_bytes > IDLE_BYTES:
            self.forget()  # so that the next product trims the pool
        return slots

    def _carry_out(self, context: Any) -> None:
        """Do now what the pool has decided. Nothing may be running."""
        for operation in self._pool.operations:
            if isinstance(operation, Free):
                self.forget()
                operation.slot.buffer.release()
            else:
                operation.slot.allocate(context)
        self._pool.operations.clear()

    def write(self, work: Work, methods: Mapping[int, Method]) -> Iterator[Operation | None]:
        """None means that there is nothing to do just now.

        A script stays good only while no buffer is freed, and none is given to a kept block.
        """
        pool, operations, form = self._pool, [], work.products[0].form
        key = (work.lane, form) if work.fixed and form else None
        self._drop_residents()
        for operation in _Writer(work, methods, pool, self._residents).operations():
            for each in (*pool.operations, operation):
                if type(each) is Free or (type(each) is Load and each.resident.lease):
                    self.forget()
                    key = None
                yield each
            pool.operations.clear()
            if key and operation:
                operations.append(operation)
                key = key if len(operations) < _LONGEST_KEPT_SCRIPT else None
        self._drop_residents()
        pool.shrink_to(pool.used_bytes + IDLE_BYTES)
        if pool.operations or pool.held_bytes > IDLE_BYTES or len(self._written) >= _MOST_SCRIPTS:
            self.forget()  # so that the next call that differs trims the pool
        yield from pool.operations
        pool.operations.clear()
        if key:
            self._written[key] = operations, work.meter.peak_bytes

    def _drop_residents(self) -> None:
        for key, resident in list(self._residents.items()):
            if resident.lease is None or resident.lease.released:
                self._pool.give(self._residents.pop(key).slot)
        self._leases = {each.lease for each in self._residents.values() if each.lease}


class _Writer:
    """Writes one script. The order of work is known, so the panel needed last is evicted first.

    A *round* is one step of k over one task's tiles. A *band* is some rows of an operand, all of k.
    """

    def __init__(
        self, work: Work, methods: Mapping[int, Method], pool: Pool, residents: dict[_Key, Resident]
    ) -> None:
        self._work, self._methods, self._pool, self._residents = work, methods, pool, residents
        blockings = work.lane.blockings.items()
        self._sizes = {part: footprint(work.products[part].problem, x) for part, x in blockings}
        self._round = self._position = self._step_start = self._tiles = 0
        for resident in residents.values():
            resident.last_round = -2
        self._current: dict[Hashable, range] = {}
        self._positions: dict[Task, int] = {}
        self._uses: dict[Hashable, deque[tuple[int, range]]] = defaultdict(deque)
        """For each band, the positions and inner spans of the later tasks that read it."""
        for position, task in enumerate(work.likely_tasks()):
            self._positions[task] = position
            for band in self._bands(task):
                self._uses[band].append((position, task.tiles[0].inner))

    def operations(self) -> Iterator[Operation | None]:
        pool, blockings = self._pool, self._work.lane.blockings
        pool.begin(min(blocking.memory_bytes for blocking in blockings.values()))
        while not pool.shrink_to(pool.limit_bytes):  # the limit may have been lowered
            self._evict(max(self._residents, key=self._dispensability))
        for task in self._work.tasks():
            if task:
                yield from self._task(task)
            else:
                yield None

    def _task(self, task: Task) -> Iterator[Operation]:
        part, inner = task.tiles[0].part, task.tiles[0].inner
        product, blocking = self._work.products[part], self._work.lane.blockings[part]
        method, sizes = self._methods[part], self._sizes[part]
        self._position = max(self._position, self._positions.get(task, 0))
        self._current, self._step_start = dict.fromkeys(self._bands(task), inner), 0
        upload = self._take("upload", sizes.upload_bytes, UPLOAD_BUFFERS - 1)
        operands = [self._take(f"level {i}", x, 0) for i, x in enumerate(sizes.operands_bytes)]
        turns = range(LAUNCHES_AT_ONCE if sizes.scratch_bytes else 0)
        scratch = {turn: self._take(f"scratch {turn}", sizes.scratch_bytes, 0) for turn in turns}
        problem, sides = product.problem, (product.problem.left, product.problem.right)
        dtypes = [np.dtype(problem.travels_as(side, blocking.levels)) for side in sides]
        targets: dict[Tile, OpenTile] = {}
        steps, twins = list(task.steps(blocking.depth)), problem.squared and not blocking.group

        for step in steps:
            keys = set()
            for tile in task.tiles:
                if tile not in targets:
                    targets[tile] = self._open(tile, sizes, blocking.spare_tiles)
                loads: list[Load] = []
                for of_b in False, True:
                    keys.add(key := (self._band(tile, of_b), step))
                    if missing := key not in self._residents:
                        slot = self._take(*self._panel(part, of_b), loads)
                        lease = (product.right if of_b else product.left).lease
                        self._residents[key] = Resident(slot, lease)
                    resident = self._residents[key]
                    resident.last_round = self._round
                    buffers = upload, *operands
                    loads.append(Load(method, resident, tile, step, of_b, dtypes[of_b], buffers))
                    if missing:
                        twin = self._twin(tile, step, of_b, steps) if twins else None
                        yield loads[-1]._replace(twin=twin)
                        self._pool.give(upload)
                        upload = self._take("upload", sizes.upload_bytes, UPLOAD_BUFFERS - 1)
                upper = tile.symmetric and tile.rows == tile.columns
                terms = Tile(tile.items, tile.rows, tile.columns, step, upper).terms
                flops, target = terms * problem.flops_per_term, targets[tile]
                yield Multiply(loads[0], loads[1], target, upper, flops, scratch.get(target.turn))
                if step.stop == inner.stop:
                    yield Store(method, sizes, target)
                    for slot in target.slots.values():
                        self._pool.give(slot)
            self._end_round(step, keys)
        self._pool.give(upload, unused=True)
        for slot in *operands, *scratch.values():
            self._pool.give(slot)

    def _panel(self, part: int, of_b: bool) -> tuple[str, int, int]:
        """The role, size and spares of its buffer."""
        sizes, group = self._sizes[part], self._work.lane.blockings[part].group or (2, 2)
        return f"side {of_b}", sizes.right_bytes if of_b else sizes.left_bytes, group[of_b]

    def _twin(self, tile: Tile, step: range, of_b: bool, steps: list[range]) -> Resident | None:
        """A place for the block as the other side's, if that will need it and there is room."""
        span = tile.columns if of_b else tile.rows
        key = self._band(tile._replace(rows=step, columns=step), not of_b), span
        if span not in steps or key in self._residents or self._next_use(key) == math.inf:
            return None
        if slot := self._pool.take(*self._panel(tile.part, not of_b)):
            self._residents[key] = Resident(slot, None, self._round)
            self._note_peak()
        return self._residents.get(key)

    def _open(self, tile: Tile, sizes: Footprint, spare: int) -> OpenTile:
        self._tiles += 1
        slots = {name: self._take(name, size, spare) for name, size in sizes.tile_buffers.items()}
        return OpenTile(tile, slots, self._tiles % LAUNCHES_AT_ONCE)

    def _take(self, role: str, size_bytes: int, spare: int, sparing: Sequence[Load] = ()) -> Slot:
        """A buffer, at the cost of panels if need be."""
        while (slot := self._pool.take(role, size_bytes, spare)) is None:
            spared = [load.resident for load in sparing]
            victims = [key for key, each in self._residents.items() if each not in spared]
            if not victims:
                raise OutOfMemory(f"{size_bytes} more bytes would pass the memory limit")
            self._evict(max(victims, key=self._dispensability))
        self._note_peak()
        return slot

    def _note_peak(self) -> None:
        meter = self._work.meter
        meter.peak_bytes = max(meter.peak_bytes, self._pool.used_bytes)

    def _end_round(self, step: range, keys: set[_Key]) -> None:
        """Give back the round's panels that nothing will read again."""
        self._step_start, self._round = step.stop, self._round + 1
        for key in keys & self._residents.keys():
            if not self._residents[key].lease and self._next_use(key) == math.inf:
                self._evict(key)

    def _band(self, tile: Tile, of_b: bool) -> Hashable:
        """Equal bands give equal panels."""
        product, method = self._work.products[tile.part], self._methods[tile.part]
        source, rows = (product.right, tile.columns) if of_b else (product.left, tile.rows)
        form = method.dtype.kind == "c", method.kernel, method.levels, of_b and method.levels
        return source.lease, source.name, source.place(tile.items), rows, form

    def _bands(self, task: Task) -> set[Hashable]:
        return {self._band(tile, of_b) for tile in task.tiles for of_b in (False, True)}

    def _next_use(self, key: _Key) -> float:
        band, step = key
        inner = self._current.get(band)
        if inner and step.start in inner and step.start >= self._step_start:
            return self._position
        uses = self._uses.get(band, deque())
        while uses and uses[0][0] <= self._position:
            uses.popleft()
        return next((position for position, inner in uses if step.start in inner), math.inf)

    def _dispensability(self, key: _Key) -> tuple[float, ...]:
        """Kernels of the last two rounds may still be reading, and reuse would wait for them."""
        resident = self._residents[key]
        recency = max(0, resident.last_round - self._round + 2)
        return -recency, self._next_use(key), resident.lease is None, key[1].start

    def _evict(self, key: _Key) -> None:
        self._pool.give(self._residents.pop(key).slot)
