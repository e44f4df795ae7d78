"""Long-lived threads that run calls in order.

`concurrent.futures` refuses work once the interpreter starts to exit, and joins its threads
before a scheduler could stop them, so these are daemons that their owner closes.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any


class Team:
    """Up to `size` threads, started on first use, that take calls from one queue."""

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._hiring = threading.Lock()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._hiring:
            if len(self._threads) < self._size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        future: Future[Any] = Future()
        self._calls.put((future, function, arguments))
        return future

    def each(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> None:
        """Run every call. None is still running when an error is raised."""
        futures = [self.submit(function, *arguments) for arguments in calls]
        try:
            for future in futures:
                future.result()
        finally:
            wait(futures)

    def close(self) -> None:
        """Finish the calls that were submitted, and end the threads."""
        with self._hiring:
            threads, self._threads = self._threads, []
        for _ in threads:
            self._calls.put(None)
        for thread in threads:
            if thread is not threading.current_thread():  # a finalizer may run on any thread
                thread.join()

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Run one call, holding nothing of it afterwards: its arguments may be huge arrays."""
        call = self._calls.get()
        if call is None:
            return False
        future, function, arguments = call
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
        return True
