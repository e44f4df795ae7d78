"""A session's started engines: their threads, the callers' turns on them, and their end."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from hetmm.engines import hardware
from hetmm.engines.protocol import Engine, Meter
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.host import processor
from hetmm.host.copier import Channel, Helpers
from hetmm.host.results import ResultMemory
from hetmm.host.threads import Pending, Workers, uninterrupted
from hetmm.planning.machine import BLAS
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.job import Job

_Result = TypeVar("_Result")

_LOOK_SECONDS = 0.02
_LOOKS_BEFORE_GIVING_UP = 5  # at a job that is in its caller's code every time
_WORTH_MAPPING_BYTES = 4 << 20

_everyone: weakref.WeakSet[Engines] = weakref.WeakSet()


class Engines:
    def __init__(self, inventory: Inventory, dismissed: set[str] | None = None) -> None:
        self.dismissed: set[str] = set() if dismissed is None else dismissed
        self._inventory, self._ending = inventory, False
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        self.started: dict[str, Engine] = {}
        self._workers: dict[str, Workers] = {}
        self._copying: tuple[Helpers, Channel] | None = None
        """The helpers, and the channel by which they map the pages of new results."""
        self._retired: list[Helpers] = []
        """Those still to be closed, if Ctrl-C cut `close` short."""
        self._results, self._spare = ResultMemory(), dict[None, Engines]()
        self._turn, self._opening = threading.RLock(), threading.RLock()
        self._holder: int | None = None
        self._threads: set[int | None] = set()
        self._running: Job | None = None
        self._may_be_busy = self._mapping = False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A new result. Only beside a device is the cost of new pages worth avoiding."""
        return (self._results.empty if self.started else np.empty)(shape, dtype)

    def prepared_for(self, signature: Hashable) -> str | None:
        """The engine that has a direct call for such arguments."""
        for name, engine in tuple(self.started.items()):
            if name not in self.dismissed and engine.can_repeat(signature):
                return name
        return None

    def run(self, job: Job) -> None:
        """A job that the running one may be waiting for gets a second set of engines."""
        if self.in_turn(job.run, self, job=job) is False:
            spare = self._spare.setdefault(None, Engines(self._inventory, self.dismissed))
            spare.run(job)

    def in_turn(self, action: Callable[..., Any], *arguments: Any, job: Job | None = None) -> Any:
        """Callers use the devices one at a time. False, with nothing done, if that could hang.

        Ctrl-C may strike at any line, so the handler gives back whatever was taken by then.
        """
        me = threading.get_ident()
        if me == self._holder or me in self._threads:
            return False
        try:
            if not (self._turn.acquire(blocking=False) or self._await_turn()):
                return False
            self._holder, self._running = me, job
            if self._may_be_busy:
                self._await_workers()
            result = action(*arguments)
            self._may_be_busy = False
            self._end_turn(me)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # which says that this thread has no turn
                self._end_turn(me)
            raise
        return result

    def _await_turn(self) -> bool:
        looks = 0
        while not self._turn.acquire(timeout=_LOOK_SECONDS):
            job = self._running
            if job and self._ending:
                job.cancel()
            looks = looks + 1 if job and job.in_callers_code and not self._ending else 0
            if looks == _LOOKS_BEFORE_GIVING_UP:
                return False
        return True

    def _end_turn(self, me: int) -> None:
        if self._holder == me:
            if self._mapping and self._copying:
                self._copying[1].settle(skip=True)
            self._mapping, self._running, self._holder = False, None, None
        self._turn.release()

    def _await_workers(self) -> None:
        """A job that was cancelled may have left an engine running on its thread."""
        for workers in tuple(self._workers.values()):
            workers.submit(int).result()

    # These need the turn.

    def engine(self, name: str) -> Engine:
        if self._ending and threading.current_thread().daemon:
            raise SystemExit  # the interpreter may not end while a thread is in a driver
        return self.started.get(name) or uninterrupted(self._open, name)

    def repeat(
        self, name: str, signature: Hashable, matrices: Sequence[np.ndarray], warnings: list[str]
    ) -> Meter | None:
        """Run a direct call. None leaves the product to a plan, which writes all of C anew."""
        try:
            return self.engine(name).repeat(signature, *matrices) if name in self.started else None
        except OutOfMemory:
            pass
        except EngineFault as fault:
            self.dismiss(name, warnings, fault)
        return None

    def submit(self, name: str, function: Callable[..., _Result], *given: Any) -> Pending[_Result]:
        self._may_be_busy = True
        return self._workers[name].submit(function, *given)

    def map_pages(self, fresh: np.ndarray) -> None:
        """Have idle helpers map a new result's pages, until the turn ends."""
        worth_it = (
            fresh.nbytes >= _WORTH_MAPPING_BYTES
            and fresh.dtype.kind in "biufc"
            and fresh.dtype.char not in "gG"
        )
        if worth_it and self._copying and not self._mapping:
            self._mapping = True
            self._copying[1].start_mapping(fresh)

    def dismiss(self, name: str, warnings: list[str], fault: EngineFault) -> None:
        """Never use this engine again."""
        warnings.append(f"{name} failed, so its work moves to other engines: {fault}")
        self.dismissed.add(name)
        self.submit(name, self.started.pop(name).close).result()

    def _open(self, name: str) -> Engine:
        with self._opening:
            machine = self._inventory.machine
            if self._copying is None:
                cores = min(machine.host.cores, processor.cores())
                helpers = Helpers(cores, len(machine.accelerators))
                self._copying = helpers, helpers.background()
            for each in {name, BLAS} - self._workers.keys():
                self._workers[each] = Workers(1, "hetmm-engine")
                self._threads.add(self._workers[each].threads[0].ident)
            if name not in self.started:
                index = [each.name for each in machine.accelerators].index(name)
                self.started[name] = hardware.open_engine(
                    name,
                    self._inventory.devices[name],
                    machine.accelerators[index].profile,
                    self._copying[0].channels(index),
                )
            return self.started[name]

    # These do not.

    def tidy(self) -> None:
        """Free released operands' blocks now. Where that cannot be, the next job does it."""
        for engines in self, *self._spare.values():
            engines.in_turn(engines._tidy)

    def _tidy(self) -> None:
        for engine in self.started.values():
            engine.tidy()

    def close(self, ending: bool = False) -> None:
        """Let the devices go, after the running job is done or, if `ending` for good, cut short."""
        self._ending |= ending
        for spare in tuple(self._spare.values()):
            spare.close(ending)
        if self.in_turn(self._close) is False:  # a callback or a finalizer cannot await its own job
            threading.Thread(target=self._close_later, daemon=False).start()

    def _close_later(self) -> None:
        while self.in_turn(self._close) is False:
            pass

    def _close(self) -> None:
        with self._opening:
            while self.started:
                self.started.popitem()[1].close()
            self._threads = set()
            while self._workers:
                self._workers.popitem()[1].close()
            self._results.clear()
            if self._copying:
                self._retired.append(self._copying[0])
                self._copying = None
        while self._retired:
            self._retired[-1].close()
            self._retired.pop()


def _after_fork() -> None:
    for engines in _everyone:
        hardware.abandon(vars(engines).copy())
        engines._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
