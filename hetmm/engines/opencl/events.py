"""Waiting for commands, checking that they succeeded, and timing them."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

import pyopencl as cl

from hetmm.engines.meter import ACTIVITIES, MULTIPLY, Meter
from hetmm.errors import EngineFault, OutOfMemory

_NAP_SECONDS = 2e-5
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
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


def is_done(event: cl.Event) -> bool:
    return bool(event.get_info(_STATUS) <= 0)


def wait(event: cl.Event, nap: bool) -> None:
    """Wait, and raise unless the command succeeded.

    `nap` suits long waits on drivers whose own wait spins a core that packing could use.
    """
    while nap and not is_done(event):
        time.sleep(_NAP_SECONDS)
    if not is_done(event):
        event.wait()
    if (status := event.get_info(_STATUS)) < 0:
        kind = OutOfMemory if status in _OUT_OF_MEMORY else EngineFault
        raise kind(f"a command ended with status {status}")


@dataclass(slots=True)
class Command:
    """Something enqueued, with what to count once it is known to have succeeded."""

    activity: str
    event: cl.Event
    kernel: str = ""
    flops: int = 0
    enqueued: float = field(default_factory=time.perf_counter)


class Auditor:
    """Retires commands into a meter. Only one thread uses it."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._busy_until = dict.fromkeys(ACTIVITIES, 0)

    def retire(self, command: Command, nap: bool) -> None:
        event, activity = command.event, command.activity
        wait(event, nap)
        start = event.get_profiling_info(cl.profiling_info.START)
        stop = event.get_profiling_info(cl.profiling_info.END)
        # Commands of two queues may run at once, and that time counts once.
        shared = max(0, min(stop, self._busy_until[activity]) - start)
        self._busy_until[activity] = max(stop, self._busy_until[activity])
        began = 0.0
        if self._meter.intervals is not None:  # place the device's clock against the host's
            queued = event.get_profiling_info(cl.profiling_info.QUEUED)
            began = command.enqueued + (start - queued) * 1e-9
        self._meter.spent(activity, began, began + (stop - start) * 1e-9, shared * 1e-9)
        if activity == MULTIPLY:
            self._meter.launches[command.kernel] += 1
            self._meter.multiplied(command.flops)
