"""`accelerate`: NumPy's and SciPy's own products and solves go through a scheduler.

caller ─► slot ─► gate ─► handler ─► dispatcher ─► session
                    │ small, unusual, or best on BLAS
                    ▼
                  the original function
"""

from __future__ import annotations

import atexit
import os
import weakref
from types import TracebackType

from hetmm.accel import dispatch, hooks, scipy_calls
from hetmm.scheduler import Scheduler, on_configure, session_of

_running: list[dispatch.Dispatcher] = []
_following: weakref.WeakSet[dispatch.Dispatcher] = weakref.WeakSet()
"""Those that were given no scheduler, and so use whichever is the default."""


class Acceleration:
    """What `accelerate` returns. As a context manager, it stops on leaving."""

    def __init__(self, scheduler: Scheduler | None) -> None:
        self._dispatcher = dispatch.Dispatcher(session_of(scheduler))
        if scheduler is None:
            _following.add(self._dispatcher)
        try:
            with hooks.lock:
                _running.append(self._dispatcher)
                hooks.install()
                _serve_latest()
            atexit.unregister(_at_exit)
            atexit.register(_at_exit)  # anew, to come before the session closes its engines
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Put everything back. Products that other threads have begun are finished."""
        with hooks.lock:
            if self._dispatcher in _running:
                place = _running.index(self._dispatcher)
                _running.remove(self._dispatcher)
                if place:  # which was in force before, and so has missed these calls
                    _running[place - 1].summary.absorb(self._dispatcher.summary)
            self._dispatcher.summary.close()
            _serve_latest()
            if not _running:
                hooks.remove()
        self._dispatcher.session.tell_news()

    def summary(self) -> str:
        """For each calling line: the shapes, where they ran and why, and the time they took."""
        session, notes = self._dispatcher.session, [*hooks.left.values(), *scipy_calls.others()]
        return self._dispatcher.summary.text(lambda: not session.devices, notes)

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop()


def accelerate(scheduler: Scheduler | None = None) -> Acceleration:
    """From now on, NumPy's and SciPy's products and solves use that scheduler, on every thread.

    With none, they go through the default one, also after `configure` has replaced it. If several
    accelerations are in force, the latest gets the products.

    >>> import numpy as np
    >>> with accelerate() as acceleration:
    ...     c = np.ones((300, 300)) @ np.ones((300, 300))
    >>> acceleration.summary()[:19]
    'hetmm saw 1 product'
    """
    return Acceleration(scheduler)


def _serve_latest() -> None:
    dispatch.serve(_running[-1] if _running else None)


def _follow_the_default() -> None:
    with hooks.lock:
        for dispatcher in _running:
            if dispatcher in _following:
                dispatcher.session = session_of(None)
        _serve_latest()


def _stand_down() -> None:
    """In a forked child, and at exit, every gate passes everything."""
    _running.clear()
    _serve_latest()


def _at_exit() -> None:
    """A start may have failed after the program's last product."""
    sessions = [dispatcher.session for dispatcher in _running]
    _stand_down()
    for session in sessions:
        session.tell_news()


on_configure.append(_follow_the_default)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stand_down)
