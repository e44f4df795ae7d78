"""Long-lived threads that run calls in order.

`concurrent.futures` refuses work once the interpreter starts to exit, and joins its threads
before a scheduler could stop them, so these are daemons that their owner closes.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any


class Team:
    """Up to `size` threads, started on first use, that take calls from one queue."""

    def __init__(self, size: int, name: str) -> None:
        self.size, self._name = size, name
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._hiring = threading.Lock()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._hiring:
            if len(self._threads) < self.size:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        future: Future[Any] = Future()
        self._calls.put((future, functools.partial(function, *arguments)))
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
            self._calls.put((None, None))
        for thread in threads:
            thread.join()

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Run one call. Its arguments may be huge arrays, so they go before the caller wakes."""
        future, call = self._calls.get()
        if call is None:
            return False
        try:
            result = call()
        except BaseException as error:
            future.set_exception(error)
        else:
            del call
            future.set_result(result)
        del future  # an error's traceback holds this frame, and would otherwise form a cycle
        return True
