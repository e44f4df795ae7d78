"""Lists and starts devices on a thread of its own, while BLAS does the work.

A start is a series of short steps. Closing, exit and a fork each wait only for the one under way.
A device is ready as soon as its portable kernel is, and its faster kernels follow.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from hetmm.engines.precompiling import Compilation, has_built_anything
from hetmm.errors import EngineFault
from hetmm.host.threads import in_background
from hetmm.planning.machine import Accelerator
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import KERNELS, PORTABLE

if TYPE_CHECKING:
    from hetmm.engines.protocol import Engine
    from hetmm.runtime.engines import Engines

_LONGEST_FORK_WAIT_SECONDS = 20.0  # the forking thread may hold an import that the step needs

_stepping = threading.RLock()
"""Held through each step, so that no child inherits half an import or a driver's locks."""


class _Stopped(Exception):
    pass


class Starter:
    """Serves until it is stopped. Its thread does not keep the session alive."""

    def __init__(self) -> None:
        self.listed = self._stopped = False
        self._asked: set[Hashable] = set()
        self._done: set[Hashable] = set()
        self._working = threading.RLock()
        self._spares: dict[str, Engine] = {}

    @property
    def busy(self) -> bool:
        return not self._asked <= self._done

    def was_asked(self, problem: Problem | None) -> bool:
        return _kind(problem) in self._asked

    def start(self, engines: Engines, problem: Problem | None) -> None:
        """List the devices, and make them ready for such problems. This returns at once."""
        if not self.was_asked(problem) and in_background(self._serve, engines, problem):
            self._asked.add(_kind(problem))

    has_cached_anything = staticmethod(has_built_anything)

    @staticmethod
    def is_cached(engines: Engines, device: Accelerator, problem: Problem) -> bool:
        """Whether a start for such problems would have nothing to compile."""
        dtype, chain = np.dtype(problem.result_dtype), _chain(device, problem)
        return Compilation(
            engines.inventory.devices[device.name], device.profile, dtype, chain
        ).done

    def stop(self) -> None:
        """Once this returns, its thread touches no engine and no driver."""
        self._stopped = True
        with self._working:
            pass

    def _serve(self, engines: Engines, problem: Problem | None) -> None:
        with self._working:
            try:
                self._start_all(engines, problem)
            except _Stopped:
                pass
            except Exception as error:  # no caller is there to raise it to
                engines.news.append(f"the devices could not start, so BLAS goes on: {error!r}")
            finally:
                self._spares = {}
                self._done.add(_kind(problem))
                engines.changed()

    def _start_all(self, engines: Engines, problem: Problem | None) -> None:
        with self._step():
            inventory, devices = engines.inventory, engines.inventory.machine.accelerators
            self.listed = True
            if problem is None:
                return
            dtype, ready = (
                np.dtype(problem.result_dtype),
                engines.ready_kernels(problem.result_dtype),
            )
            chains, caches = {}, {}
            for each in devices:
                name = each.name
                chains[name] = [x for x in _chain(each, problem) if x not in ready.get(name, ())]
                caches[name] = Compilation(
                    inventory.devices[name], each.profile, dtype, chains[name]
                )
                caches[name].begin()  # even if the program is ending, for the sake of the next
        for rank in range(max(map(len, chains.values()), default=0)):
            for name, chain in chains.items():
                for kernel in chain[rank : rank + 1]:
                    while not (self._stopped or caches[name].await_kernel(kernel)):
                        pass
                    self._start_kernel(engines, name, dtype, kernel)

    def _start_kernel(self, engines: Engines, name: str, dtype: np.dtype, kernel: str) -> None:
        """Build on a spare engine, which no product can be using. Engines share built programs."""
        if name in engines.dismissed or kernel in engines.ready_kernels(dtype.name).get(name, ()):
            return
        warnings: list[str] = []
        try:
            with self._step():
                spare = self._spares[name] = self._spares.get(name) or engines.spare_engine(name)
            with self._step():
                spare.warm(dtype, kernel, warnings)
            if engines.adopt(spare):
                del self._spares[name]
                engines.news += warnings
                engines.note_ready(spare, dtype.name, kernel)
            else:
                self._in_turn(engines, lambda: engines.warm_here(name, dtype, kernel))
        except EngineFault as fault:
            failure = fault
            self._in_turn(engines, lambda: engines.dismiss(name, engines.news, failure))

    def _in_turn(self, engines: Engines, action: Callable[[], None]) -> None:
        def step() -> None:
            with self._step():
                action()

        with engines.set_aside():
            while not (self._stopped or engines.if_free(step)):
                pass

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        with _stepping:
            if self._stopped:
                raise _Stopped
            yield


def _kind(problem: Problem | None) -> Hashable:
    """Equal for problems that have the same kernels."""
    if problem is None:
        return None
    return problem.result_dtype, problem.precision, problem.left.narrow, problem.right.narrow


def _chain(device: Accelerator, problem: Problem) -> list[str]:
    """Its best kernel for the problem, after those on which that falls back."""
    if not (names := [kernel.name for kernel in device.kernels(problem)]):
        return []
    witness = KERNELS[names[0]].witness
    reserve = witness.reserve if witness and witness.reserve in names else PORTABLE
    return list(dict.fromkeys((PORTABLE, reserve, names[0])))


def _before_fork() -> None:
    _stepping.acquire(timeout=_LONGEST_FORK_WAIT_SECONDS)


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # the wait ran out
        _stepping.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
