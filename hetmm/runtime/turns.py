"""Lets one caller at a time use a set of engines, with a thread for each engine at its service."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from hetmm.host.threads import Pending, RLock, Workers, get_ident
from hetmm.runtime.copying import Copying

_Result = TypeVar("_Result")

_LOOK_SECONDS = 0.02
_LOOKS_BEFORE_GIVING_UP = 5  # at a job that is in its caller's code every time


class Occupant(Protocol):
    """A job, as those who wait for its turn to end see it."""

    @property
    def in_callers_code(self) -> bool:
        """Whether it is in a callback or a store's slicing, which might itself want a turn."""

    def cancel(self) -> None: ...


class Turns:
    def __init__(self, copying: Copying) -> None:
        self._copying, self._lock = copying, RLock()
        self._holder: int | None = None
        self._occupant: Occupant | None = None
        self._workers: dict[str, Workers] = {}
        self._threads: set[int | None] = set()
        self._may_be_busy = False
        self.ending = False
        """The session is going for good, so whoever waits cancels the job that has the turn."""

    def take(self, action: Callable[..., Any], *arguments: Any, job: Occupant | None = None) -> Any:
        """Wait for the turn, and do the action. False, with nothing done, if that could hang.

        Ctrl-C may strike at any line, so the handler gives back whatever was taken by then.
        """
        me = get_ident()
        if me == self._holder or me in self._threads:
            return False
        try:
            if not (self._lock.acquire(blocking=False) or self._wait()):
                return False
            self._holder, self._occupant = me, job
            self._copying.take_cores()
            for workers in tuple(self._workers.values()) if self._may_be_busy else ():
                workers.submit(int).result()  # a cancelled job may have left an engine running
            result = action(*arguments)
            self._may_be_busy = False
            self._end(me)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # which says that this thread has no turn
                self._end(me)
            raise
        return result

    def take_if_free(self, action: Callable[[], None]) -> bool:
        """As `take`, but False unless the turn comes in a moment. Not for the main thread."""
        if not self._lock.acquire(timeout=_LOOK_SECONDS):
            return False
        try:
            return self.take(action) is not False
        finally:
            self._lock.release()

    def add_thread(self, engine: str) -> None:
        if engine not in self._workers:
            self._workers[engine] = workers = Workers(1, "hetmm-engine")
            self._threads.add(workers.threads[0].ident)

    def submit(
        self, engine: str, function: Callable[..., _Result], *given: Any
    ) -> Pending[_Result]:
        """Call it on the engine's thread. This needs the turn."""
        self._may_be_busy = True
        return self._workers[engine].submit(function, *given)

    def end_threads(self) -> None:
        self._threads = set()
        while self._workers:
            self._workers.popitem()[1].close()

    def _wait(self) -> bool:
        looks = 0
        while not self._lock.acquire(timeout=_LOOK_SECONDS):
            job = self._occupant
            if job and self.ending:
                job.cancel()
            looks = looks + 1 if job and job.in_callers_code and not self.ending else 0
            if looks == _LOOKS_BEFORE_GIVING_UP:
                return False
        return True

    def _end(self, me: int) -> None:
        if self._holder == me:
            self._copying.give_cores_back()
            self._occupant = self._holder = None
        self._lock.release()
