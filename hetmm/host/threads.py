"""Threads that run calls for others, and that Ctrl-C cannot leave in disorder.

Ctrl-C may interrupt the main thread between any two bytecodes. `concurrent.futures` and
`threading.Condition` may then keep a lock for good, so this uses only what is atomic.
"""

from __future__ import annotations

import _thread
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")

_SIGNAL_SECONDS = 0.1  # Windows delivers Ctrl-C only when a wait ends


class Pending(Generic[_Result]):
    """A call for another thread to run, and its outcome. One thread at a time may await it."""

    def __init__(self, function: Callable[..., _Result], *arguments: Any) -> None:
        self.done = False
        self._call: Any = functools.partial(function, *arguments)
        self._result: Any = None
        self._errors: list[BaseException] = []
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._result = self._call()
        except BaseException as error:
            self._errors.append(error)
        self._call, self.done = None, True  # its arguments may be huge, so they go first
        self._running.release()

    def wait(self, seconds: float = _SIGNAL_SECONDS) -> bool:
        return self.done or self._running.acquire(timeout=seconds)

    def result(self) -> _Result:
        while not self.wait():
            pass
        if self._errors:
            raise self._errors.pop()  # kept here, it would form a cycle with its traceback
        return self._result


def uninterrupted(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call it where Ctrl-C cannot reach. Ctrl-C ends only the wait, and exit awaits the call."""
    if threading.get_ident() != threading.main_thread().ident:
        return function(*arguments)
    call = Pending(function, *arguments)
    thread = threading.Thread(target=call.run, name="hetmm-start", daemon=False)
    try:
        _thread.start_new_thread(thread.start, ())  # `start` itself waits on a Condition
    except RuntimeError:  # from Python 3.12, no thread starts once exit has begun
        return function(*arguments)
    result = call.result()
    thread.join()
    return result


def in_background(function: Callable[..., object], *arguments: Any) -> bool:
    """Call it on a new daemon thread. False if none can start, as when exit has begun."""
    thread = threading.Thread(target=function, args=arguments, name="hetmm-start", daemon=True)
    try:
        _thread.start_new_thread(thread.start, ())
    except RuntimeError:
        return False
    return True


class Workers:
    """Daemon threads that take calls from one queue, until this is closed or dropped."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._calls: queue.SimpleQueue[object] = queue.SimpleQueue()
        owner = weakref.ref(self, self._calls.put)  # no Python runs in it, so no Ctrl-C is lost
        self.threads = [
            threading.Thread(target=_serve, args=(self._calls, owner), name=name, daemon=True)
            for _ in range(size)
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, function: Callable[..., _Result], *arguments: Any) -> Pending[_Result]:
        self._calls.put(call := Pending(function, *arguments))
        return call

    def each(self, function: Callable[..., object], calls: Iterable[tuple[Any, ...]]) -> None:
        """Run every call. None is still running when an error is raised, nor starts after it."""
        waiting, turns = list(calls)[::-1], [threading.Lock() for _ in self.threads]

        def work(turn: threading.Lock) -> None:
            with turn:
                while True:
                    try:
                        arguments = waiting.pop()
                    except IndexError:
                        return
                    function(*arguments)

        try:
            for call in [self.submit(work, turn) for turn in turns[: len(waiting)]]:
                call.result()
        except BaseException:
            waiting.clear()
            for turn in turns:
                turn.acquire()
                turn.release()
            raise

    def close(self) -> None:
        """Finish the calls that were submitted, and end the threads."""
        self._calls.put(None)
        for thread in self.threads:
            thread.join()


def _serve(calls: queue.SimpleQueue[object], _owner: weakref.ref[Workers]) -> None:
    """Anything but a call ends it, and is passed on to end the others."""
    while isinstance(call := calls.get(), Pending):
        call.run()
        del call
    calls.put(None)
