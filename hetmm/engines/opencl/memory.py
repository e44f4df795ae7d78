"""A device's buffers: pooled across calls, and never more in total than the limit.

The pool only decides. Its choices are operations of a script, which a pipeline carries out later.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import pyopencl as cl

IDLE_BYTES = 1 << 30
"""What is kept of buffers that the last call did not use."""

_TRIFLE = 4096  # a buffer under this part of the limit is rounded up, so other shapes can use it

_PANEL_ROLES = ("side", "level", "scratch")  # the roles of buffers that only the device touches


@dataclass(eq=False, slots=True)
class Slot:
    """A buffer for one role, and the commands that its next reader and writer must await."""

    role: str
    size_bytes: int
    run: int = -1
    """The latest run that took it."""
    buffer: cl.Buffer = None
    writer: tuple[cl.Event, ...] = ()
    users: dict[int, cl.Event] = field(default_factory=dict)
    """The last on each queue."""
    downloads: int = 0
    """Those that are due, but not yet among its `users`."""

    def allocate(self, context: cl.Context) -> None:
        """Where memory is shared, the host maps uploads and tiles, which must not copy them.

        AMD's, Intel's and Arm's guides all promise that of ALLOC_HOST_PTR, under which the driver
        aligns the memory itself. Panels go without, since an APU reads its own memory faster.
        """
        flags = cl.mem_flags.READ_WRITE
        if context.devices[0].host_unified_memory and not self.role.startswith(_PANEL_ROLES):
            flags |= cl.mem_flags.ALLOC_HOST_PTR
        self.buffer = cl.Buffer(context, flags, self.size_bytes)


class Allocate(NamedTuple):
    slot: Slot


class Free(NamedTuple):
    slot: Slot


class Pool:
    def __init__(self) -> None:
        self.held_bytes = self.used_bytes = self.limit_bytes = self._run = 0
        self.operations: list[Allocate | Free] = []
        """What must be done before the slots that were last taken are used."""
        self._idle: dict[tuple[str, int], deque[Slot]] = defaultdict(deque)

    def begin(self, limit_bytes: int) -> None:
        """`used_bytes` counts what this run has taken or found taken, and has not freed."""
        self.limit_bytes, self._run = limit_bytes, self._run + 1
        self.used_bytes = self.held_bytes - sum(slot.size_bytes for slot in self._idle_slots())

    def take(self, role: str, size_bytes: int, spare: int) -> Slot | None:
        """None if those that are taken leave no room.

        One that was just given back would make its next user wait. So new ones are made until
        there are `spare` more than are needed at once, as far as there is room.
        """
        if size_bytes < self.limit_bytes // _TRIFLE:
            size_bytes = 1 << (size_bytes - 1).bit_length()
        idle = self._idle[role, size_bytes]
        cramped = self.used_bytes + size_bytes > self.limit_bytes
        if idle and (idle[0].run != self._run or len(idle) > spare or cramped):
            slot = idle.popleft()
        elif self.shrink_to(self.limit_bytes - size_bytes):
            self.operations.append(Allocate(slot := Slot(role, size_bytes)))
            self.held_bytes += size_bytes
        else:
            return None
        if slot.run != self._run:
            slot.run = self._run
            self.used_bytes += size_bytes
        return slot

    def give(self, slot: Slot, unused: bool = False) -> None:
        """It goes to the back of the queue, unless it is `unused` since it was taken."""
        slot.run, idle = self._run, self._idle[slot.role, slot.size_bytes]
        idle.insert(0 if unused else len(idle), slot)

    def shrink_to(self, size_bytes: int) -> bool:
        """Free idle buffers, the longest unused first, if that is enough."""
        if self.held_bytes <= size_bytes:
            return True
        slots = sorted(self._idle_slots(), key=lambda slot: -slot.run)
        if self.held_bytes - sum(slot.size_bytes for slot in slots) > size_bytes:
            return False
        while self.held_bytes > size_bytes:
            self._free(slots.pop())
        return True

    def clear(self) -> None:
        for slot in self._idle_slots():
            self._free(slot)

    def _idle_slots(self) -> list[Slot]:
        return [slot for slots in self._idle.values() for slot in slots]

    def _free(self, slot: Slot) -> None:
        idle = self._idle[slot.role, slot.size_bytes]
        idle.remove(slot)
        if not idle:
            del self._idle[slot.role, slot.size_bytes]
        self.held_bytes -= slot.size_bytes
        self.used_bytes -= slot.size_bytes if slot.run == self._run else 0
        self.operations.append(Free(slot))
