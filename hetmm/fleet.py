"""A scheduler's started engines: their threads, their turn-taking and their end."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from hetmm import hardware
from hetmm.engines.protocol import Engine
from hetmm.host import processor
from hetmm.host.results import ResultMemory
from hetmm.host.threads import Team
from hetmm.inventory import Inventory
from hetmm.runtime.job import Job

if TYPE_CHECKING:
    from hetmm.host.crew import Crew

_FAULT_IN_BYTES = 256 << 20  # at a time, so that Ctrl-C is seen in between
_WORTH_WAKING = 1 << 18  # entries to pack
_CANCEL_SECONDS = 0.05

_fleets: weakref.WeakSet[Fleet] = weakref.WeakSet()


class Fleet:
    def __init__(self, inventory: Inventory) -> None:
        self.dismissed: set[str] = set()
        self._inventory = inventory
        self._ending = False
        self._reset()
        _fleets.add(self)

    def _reset(self) -> None:
        self._stations: dict[str, tuple[Engine, Team]] = {}
        self._crew: Crew | None = None
        self._results = ResultMemory()
        self._turn = threading.Lock()
        self.running: Job | None = None
        self._caller: threading.Thread | None = None

    @property
    def started(self) -> bool:
        return bool(self._stations)

    @property
    def called_from_within(self) -> bool:
        """Whether this thread is part of a running job, as a progress callback is."""
        thread = threading.current_thread()
        return self._caller is thread or thread.name.startswith("hetmm-")

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A new result. Only beside a device is the cost of new pages worth avoiding."""
        return (self._results.empty if self.started else np.empty)(shape, dtype)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Callers use the devices one at a time. Everything below needs the turn."""
        with self._turn:
            self._caller = threading.current_thread()
            try:
                yield
            finally:
                self.running = self._caller = None

    def engine(self, name: str) -> Engine:
        if name not in self._stations:
            if self._ending and threading.current_thread().daemon:
                raise SystemExit  # the interpreter may not end while a thread is in a driver
            if self._crew is None:
                from hetmm.host.crew import Crew

                self._crew = Crew(min(self._inventory.machine.host.cores, processor.cores()))
            profile = next(
                x.profile for x in self._inventory.machine.accelerators if x.name == name
            )
            engine = hardware.open_engine(name, self._inventory.devices[name], profile, self._crew)
            self._stations[name] = engine, Team(1, "hetmm-feed")
        return self._stations[name][0]

    def submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._stations[name][1].submit(function, *arguments)

    def dismiss(self, name: str) -> None:
        self.dismissed.add(name)
        self._stop(name)

    def lend_a_hand(self, job: Job) -> None:
        problem = job.product.problem
        if self._crew and problem.count * (problem.m + problem.n) * problem.k > _WORTH_WAKING:
            self._crew.rouse()
        if self._crew and job.product.fresh is not None:
            memory = job.product.fresh.reshape(-1).view("u1")
            for start in range(0, len(memory), _FAULT_IN_BYTES):
                if not job.cancelled:
                    self._crew.fault_in(memory[start : start + _FAULT_IN_BYTES])

    def tidy(self) -> None:
        if not self.called_from_within:  # otherwise the job does it as it ends
            with self.turn():
                for name, (engine, _) in self._stations.items():
                    self.submit(name, engine.tidy).result()

    def close(self, cancel: bool = False) -> None:
        """Let the devices go, after the running job ends or, with `cancel`, is cut short."""
        self._ending |= cancel
        if self.called_from_within:  # by a callback or a finalizer, which cannot await its own job
            threading.Thread(target=self._close, args=(cancel,), daemon=False).start()
        else:
            self._close(cancel)

    def _close(self, cancel: bool) -> None:
        while cancel and self._turn.locked():
            if job := self.running:
                job.cancel()
            time.sleep(_CANCEL_SECONDS)
        with self.turn():
            for name in list(self._stations):
                self._stop(name)
            self._results.clear()
            if crew := self._crew:
                self._crew = None
                crew.close()

    def _stop(self, name: str) -> None:
        if station := self._stations.pop(name, None):
            station[1].close()
            station[0].close()


def _after_fork() -> None:
    for fleet in _fleets:
        hardware.abandon(vars(fleet).copy())
        fleet._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
