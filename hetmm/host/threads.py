"""Threads that run calls for others, and that Ctrl-C cannot leave in disorder.

Ctrl-C may interrupt the main thread between any two bytecodes. `concurrent.futures` and
`threading.Condition` may then keep a lock for good, so this uses only what is atomic.

gevent and eventlet turn Python's threads into coroutines, which would never run beside one that is
in machine code. The threads here, and what they wait on, are always the system's. Their locks do
not work between such threads either, so all of hetmm takes `Lock`, `RLock`, `get_ident` and `sleep`
from here. A product then gives way to no coroutine, just as NumPy's does not.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import importlib.util
import sys
import threading
import weakref
from _queue import SimpleQueue
from collections.abc import Callable, Iterable
from importlib.machinery import BuiltinImporter
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

_Result = TypeVar("_Result")

_SIGNAL_SECONDS = 0.1  # Windows delivers Ctrl-C only when a wait ends
_FEW_ADDRESSES_BYTES = 4 << 30
_M_ARENA_MAX = -8  # from glibc's malloc.h


def _unpatched(name: str) -> Any:
    """A new instance of a built-in module."""
    module = importlib.util.module_from_spec(BuiltinImporter.find_spec(name))  # type: ignore[arg-type]
    BuiltinImporter.exec_module(module)
    return module


_system = _unpatched("_thread")
if TYPE_CHECKING:
    from threading import Lock as Lock
    from threading import RLock as RLock
    from threading import get_ident as get_ident
    from time import sleep as sleep
else:
    Lock, RLock, get_ident = _system.allocate_lock, _system.RLock, _system.get_ident
    sleep = _unpatched("time").sleep


class Pending(Generic[_Result]):
    """A call for another thread to run, and its outcome. One thread at a time may await it."""

    def __init__(self, function: Callable[..., _Result], *arguments: Any) -> None:
        self.done = False
        self._call: Any = functools.partial(function, *arguments)
        self._result: Any = None
        self._errors: list[BaseException] = []
        self._running = Lock()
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


class _SystemThread:
    """As much of `threading.Thread` as hetmm uses."""

    def __init__(self, target: Callable[[], object], daemon: bool) -> None:
        self._call, self._daemon = Pending(target), daemon
        self.ident: int | None = None

    def start(self) -> None:
        if not self._daemon:
            atexit.register(self.join)
        self.ident = _system.start_new_thread(self._run, ())

    def join(self) -> None:
        while not self._call.wait():
            pass

    def _run(self) -> None:
        self._call.run()
        atexit.unregister(self.join)


Thread = threading.Thread | _SystemThread


def new_thread(
    name: str, function: Callable[..., object], *given: Any, daemon: bool = True
) -> Thread:
    """One that is yet to start."""
    _spare_addresses()
    if isinstance(_thread.start_new_thread, BuiltinFunctionType):
        return threading.Thread(target=function, args=given, name=name, daemon=daemon)
    return _SystemThread(functools.partial(function, *given), daemon)


@functools.cache
def _spare_addresses() -> None:
    """glibc reserves 64 MiB for each new thread, which a program under `ulimit -v` may need."""
    if sys.platform == "linux":
        import ctypes
        import resource

        is_tight = 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _FEW_ADDRESSES_BYTES
        if is_tight and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
            mallopt(_M_ARENA_MAX, 1)


def uninterrupted(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call it where Ctrl-C cannot reach. Ctrl-C ends only the wait, and exit awaits the call."""
    if threading.get_ident() != threading.main_thread().ident:
        return function(*arguments)
    call = Pending(function, *arguments)
    thread = new_thread("hetmm-start", call.run, daemon=False)
    if not _launch(thread, call.run):
        return function(*arguments)
    result = call.result()
    if thread.ident:
        thread.join()
    return result


def in_background(function: Callable[..., object], *arguments: Any) -> bool:
    """Call it on a new daemon thread. False if none can start, as when exit has begun."""
    call = functools.partial(function, *arguments)
    return _launch(new_thread("hetmm-start", call), call)


def _launch(thread: Thread, call: Callable[[], object]) -> bool:
    """Start it from another thread, since `start` itself waits on a Condition."""

    def start() -> None:
        try:
            thread.start()
            return
        except RuntimeError:  # the system allows no more threads
            pass
        call()

    try:
        _system.start_new_thread(start, ())
    except RuntimeError:  # from Python 3.12, no thread starts once exit has begun
        return False
    return True


class Workers:
    """Daemon threads that take calls from one queue, until this is closed or dropped."""

    def __init__(self, size: int, name: str) -> None:
        self.size = size
        self._calls: SimpleQueue[object] = SimpleQueue()
        owner = weakref.ref(self, self._calls.put)  # no Python runs in it, so no Ctrl-C is lost
        self.threads = [new_thread(name, _serve, self._calls, owner) for _ in range(size)]
        for thread in self.threads:
            thread.start()

    def submit(self, function: Callable[..., _Result], *arguments: Any) -> Pending[_Result]:
        self._calls.put(call := Pending(function, *arguments))
        return call

    def each(self, function: Callable[..., object], calls: Iterable[tuple[Any, ...]]) -> None:
        """Run every call. None is still running when an error is raised, nor starts after it."""
        waiting, turns = list(calls)[::-1], [Lock() for _ in self.threads]

        def work(turn: Lock) -> None:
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


def _serve(calls: SimpleQueue[object], _owner: weakref.ref[Workers]) -> None:
    """Anything but a call ends it, and is passed on to end the others."""
    while isinstance(call := calls.get(), Pending):
        call.run()
        del call
    calls.put(None)
