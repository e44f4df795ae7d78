"""Keeps an interrupt from taking one rank out of a collective that the others are in.

The program's signal handlers still run at once. What they raise, such as Ctrl-C's
`KeyboardInterrupt`, is held until the other ranks can be told.
"""

from __future__ import annotations

import atexit
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from mpi4py.run import set_abort_status

_SIGNALS = sorted(signal.valid_signals())  # listed once: until its handler is ours, one may strike


class _State(threading.local):
    """Handlers run on the main thread, so the other threads' state stays empty."""

    holding = False
    allowed = False
    held: BaseException | None = None


_state = _State()


@dataclass(frozen=True)
class _Handler:
    original: Callable[[int, FrameType | None], Any]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.original(number, frame)
        except BaseException as error:
            if _state.allowed or not _state.holding:
                _state.allowed = False  # a second one must not cut the clean-up short
                raise
            _state.held = _state.held or error


@contextmanager
def holding() -> Iterator[None]:
    """Hold interrupts in this block. One that nothing has taken by its end is raised there."""
    if _state.holding or threading.current_thread() is not threading.main_thread():
        yield
        return
    originals: dict[Any, Any] = {}
    try:
        _state.holding = True
        for number in _SIGNALS:
            if callable(original := signal.getsignal(number)):
                originals[number] = original
                signal.signal(number, _Handler(original))
        yield
    finally:
        try:
            for number, original in originals.items():
                if isinstance(signal.getsignal(number), _Handler):  # or the program has set another
                    signal.signal(number, original)
        finally:
            _state.holding = _state.allowed = False
        if late := take():
            atexit.register(_abort_if_uncaught, type(late))
            raise late


def allowing(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call it, and let an interrupt end the call. It must start no collective."""
    try:
        _state.allowed = True
        raise_held()
        return function(*arguments, **keywords)
    finally:
        _state.allowed = False


def raise_held() -> None:
    if held := take():
        raise held


def is_held() -> bool:
    return _state.held is not None


def take() -> BaseException | None:
    """The interrupt that is held, which the caller must then raise."""
    held, _state.held = _state.held, None
    return held


def _abort_if_uncaught(kind: type[BaseException]) -> None:
    """It came after the ranks' last word, so the others have gone on, and may be waiting."""
    if isinstance(error := getattr(sys, "last_value", None), kind):
        set_abort_status(error)
