"""A device's queues: orders commands by the buffers they use, checks that they succeeded."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Sequence

import pyopencl as cl

from hetmm.engines.opencl.clock import tick_seconds
from hetmm.engines.opencl.kernels.programs import Launch
from hetmm.engines.opencl.memory import Slot
from hetmm.engines.protocol import ACTIVITIES, DOWNLOAD, MULTIPLY, PREPARE, Meter
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.planning.blocking import LAUNCHES_AT_ONCE

STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
"""Above 0 while a command is under way, and below 0 if it failed."""

_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class faults:
    """Turns the driver's errors into the runtime's.

    Made from a generator, it would form a cycle with the error, and so keep the operands alive.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, cl.Error):
            no_memory = isinstance(error, cl.MemoryError) or _code(error) in _OUT_OF_MEMORY
            kind = OutOfMemory if no_memory else EngineFault
            raise kind(str(error).strip().partition("\n")[0]) from error


def _code(error: cl.Error) -> int | None:
    try:
        return int(error.code)
    except (AttributeError, TypeError):  # pyopencl raises some errors with only a message
        return None


def profiled_queue(context: cl.Context) -> cl.CommandQueue:
    return cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def wait(event: cl.Event, earlier: Iterable[cl.Event] = ()) -> None:
    """Raise unless the command succeeds. Polling alone would not make its writes visible.

    A wait's own error says only that some command failed. So does the status of a command that
    awaited one of the `earlier`, which are looked at for the cause.
    """
    try:
        if event.get_info(STATUS) >= 0:
            event.wait()
    except cl.Error:
        if event.get_info(STATUS) >= 0:
            raise
    if (status := event.get_info(STATUS)) < 0:
        if status == cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST:
            causes = (each.get_info(STATUS) for each in earlier)
            status = next((x for x in causes if x < 0 and x != status), status)
        kind = OutOfMemory if status in _OUT_OF_MEMORY else EngineFault
        raise kind(f"a command ended with status {status}")


Command = tuple[str, cl.Event, float, str, int]
"""Its activity, its event, when it was enqueued or 0 if it is untimed, and any kernel and flops."""


class Commands:
    """Those that are enqueued, until each is seen to have succeeded and is counted."""

    def __init__(self, context: cl.Context) -> None:
        self._queues = [profiled_queue(context) for _ in range(3 + LAUNCHES_AT_ONCE)]
        self.up, self.prepare, self.down, *self.multiply = self._queues
        self._tick_seconds = tick_seconds(self.up)
        self.untimed = [cl.CommandQueue(context) for _ in self._queues]
        """For direct calls, and for the arithmetic of factorizations."""
        self.unchecked: deque[Command] = deque()
        """In order, but for downloads, which their owner checks."""
        self.checked = 0
        """How many have left `unchecked`."""

    def begin(self, meter: Meter) -> None:
        self.meter = meter
        self._busy_until = dict.fromkeys(ACTIVITIES, 0)
        self._touched: set[Slot] = set()

    def after(self, reads: Sequence[Slot], writes: Slot | None) -> list[cl.Event]:
        """The events that a command on these buffers must await."""
        events = [*writes.users.values()] if writes else []
        for slot in reads:
            events += slot.writer
        return events

    def launch(
        self,
        launches: Sequence[Launch],
        queue: cl.CommandQueue,
        reads: Sequence[Slot],
        writes: Slot,
        kernel: str = "",
        flops: int = 0,
    ) -> None:
        """Those of a multiply name their `kernel`, and count as one. Any others are preparing."""
        activity, after = MULTIPLY if kernel else PREPARE, self.after(reads, writes)
        for launch in launches[:-1]:
            self.unchecked.append((activity, launch(queue, after), time.perf_counter(), "", 0))
            after = []
        self.enqueued(activity, queue, launches[-1](queue, after), reads, writes, kernel, flops)

    def enqueued(
        self,
        activity: str,
        queue: cl.CommandQueue,
        event: cl.Event,
        reads: Sequence[Slot],
        writes: Slot | None,
        kernel: str = "",
        flops: int = 0,
    ) -> Command:
        command = activity, event, time.perf_counter(), kernel, flops
        queue.flush()
        for slot in reads:
            slot.users[id(queue)] = event
        self._touched.update(reads)
        if writes:
            self.unchecked.append(command)
            writes.users, writes.writer = {id(queue): event}, (event,)
            self._touched.add(writes)
        return command

    def check_until(self, count: int) -> None:
        """Wait until so many are `checked`."""
        while self.checked < count:
            self.check(self.unchecked[0])
            self.unchecked.popleft()
            self.checked += 1

    def check_next(self) -> bool:
        """Check the oldest, if it has ended."""
        if not self.unchecked or (status := (command := self.unchecked[0])[1].get_info(STATUS)) > 0:
            return False
        if status or command[2] or command[3]:  # or else there is nothing to raise or to count
            self.check(command)
        self.unchecked.popleft()
        self.checked += 1
        return True

    def check(self, command: Command) -> None:
        (activity, event, enqueued, kernel, flops), meter = command, self.meter
        if activity == DOWNLOAD or event.get_info(STATUS):  # the host reads only downloads
            wait(event, (each[1] for each in self.unchecked))
        if enqueued:
            self._time(activity, event, enqueued)
        if kernel:
            meter.launches[kernel] = meter.launches.get(kernel, 0) + 1
            meter.multiplied(flops)

    def _time(self, activity: str, event: cl.Event, enqueued: float) -> None:
        start, stop = event.get_profiling_info(_START), event.get_profiling_info(_END)
        meter, tick = self.meter, self._tick_seconds
        if meter.intervals is not None:  # place the device's clock against the host's
            began = enqueued + (start - event.get_profiling_info(_QUEUED)) * tick
            meter.intervals.append((began, began + (stop - start) * tick, activity))
        if stop > (busy_until := self._busy_until[activity]):  # two queues' time counts once
            meter.seconds[activity] += (stop - max(start, busy_until)) * tick
            self._busy_until[activity] = stop

    def end(self) -> None:
        """Check the rest, and forget the events, since those of copies hold their arrays."""
        self.check_until(self.checked + len(self.unchecked))
        for slot in self._touched:
            slot.users, slot.writer = {}, ()

    def finish(self) -> None:
        """Wait for everything, whatever becomes of it."""
        for queue in *self._queues, *self.untimed:
            with contextlib.suppress(cl.Error):
                queue.finish()
