"""The direct path: a brief product of plain matrices, as a fixed list of commands.

It is made from a script that has just run well, and holds that script's buffers and kernel
arguments, with a place in the staging memory for every chunk. Running it decides nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.commands import STATUS, Commands, wait
from hetmm.engines.opencl.kernels.multiply import Target
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.opencl.methods import Method
from hetmm.engines.opencl.script import Load, Multiply, Operation, Scripts, Store
from hetmm.engines.opencl.transfers import Transfers, chunks
from hetmm.engines.protocol import Meter, Work
from hetmm.host.table import JOBS
from hetmm.planning.shapes import as_slice
from hetmm.profiles.kernels import Extent

_PACKS_AHEAD = 2  # beginning more would delay the first upload
_UP, _PREPARE, _DOWN, _MULTIPLY = range(4)  # the queues. Tiles take turns on the last two

_Pack = tuple[bool, Any, bool, np.ndarray]
"""Whether it is of B, the chunk's index there, whether to transpose it, and its staging."""


class _Command(NamedTuple):
    enqueue: Callable[..., cl.Event]
    flush: Callable[[], None] | None
    after: list[int] | None
    """The commands on other queues that it awaits."""
    packs: list[_Pack]
    """Those to begin before it."""
    needed: int | None
    """The pack that it uploads."""


def prepare(work: Work, scripts: Scripts, commands: Commands, transfers: Transfers) -> None:
    """Leave a direct call for the product that has just run, if it suits one."""
    signature, script = work.products[0].signature, scripts.repeated(work)
    all_packed = work.meter.bytes_packed == work.meter.bytes_to_device  # none was pinned
    if signature and work.lane.direct and all_packed and script and DirectCall.suits(script):
        scripts.direct_calls[signature] = DirectCall(
            script, work.meter, commands.untimed, transfers
        )


class DirectCall:
    def __init__(
        self,
        script: Sequence[Operation],
        meter: Meter,
        queues: Sequence[cl.CommandQueue],
        transfers: Transfers,
    ) -> None:
        """Only a script that `suits`."""
        self.meter = meter
        """Of the run that it was made from. Timing commands would take half as long again."""
        self._channels = transfers.channels
        one_tile = sum(isinstance(each, Store) for each in script) == 1
        self._queues = queues[:1] if one_tile else queues
        self._packs: list[_Pack] = []
        self._commands: list[_Command] = []
        self._roles: list[int] = []
        self._unpacks: list[tuple[int, Any, np.ndarray]] = []
        """The command that brings each chunk, its index in C, and its staging."""
        self._users: dict[Slot | None, list[int]] = {}
        """The command that last wrote each buffer, and those that have read it since."""

        loads = [each for each in script if isinstance(each, Load)]
        self._method, self._depth = loads[0].method, max(len(load.step) for load in loads)
        up, down = transfers.staging(meter.bytes_to_device, meter.bytes_from_device)
        self._staging = {True: up.view(self._method.dtype), False: down.view(self._method.dtype)}
        for operation in script:
            if isinstance(operation, Load):
                self._load(operation)
            elif isinstance(operation, Multiply):
                self._multiply(operation)
            elif isinstance(operation, Store):
                self._store(operation)
        uploads = [command for command in self._commands if command.needed is not None]
        for index, pack in enumerate(self._packs):
            uploads[max(0, index - _PACKS_AHEAD)].packs.append(pack)

    @staticmethod
    def suits(script: Sequence[Operation]) -> bool:
        """Whether it has few enough chunks, and the data that it has just had was ordinary."""
        loads = [each for each in script if isinstance(each, Load)]
        method, layouts = loads[0].method, [load.resident.panel.layout for load in loads]
        count = sum(len(chunks((1, x.rows, x.depth), method.dtype.itemsize)) for x in layouts)
        extent = reduce(Extent.joined, (load.resident.extent for load in loads))
        few = count <= JOBS * 3 // 4  # a transposed block may be cut a little finer
        return few and _is_ordinary(extent, method, max(x.depth for x in layouts))

    def run(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> bool:
        """False, with nothing written, if the guard wants anything else of this data."""
        (packing, unpacking), operands, first = self._channels, (a, b.T), self._channels[0].last + 1
        events: list[cl.Event] = []
        for enqueue, flush, after, packs, needed in self._commands:
            for of_b, index, transposed, staged in packs:
                piece = operands[of_b][index]
                packing.start_packing(staged, piece.swapaxes(1, 2) if transposed else piece)
            if needed is not None:
                packing.finish(first + needed)
            events.append(enqueue(wait_for=after and [events[each] for each in after]))
            if flush:
                flush()

        # The device works meanwhile. If the guard refuses, what it computes is never read.
        extent = packing.extent(first + len(self._packs) - 1, since=first)
        if not _is_ordinary(extent, self._method, self._depth):
            cl.wait_for_events(events)
            return False
        checked = 0
        for position, index, staged in self._unpacks:
            wait(events[position])
            for event in events[checked:position]:  # a read can succeed after a kernel that failed
                if event.get_info(STATUS):
                    wait(event)
            checked = position + 1
            unpacking.start_copy(c[index], staged)
        unpacking.settle()
        return True

    def _load(self, load: Load) -> None:
        panel, upload = load.resident.panel, load.scratch[0]
        rows = load.tile.columns if load.of_b else load.tile.rows
        transposed = not panel.layout.rows_first
        lines, entries = (load.step, rows) if transposed else (rows, load.step)
        for first, staged in self._staged(len(lines), len(entries), up=True):
            spans = as_slice(lines[first : first + staged.shape[1]]), as_slice(entries)
            index = np.newaxis, *(spans[::-1] if transposed else spans)
            copy = partial(_copy, upload.buffer, staged, dst_offset=first * staged[0, 0].nbytes)
            self._add(_UP, copy, (), upload, needed=len(self._packs))
            self._packs.append((load.of_b, index, transposed, staged))
        for resident in filter(None, (load.resident, load.twin)):
            for launch in load.method.kernel.prepare(upload.buffer, resident.panel):
                self._add(_PREPARE, launch.bound, (upload,), resident.slot)

    def _multiply(self, step: Multiply) -> None:
        left, right, (slot,) = step.left.resident, step.right.resident, step.target.slots.values()
        target = Target(slot.buffer, accumulate=step.left.step.start > 0)
        for launch in step.left.method.kernel.multiply(left.panel, right.panel, target):
            self._add(_MULTIPLY + step.target.turn, launch.bound, (left.slot, right.slot), slot)

    def _store(self, store: Store) -> None:
        tile, (slot,) = store.target.tile, store.target.slots.values()
        for first, staged in self._staged(len(tile.rows), len(tile.columns), up=False):
            rows = as_slice(tile.rows[first : first + staged.shape[1]])
            index = np.newaxis, rows, as_slice(tile.columns)
            self._unpacks.append((len(self._commands), index, staged))
            copy = partial(_copy, staged, slot.buffer, src_offset=first * staged[0, 0].nbytes)
            self._add(_DOWN, copy, (slot,))

    def _staged(self, lines: int, entries: int, up: bool) -> Iterator[tuple[int, np.ndarray]]:
        """The first line of each chunk, and the next stretch of staging memory for it."""
        for first, shape in chunks((1, lines, entries), self._method.dtype.itemsize):
            staged, self._staging[up] = np.split(self._staging[up], [math.prod(shape)])
            yield first, staged.reshape(shape)

    def _add(
        self,
        role: int,
        bind: Callable[[cl.CommandQueue], Callable[..., cl.Event]],
        reads: Sequence[Slot],
        writes: Slot | None = None,
        needed: int | None = None,
    ) -> None:
        role, position = role % len(self._queues), len(self._commands)
        after = [self._users[slot][0] for slot in reads] + self._users.get(writes, [])
        after = [each for each in after if self._roles[each] != role]
        flush = self._queues[role].flush if len(self._queues) > 1 else None
        self._commands.append(_Command(bind(self._queues[role]), flush, after or None, [], needed))
        self._roles.append(role)
        for slot in reads:
            self._users[slot].append(position)
        if writes:
            self._users[writes] = [position]


def _is_ordinary(extent: Extent, method: Method, depth: int) -> bool:
    """Whether the method's own kernel takes any pair of blocks within the extent, unscaled."""
    guard = method.guard
    unscaled = guard.shift(extent) == 0 and extent.smallest >= method.least_magnitude
    return unscaled and guard.multiplies(extent, extent, 0, depth)


def _copy(
    target: Any, source: Any, queue: cl.CommandQueue, **offset: int
) -> Callable[..., cl.Event]:
    return partial(cl.enqueue_copy, queue, target, source, is_blocking=False, **offset)
