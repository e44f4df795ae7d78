"""Breaks the real OpenCL engine at a chosen step."""

import dataclasses
import functools
import threading
from collections import Counter

import pyopencl as cl

from hetmm.engines.opencl import events, links, memory, toolkit

STEPS = ("allocate", "upload", "prepare", "launch", "status", "download", "wait")
"""At "status" a kernel does not run, and says so only through its event."""

DEATH = cl.status_code.DEVICE_NOT_AVAILABLE
NO_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE


class Saboteur:
    """Counts the steps of every engine. Once armed, it makes some of them fail."""

    def __init__(self, monkeypatch):
        self._lock = threading.Lock()
        self.arm(None, ())
        self._before(monkeypatch, memory.Pool, "take", "allocate")
        self._before(monkeypatch, events.Auditor, "retire", "wait")
        for link in (links.MappedLink, links.StagedLink):
            self._before(monkeypatch, link, "upload", "upload")
            self._before(monkeypatch, link, "download", "download")

        tools = toolkit.Toolkit.tools
        unreliable = functools.cache(lambda kernel: _UnreliableKernel(kernel, self))

        def unreliable_tools(*arguments):
            real = tools(*arguments)
            return dataclasses.replace(
                real, fast=unreliable(real.fast), portable=unreliable(real.portable)
            )

        monkeypatch.setattr(toolkit.Toolkit, "tools", unreliable_tools)
        monkeypatch.setattr(toolkit.Toolkit, "_outruns", lambda *_: True)  # spares each trial

    def arm(self, step, turns, status=DEATH):
        """Fail those turns of a step, counted from 0 and from now."""
        self._step, self._turns, self.status = step, turns, status
        self.counts, self.strikes = Counter(), 0

    def is_due(self, step):
        with self._lock:
            due = step == self._step and self.counts[step] in self._turns
            self.counts[step] += 1
            self.strikes += due
        return due

    def strike(self, step):
        if self.is_due(step):
            raise (cl.MemoryError if self.status == NO_MEMORY else cl.RuntimeError)("sabotage")

    def _before(self, monkeypatch, owner, name, step):
        method = getattr(owner, name)

        def unreliable(*arguments, **options):
            self.strike(step)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, unreliable)


class _UnreliableKernel:
    def __init__(self, kernel, saboteur):
        self._kernel, self._saboteur = kernel, saboteur

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def prepare(self, *arguments, **options):
        self._saboteur.strike("prepare")
        return self._kernel.prepare(*arguments, **options)

    def multiply(self, queue, left, right, tile, after, **options):
        self._saboteur.strike("launch")
        if not self._saboteur.is_due("status"):
            return self._kernel.multiply(queue, left, right, tile, after, **options)
        cl.enqueue_marker(queue, wait_for=after).wait()
        return _FailedEvent(queue.context, self._saboteur.status)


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
