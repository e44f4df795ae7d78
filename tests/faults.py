"""Breaks the real OpenCL engine at a chosen step, where it calls the driver."""

import itertools
import sys
import threading
import traceback
from collections import Counter

import pyopencl as cl

from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.memory import Slot

STEPS = ("allocate", "upload", "prepare", "launch", "status", "download", "wait")
"""At "status" a kernel does not run, and says so only through its event."""

DEATH = cl.status_code.DEVICE_NOT_AVAILABLE
NO_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE


class Saboteur:
    """Counts the steps of every engine. Once armed, it makes some of them fail."""

    def __init__(self, monkeypatch):
        self._lock, self._starting, self._monkeypatch = threading.Lock(), set(), monkeypatch
        self.arm(None, ())
        writing = cl.map_flags.WRITE_INVALIDATE_REGION
        maps = {writing: "upload", cl.map_flags.READ: "download"}
        self._before(cl, "Buffer", lambda *x: _is_for_device(x[1]) and "allocate")
        self._before(cl, "enqueue_map_buffer", lambda *x: maps.get(x[2]))
        self._before(cl, "enqueue_copy", lambda *x: "upload" if _is_buffer(x[1]) else "download")
        self._before(cl.Event, "wait", lambda *_: "wait")
        launch, self_check = cl.enqueue_nd_range_kernel, trials.self_check

        def unreliable_launch(queue, kernel, *arguments, wait_for):
            multiplies = kernel.function_name in ("multiply", "subtract")
            self.strike("launch" if multiplies else "prepare")
            if not (multiplies and self.is_due("status")):
                return launch(queue, kernel, *arguments, wait_for=wait_for)
            cl.enqueue_marker(queue, wait_for=wait_for)
            queue.finish()
            return _FailedEvent(queue.context, self.status)

        def undisturbed_check(*arguments):
            self._starting.add(threading.get_ident())
            self_check(*arguments)
            self._starting.remove(threading.get_ident())

        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", unreliable_launch)
        monkeypatch.setattr(trials, "self_check", undisturbed_check)

    def arm(self, step, turns, status=DEATH):
        """Fail those turns of a step, counted from 0 and from now."""
        self._step, self._turns, self.status = step, turns, status
        self.counts, self.strikes = Counter(), 0

    def is_due(self, step):
        if not step or threading.get_ident() in self._starting:
            return False
        with self._lock:
            due = step == self._step and self.counts[step] in self._turns
            self.counts[step] += 1
            self.strikes += due
        return due

    def strike(self, step):
        if self.is_due(step):
            raise (cl.MemoryError if self.status == NO_MEMORY else cl.RuntimeError)("sabotage")

    def _before(self, owner, name, step_of):
        function = getattr(owner, name)

        def unreliable(*arguments, **options):
            self.strike(step_of(*arguments))
            return function(*arguments, **options)

        self._monkeypatch.setattr(owner, name, unreliable)


def _is_for_device(flags):
    """Where memory is shared, only its maker tells a pool's buffer from a pinned one."""
    callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return flags == cl.mem_flags.READ_WRITE or Slot.allocate.__code__ in callers


def _is_buffer(thing):
    return isinstance(thing, cl.MemoryObjectHolder)


class _FailedEvent(cl.UserEvent):
    """The driver takes it for a success, so the commands that wait for it go on to succeed."""

    def __init__(self, context, status):
        super().__init__(context)
        self.set_status(cl.command_execution_status.COMPLETE)
        self._status = status

    def get_info(self, name):
        if name == cl.event_info.COMMAND_EXECUTION_STATUS:
            return self._status
        return super().get_info(name)


def watch_buffers(monkeypatch, before=lambda alive, size_bytes: None):
    """The buffers that are alive, each with its bytes on the device: none if it is pinned."""
    alive, numbers = {}, itertools.count()

    class Buffer(cl.Buffer):
        def __init__(self, context, flags, size=0, hostbuf=None):
            self._number = next(numbers)
            if for_device := _is_for_device(flags):
                before(alive, size)
            super().__init__(context, flags, size, hostbuf)
            alive[self._number] = size if for_device else 0

        def release(self):
            del alive[self._number]
            super().release()

        def __del__(self):
            alive.pop(self._number, None)

    monkeypatch.setattr(cl, "Buffer", Buffer)
    return alive
