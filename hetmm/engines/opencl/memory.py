"""A device's buffers: pooled across calls, and never more in total than the limit."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import pyopencl as cl

from hetmm.engines.opencl import events

_IDLE_POOL_BYTES = 1 << 30


@dataclass(eq=False, slots=True)
class Slot:
    """A buffer, and the last command on each queue that uses it, for its next writer to await."""

    buffer: cl.Buffer
    size_bytes: int
    users: dict[object, cl.Event] = field(default_factory=dict)
    call: int = 0
    """The latest call that took it."""

    @property
    def after(self) -> list[cl.Event]:
        return list(self.users.values())

    def written(self, queue: cl.CommandQueue, event: cl.Event) -> None:
        """Record a command that waited for all earlier users."""
        self.users = {queue: event}


class Pool:
    """Only one thread uses it."""

    def __init__(self, context: cl.Context) -> None:
        self.limit_bytes = 0
        self.taken_bytes = 0
        self._context = context
        self._held_bytes = 0
        self._call = 0
        self._free: dict[int, deque[Slot]] = {}

    def begin(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._call += 1
        self._make_room(0)

    def take(self, size_bytes: int) -> Slot | None:
        """A buffer of at least this size, or None if those that are taken leave no room."""
        free = self._free.get(size_bytes) or self._roomier(size_bytes)
        has_room = self._held_bytes + size_bytes <= self.limit_bytes
        # One that is still in use would make its next user wait, so a new one is better.
        if free and (not has_room or all(map(events.is_done, free[0].users.values()))):
            slot = free.popleft()
        elif self._make_room(size_bytes):
            slot = Slot(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size_bytes), size_bytes)
            self._held_bytes += size_bytes
        else:
            return None
        slot.call = self._call
        self.taken_bytes += slot.size_bytes
        return slot

    def give(self, slot: Slot) -> None:
        self.taken_bytes -= slot.size_bytes
        self._free.setdefault(slot.size_bytes, deque()).append(slot)

    def trim(self, everything: bool = False) -> None:
        """Keep what the last call used, and a little of earlier calls'. Nothing may be busy."""
        allowance = 0 if everything else _IDLE_POOL_BYTES
        slots = sorted((x for free in self._free.values() for x in free), key=lambda x: -x.call)
        self._free = {}
        for slot in slots:
            slot.users = {}
            if everything or slot.call != self._call:
                allowance -= slot.size_bytes
            if allowance < 0:
                self._release(slot)
            else:
                self._free.setdefault(slot.size_bytes, deque()).append(slot)

    def _roomier(self, size_bytes: int) -> deque[Slot] | None:
        """Somewhat larger buffers will do while memory is plentiful: allocating is slow."""
        if self._held_bytes > self.limit_bytes // 4:
            return None
        sizes = [x for x, free in self._free.items() if free and size_bytes < x <= 2 * size_bytes]
        return self._free[min(sizes)] if sizes else None

    def _make_room(self, size_bytes: int) -> bool:
        if self.taken_bytes + size_bytes > self.limit_bytes and size_bytes:
            return False
        for free in self._free.values():
            while free and self._held_bytes + size_bytes > self.limit_bytes:
                slot = free.popleft()
                for event in slot.users.values():  # until then the memory is not really free
                    events.wait(event, nap=False)
                self._release(slot)
        return True

    def _release(self, slot: Slot) -> None:
        self._held_bytes -= slot.size_bytes
        slot.buffer.release()
