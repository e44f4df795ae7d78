"""The direct path: a brief product or group of plain matrices, as a fixed list of commands.

A product that has gone through the pipeline opens the path for all shapes of its class. Each
block and tile has a buffer of its own, and each chunk a place in the staging memory, so nothing is
left to decide. A shape's commands are written as they first run, and kept for the next time.
Timing each would make a call half as long again, so the queues are untimed. `cost.goes_direct` has
the limits on the plan and its size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.commands import STATUS, Commands, wait
from hetmm.engines.opencl.kernels.multiply import Layout, Panel, Target
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.methods import Method
from hetmm.engines.opencl.script import Load, Scripts
from hetmm.engines.opencl.transfers import Transfers, chunks
from hetmm.engines.protocol import Meter, Work
from hetmm.host.scattered import Matrices
from hetmm.host.table import JOBS
from hetmm.operands.sink import Sink
from hetmm.planning.blocking import LAUNCHES_AT_ONCE, UPLOAD_BUFFERS, footprint
from hetmm.planning.shapes import Tile, divide_under
from hetmm.profiles.kernels import Extent

_PACKS_AHEAD = 2  # beginning more would delay the first upload
_MOST_SHAPES = 64
_UP, _PREPARE, _DOWN, _MULTIPLY = range(4)  # the queues. Tiles take turns on the last two

_Enqueue = Callable[[cl.CommandQueue, Any], cl.Event]
_Command = tuple[_Enqueue, cl.CommandQueue, list[int] | None, int | None]
"""What to enqueue and where, the commands on other queues that it awaits, and the pack it sends."""

_Key = tuple[bool, range, range]
"""Of a block: whether it is of B, its rows, and its step."""


def prepare(work: Work, scripts: Scripts, commands: Commands, transfers: Transfers) -> None:
    """Open the path for products like the one that has just run, if its data was ordinary."""
    signature = work.products[0].signature
    if not (signature and work.lane.direct and (script := scripts.repeated(work))):
        return
    loads = [each for each in script if isinstance(each, Load)]
    extent = reduce(Extent.joined, [load.resident.extent for load in loads])
    path = DirectPath(work, loads[0].method, scripts, commands.untimed, transfers)
    if work.meter.bytes_packed == work.meter.bytes_to_device and path.takes(extent):  # none pinned
        scripts.direct_calls[signature] = path


class _Block(NamedTuple):
    layout: Layout
    packs: range
    twin: _Key | None
    """In A @ A, the other side's block that is made from the same upload."""


class _Shape:
    """The copies and commands of products of one shape and layout."""

    def __init__(self, tiles: list[tuple[range, range]], steps: list[range]) -> None:
        self.tiles, self.steps = tiles, steps
        self.blocks: dict[_Key, _Block] = {}
        """Those that are uploaded."""
        self.packs: list[tuple[bool, Any, bool, np.ndarray]] = []
        """Whether each chunk is of B, its index there, whether to transpose it, and its staging."""
        self.unpacks: list[tuple[int, Any, Tile, np.ndarray]] = []
        """The command that brings each chunk, its index in C, its part of C, and its staging."""
        self.commands: list[_Command] = []
        self.users: dict[Slot | None, list[int]] = {}
        """The command that last wrote each buffer, and those that have read it since."""
        self.meter: Meter


class DirectPath:
    def __init__(
        self,
        work: Work,
        method: Method,
        scripts: Scripts,
        queues: Sequence[cl.CommandQueue],
        transfers: Transfers,
    ) -> None:
        product, tasks = work.products[0], work.lane.tasks
        problem, self._blocking = product.problem, work.lane.blockings[0]
        self._signature, self._items = product.signature, range(problem.count)
        self._symmetric = problem.symmetric
        self._method, self._scripts, self._transfers = method, scripts, transfers
        self._queues, self._sizes = queues, footprint(problem, self._blocking)
        self._largest = float(np.finfo(method.dtype).max) ** 0.3  # no sum of such terms overflows
        self._shapes: dict[Hashable, _Shape] = {}
        self.meter = self._timed = work.meter
        """Of the latest call. Timing its commands would make a call half as long again."""

        # A given recursion point cuts where `divide_under` would not, so the plan's cuts are kept.
        def distinct(spans: Iterable[range]) -> list[range]:
            return sorted(set(spans), key=lambda span: span.start)

        self._cuts = (
            {problem.m: distinct([task.tiles[0].rows for task in tasks])},
            {problem.n: distinct([task.tiles[0].columns for task in tasks])},
            {problem.k: list(tasks[0].steps(self._blocking.depth))},
        )

    def takes(self, extent: Extent) -> bool:
        """Whether the kernel takes any pair of blocks within the extent, unscaled."""
        guard, least = self._method.guard, self._method.least_magnitude
        plain = least <= extent.smallest and extent.largest <= self._largest
        plain = plain and guard.shift(extent) == 0
        return plain and guard.multiplies(extent, extent, 0, self._blocking.depth)

    def run(self, a: Matrices, b: Matrices, c: Matrices, sink: Sink | None) -> bool:
        """False, with nothing written, if memory is short or the guard refuses this data."""
        (packing, unpacking), operands = self._transfers.channels, (a, b.swapaxes(-1, -2))
        commands: Iterable[_Command]
        if shape := self._shapes.get(key := (a.shape, a.strides, b.shape, b.strides, a is b)):
            commands = shape.commands
        elif (shape := self._cut(*operands, squared=a is b)) and (slots := self._borrow(shape)):
            commands = self._write(shape, slots)
        else:
            return False

        first, begun, events = packing.last + 1, 0, list[cl.Event]()
        for enqueue, queue, after, pack in commands:
            if pack is not None:
                for of_b, index, transposed, staged in shape.packs[begun : pack + _PACKS_AHEAD + 1]:
                    piece = operands[of_b][index]
                    packing.start_packing(staged, piece.swapaxes(1, 2) if transposed else piece)
                    begun += 1
                packing.finish(first + pack)
            events.append(enqueue(queue, after and [events[each] for each in after]))
            if len(shape.tiles) > 1:
                queue.flush()
        self._shapes[key], self.meter = shape, shape.meter

        # The device works meanwhile. If the guard refuses, what it computes is never read.
        if not self.takes(packing.extent(first + begun - 1, since=first)):
            for event in events:
                wait(event)
            return False
        checked = 0
        for position, index, piece, staged in shape.unpacks:
            # What is added to C cannot be done again, so no fault may come after the first write.
            needed = len(events) - 1 if sink and sink.reads else position
            if needed >= checked:
                wait(events[needed], events)
            for event in events[checked:needed]:  # a read can succeed after a kernel that failed
                if event.get_info(STATUS):
                    wait(event)
            checked = needed + 1
            if sink:
                sink.write(piece, staged, unpacking)
            else:
                unpacking.start_copy(c[index], staged)
        unpacking.settle()
        return True

    def _cut(self, left: Matrices, right: Matrices, squared: bool) -> _Shape | None:
        """The tiles, in growing squares, and the chunks of the blocks in their order of use."""
        blocking, dtype = self._blocking, self._method.dtype
        lengths = left.shape[-2], right.shape[-2], left.shape[-1]
        limits = blocking.shape.rows, blocking.shape.columns, blocking.depth
        for cuts, length, limit in zip(self._cuts, lengths, limits, strict=True):
            if length not in cuts:
                whole = range(length)
                cuts[length] = [whole] if length <= limit else list(divide_under(whole, limit))
        rows, columns, steps = map(dict.__getitem__, self._cuts, lengths)
        if self._symmetric and rows != columns:
            return None
        places = itertools.product(range(len(rows)), range(len(columns)))
        order = sorted([(max(i, j), j >= i, min(i, j), i, j) for i, j in places])
        tiles = [(rows[i], columns[j]) for *_, i, j in order if j >= i or not self._symmetric]
        shape = _Shape(tiles, steps)

        memory = self._transfers.staging(left.nbytes + right.nbytes, 0)[0]
        offset, twins = 0, set[_Key | None]()
        for tile, step, side in itertools.product(tiles, steps, (False, True)):
            of_b = side and not self._symmetric
            if (key := (of_b, span := tile[side], step)) in shape.blocks or key in twins:
                continue
            operand = right if of_b else left
            items, (down, across) = math.prod(operand.shape[:-2]), operand.strides[-2:]
            rows_first = len(span) == 1 or (len(step) > 1 and abs(across) <= abs(down))
            lines, entries = (span, step) if rows_first else (step, span)
            first = len(shape.packs)
            for line, size in chunks((items, len(lines), len(entries)), dtype.itemsize):
                (item, line), staged = (
                    divmod(line, len(lines)),
                    np.ndarray(size, dtype, memory, offset),
                )
                planes = slice(item, item + size[0]) if operand.ndim == 3 else np.newaxis
                start = lines.start + line
                index = slice(start, start + size[1]), slice(entries.start, entries.stop)
                index = index if rows_first else index[::-1]
                shape.packs.append((of_b, (planes, *index), not rows_first, staged))
                offset += staged.nbytes
            twin, others = (not of_b, step, span), rows if of_b else columns
            shares = squared and span in steps and step in others and twin not in shape.blocks
            shares = shares and not self._symmetric  # a 1 × 1 matrix by itself is both
            layout = Layout(items, len(span), len(step), rows_first)
            packs = range(first, len(shape.packs))
            shape.blocks[key] = _Block(layout, packs, twin if shares else None)
            twins.add(shape.blocks[key].twin)
        return shape if len(shape.packs) <= JOBS else None

    def _borrow(self, shape: _Shape) -> list[list[Slot]] | None:
        """Buffers by their roles, which are those of a script, so that the two can share them."""
        sizes, scripts = self._sizes, self._scripts
        rows, columns = (
            len(set(spans)) * len(shape.steps) for spans in zip(*shape.tiles, strict=True)
        )
        ((result, tile_bytes),) = sizes.tile_buffers.items()
        wanted = (
            ("upload", sizes.upload_bytes, min(UPLOAD_BUFFERS, len(shape.blocks))),
            ("side False", sizes.left_bytes, rows),
            ("side True", sizes.right_bytes, 0 if self._symmetric else columns),
            (result, tile_bytes, len(shape.tiles)),
        )
        slots = scripts.lend(wanted, self._blocking.memory_bytes, self._queues[0].context)
        if self._signature not in scripts.direct_calls or len(self._shapes) >= _MOST_SHAPES:
            self._shapes = {}  # a buffer was freed to make room, and they may refer to it
            scripts.direct_calls[self._signature] = self
        return slots

    def _write(self, shape: _Shape, slots: list[list[Slot]]) -> Iterator[_Command]:
        uploads, *sides, results = slots
        kernel, dtype, turns = self._method.kernel, self._method.dtype, itertools.cycle(uploads)
        panels: dict[_Key, tuple[Panel, Slot]] = {}
        free, add = list(map(iter, sides)), partial(self._add, shape)

        def load(key: _Key) -> Iterator[_Command]:
            (layout, packs, twin), upload, offset = shape.blocks[key], next(turns), 0
            for pack in packs:
                staged = shape.packs[pack][-1]
                yield add(_UP, _Copy(upload.buffer, staged, dst_offset=offset), (), upload, pack)
                offset += staged.nbytes
            for each, its in (
                [(key, layout), (twin, layout.transposed)] if twin else [(key, layout)]
            ):
                slot = next(free[each[0]])
                panels[each] = Panel(slot.buffer, its), slot
                for launch in kernel.prepare(upload.buffer, panels[each][0]):
                    yield add(_PREPARE, launch, (upload,), slot)

        items, symmetric, inner = self._items, self._symmetric, range(shape.steps[-1].stop)
        tiles = [Tile(items, rows, columns, inner, symmetric) for rows, columns in shape.tiles]
        entries = len(items) * sum([len(rows) * len(columns) for rows, columns in shape.tiles])
        memory, offset = self._transfers.staging(0, entries * dtype.itemsize)[1], 0
        for turn, (tile, result) in enumerate(zip(tiles, results, strict=True), 1):
            _, rows, columns, *_ = tile
            for step in shape.steps:
                for key in (keys := [(False, rows, step), (not symmetric, columns, step)]):
                    if key not in panels:
                        yield from load(key)
                (left, left_slot), (right, right_slot) = panels[keys[0]], panels[keys[1]]
                role = _MULTIPLY + turn % LAUNCHES_AT_ONCE
                target = Target(result.buffer, step.start > 0, symmetric and rows == columns)
                for launch in kernel.multiply(left, right, target):
                    yield add(role, launch, (left_slot, right_slot), result)
            for line, size in chunks(tile.shape, dtype.itemsize):
                piece, staged = tile.piece(line, size), np.ndarray(size, dtype, memory, offset)
                planes, *index = [slice(span.start, span.stop) for span in piece[:3]]
                place = planes if len(items) > 1 else np.newaxis, *index
                shape.unpacks.append((len(shape.commands), place, piece, staged))
                copy = _Copy(staged, result.buffer, src_offset=line * staged.strides[1])
                yield add(_DOWN, copy, (result,))
                offset += staged.nbytes
        shape.meter = self._counted(shape, entries, sum([x.terms for x in tiles]), slots)

    def _add(
        self,
        shape: _Shape,
        role: int,
        enqueue: _Enqueue,
        reads: Sequence[Slot],
        writes: Slot | None = None,
        pack: int | None = None,
    ) -> _Command:
        """One tile needs only one queue, which keeps its commands in order."""
        commands, users, queue, after = shape.commands, shape.users, self._queues[0], []
        if len(shape.tiles) > 1:
            queue, awaited = self._queues[role], users.get(writes, [])[:]
            for slot in reads:
                awaited.append(users[slot][0])
                users[slot].append(len(commands))
            for each in awaited:
                if commands[each][1] is not queue:
                    after.append(each)
            if writes:
                users[writes] = [len(commands)]
        commands.append(command := (enqueue, queue, after or None, pack))
        return command

    def _counted(self, shape: _Shape, entries: int, terms: int, slots: list[list[Slot]]) -> Meter:
        """Its times are those of the call that opened the path, in proportion to the flops."""
        timed, meter = self._timed, Meter(self._timed.name, self._timed.kind, tracing=False)
        meter.flops = 2 * terms
        meter.launches = {self._method.kernel.name: len(shape.tiles) * len(shape.steps)}
        meter.bytes_to_device = meter.bytes_packed = sum([x[-1].nbytes for x in shape.packs])
        meter.bytes_from_device = entries * self._method.dtype.itemsize
        meter.peak_bytes = sum([x.size_bytes for each in slots for x in each])
        meter.seconds = {name: x * meter.flops / timed.flops for name, x in timed.seconds.items()}
        meter.largest_term = self._largest**2
        return meter


class _Copy:
    """A transfer that is enqueued as a `Launch` is."""

    def __init__(self, target: Any, source: Any, **offset: int) -> None:
        self._ends, self._offset = (target, source), offset

    def __call__(self, queue: cl.CommandQueue, after: Any) -> cl.Event:
        return cl.enqueue_copy(
            queue, *self._ends, is_blocking=False, wait_for=after, **self._offset
        )
