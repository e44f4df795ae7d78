"""Runs a script on one thread. The guards are applied here.

    pack ─► upload ─► prepare ─► multiply ─► epilogues ─► download ─► check ─► unpack

The helpers pack and unpack, and the device does the rest. This thread only starts things: it reads
the script ahead so that the helpers always have work, and whenever it must wait, it moves finished
tiles along.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import pyopencl as cl

from hetmm.engines.opencl.commands import STATUS, Commands, wait
from hetmm.engines.opencl.kernels.guarded import Guarded
from hetmm.engines.opencl.kernels.multiply import Layout, Panel, Target, stored_as
from hetmm.engines.opencl.memory import Allocate, Free, Slot
from hetmm.engines.opencl.script import Load, Multiply, Operation, Resident, Store
from hetmm.engines.opencl.transfers import Transfers, Upload
from hetmm.engines.opencl.waiting import Idling
from hetmm.engines.protocol import Stopped, Work
from hetmm.errors import EngineFault
from hetmm.planning import winograd
from hetmm.planning.blocking import sums_at

_OPERATIONS_AHEAD = 64
_PACKS_AHEAD = 3  # enough to keep the helpers busy while this thread enqueues
_COMMANDS_AHEAD = 96  # bounds how long the device stays busy with a job that was cancelled


_Block = tuple[Layout, list[Upload]]


class Pipeline:
    """Lasts for one run of an engine."""

    def __init__(
        self,
        work: Work,
        script: Iterator[Operation | None],
        on_cpu: bool,
        commands: Commands,
        transfers: Transfers,
    ) -> None:
        self._work, self._commands, self._transfers = work, commands, transfers
        self._script: Iterator[Operation | None] | None = script
        self._ahead: deque[tuple[Operation, _Block | None]] = deque()
        self._idling = Idling(commands, transfers, may_spin=work.alone and not on_cpu)
        self._guarded: set[Guarded] = set()

    def run(self) -> None:
        """After a fault it still commits the tiles that were finished."""
        commands = self._commands
        try:
            while self._ahead or self._script:
                if not self._ahead or len(commands.unchecked) > _COMMANDS_AHEAD:
                    self._wait()
                    continue
                operation, block = self._ahead.popleft()
                _RUN[type(operation)](self, operation, block)
        except (cl.Error, EngineFault):
            with contextlib.suppress(cl.Error, EngineFault, Stopped):
                self._drain()
            raise
        finally:
            self._transfers.finish_shared()
        self._drain()

    def _drain(self) -> None:
        transfers, commands = self._transfers, self._commands
        while transfers.due or transfers.arriving:
            if not transfers.collect(self._work):
                self._rest()
        transfers.end()
        commands.end()
        for kernel in self._guarded:
            commands.meter.credit(kernel.refusals(commands.down), kernel.name, kernel.reserve.name)

    def _advance(self) -> bool:
        """Do something that needs no waiting, if there is any such thing."""
        transfers = self._transfers
        if self._read_ahead() or (
            (transfers.due or transfers.arriving or transfers.landing)
            and transfers.collect(self._work)
        ):
            self._idling.end()
            return True
        return False

    def _read_ahead(self) -> bool:
        """Have one more chunk packed, reading the script as far as that takes."""
        if self._transfers.unpacked:
            return self._transfers.pack_next(self._work)
        waiting = len(self._ahead)
        while self._script and len(self._ahead) < _OPERATIONS_AHEAD:
            operation: Any = next(self._script, False)
            if not operation:
                self._script = self._script if operation is None else None
                break
            if isinstance(operation, Load):
                self._ahead.append((operation, self._read(operation)))
                self._transfers.pack_next(self._work)
                break
            self._ahead.append((operation, None))
        return len(self._ahead) > waiting

    def _wait(self) -> None:
        if not self._advance():
            self._rest()

    def _rest(self) -> None:
        self._work.check()
        self._idling.rest()

    def _await(self, event: cl.Event) -> None:
        while event.get_info(STATUS) > 0:
            self._wait()
        wait(event)

    def _await_downloads(self, slot: Slot) -> None:
        while slot.downloads:
            self._wait()

    def _allocate(self, operation: Allocate, _: None) -> None:
        operation.slot.allocate(self._commands.up.context)

    def _free(self, operation: Free, _: None) -> None:
        self._await_downloads(slot := operation.slot)
        for event in tuple(slot.users.values()):  # until then the memory is not really free
            self._await(event)
        slot.buffer.release()

    def _read(self, load: Load, first: bool = False) -> _Block:
        """Get a block from its source, and queue it for packing as it lies."""
        tile, product, dtype = load.tile, self._work.products[load.tile.part], load.dtype
        source, rows = (product.right, tile.columns) if load.of_b else (product.left, tile.rows)
        block = source.read(tile.items, rows, load.step)
        (items, height, depth), (_, down, across) = block.shape, block.strides
        rows_first = height == 1 or (depth > 1 and abs(across) <= abs(down))
        reals = 2 if dtype.kind == "c" else 1
        lines = block if rows_first else block.swapaxes(1, 2)
        layout = Layout(items, height * reals, depth, rows_first, reals, stored_as(dtype))
        uploads = self._transfers.expect(lines, dtype, first, load.method.needs_extents)
        if self._work.lane.sharers > 1 and not self._work.alone:
            matrices = id(source.lease), source.name, source.place(tile.items)
            for upload in uploads:
                upload.key = matrices, rows, load.step, rows_first, dtype, upload.offset
        return layout, uploads

    def _load(self, load: Load, block: _Block, fast: bool = True) -> None:
        (layout, uploads), resident = block, load.resident
        commands, transfers, scratch = self._commands, self._transfers, load.scratch
        for upload in uploads:
            while upload.job is None:
                self._wait()
            while (
                len(transfers.packing) < _PACKS_AHEAD or not transfers.is_ready(upload)
            ) and self._advance():
                pass
            found = transfers.send(upload, scratch[0], self._await)
            resident.extent = resident.extent.joined(found) if upload.offset else found
            commands.meter.bytes_to_device += upload.size_bytes
        self._prepare(load, resident, layout, load.of_b, fast)
        if load.twin:
            load.twin.extent = resident.extent
            self._prepare(load, load.twin, layout.transposed, not load.of_b, fast)

    def _prepare(
        self, load: Load, resident: Resident, layout: Layout, of_b: bool, fast: bool
    ) -> None:
        method, commands, (source, *targets) = load.method, self._commands, load.scratch
        resident.shift = method.guard.shift(resident.extent)
        resident.fast = fast and resident.shift is not None
        queue = commands.prepare
        for target in targets if resident.fast else ():
            layout, launch = method.passes.expand(source.buffer, target.buffer, layout, of_b)
            commands.launch([launch], queue, (source,), target)
            source = target
        kernel, slot = method.kernel if resident.fast else method.fallback, resident.slot
        resident.panel = Panel(slot.buffer, layout, (resident.shift or 0) if resident.fast else 0)
        commands.launch(kernel.prepare(source.buffer, resident.panel), queue, (source,), slot)

    def _multiply(self, operation: Multiply, _: None) -> None:
        self._work.check()
        method, target, commands = operation.left.method, operation.target, self._commands
        left, right = operation.left.resident, operation.right.resident
        target.declined |= min(left.extent.smallest, right.extent.smallest) < method.least_magnitude
        if target.declined:
            return
        meter, term = commands.meter, left.extent.largest * right.extent.largest
        meter.largest_term = math.inf if math.isnan(term) else max(meter.largest_term, term)
        fast = False
        if left.shift is not None and right.shift is not None:
            shift, depth = left.shift + right.shift, len(operation.left.step)
            fast = method.guard.multiplies(left.extent, right.extent, shift, depth)
        for load in operation.left, operation.right:
            if load.resident.fast != fast:
                self._load(load, self._read(load, first=True), fast)

        kernel, levels = (method.kernel, method.levels) if fast else (method.fallback, 0)
        name = sums_at(levels)
        slot, queue, scratch = target.slots[name], commands.multiply[target.turn], operation.scratch
        self._await_downloads(slot)
        where = Target(
            slot.buffer, name in target.filled, operation.upper, scratch and scratch.buffer
        )
        launches = kernel.multiply(left.panel, right.panel, where)
        used = (left.slot, right.slot, scratch) if scratch else (left.slot, right.slot)
        flops = operation.flops * 7**levels // 8**levels
        commands.launch(launches, queue, used, slot, kernel.name, flops)
        target.filled.add(name)
        if isinstance(kernel, Guarded):
            self._guarded.add(kernel)

    def _store(self, operation: Store, _: None) -> None:
        opened, commands = operation.target, self._commands
        tile, filled, declined = opened.tile, opened.filled, opened.declined
        opened.filled, opened.declined = set(), False
        if declined:
            self._work.decline(tile)
            return
        queue = commands.multiply[opened.turn]
        for kind, source_name, target_name, level in operation.sizes.epilogues:
            if source_name in filled:
                source, target = opened.slots[source_name], opened.slots[target_name]
                rows, columns = (winograd.halved(len(x), level) for x in (tile.rows, tile.columns))
                shape = len(tile.items) * 7**level, rows, columns
                self._await_downloads(target)
                epilogue = getattr(operation.method.passes, kind)
                launch = epilogue(source.buffer, target.buffer, shape, add=target_name in filled)
                commands.launch([launch], queue, (source,), target)
                filled.add(target_name)
        result = next(reversed(opened.slots.values()))
        self._transfers.fetch(self._work, tile, result, operation.method.dtype)
        self._transfers.collect(self._work)


_RUN: dict[type, Callable[[Pipeline, Any, Any], None]] = {
    Allocate: Pipeline._allocate,
    Free: Pipeline._free,
    Load: Pipeline._load,
    Multiply: Pipeline._multiply,
    Store: Pipeline._store,
}
