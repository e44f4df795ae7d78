"""Makes devices ready for a type of product: while the caller waits, or while BLAS does the work.

A start in the background is a series of short steps on a thread of its own. Closing, exit and a
fork each wait only for the step under way. It keeps its priority, since at a lower one a busy
program would starve it.

1. If this machine has never built the kernels, a helper process fills the caches. A first compile
   cannot be cut short, and numba's holds the GIL.
2. The kernels are built on a new engine, which no product can be using. If the device has an engine
   already, that one takes the built programs and checks them in its turn.
3. Meanwhile BLAS runs on one thread fewer. Its threads wait for one another, so one that shared its
   core with the start would make a brief product take ten times as long.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from time import perf_counter

import numpy as np

from hetmm.engines.precompiling import Compilation, has_built_anything
from hetmm.engines.protocol import Engine
from hetmm.errors import EngineFault, OutOfMemory
from hetmm.host import processor
from hetmm.host.threads import RLock, in_background
from hetmm.planning.machine import BLAS, Accelerator
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem
from hetmm.runtime.engines import Engines
from hetmm.runtime.inventory import Inventory
from hetmm.runtime.roster import with_fallbacks

_FIRST_COMPILE_SECONDS = 12.0  # of the copying loops and one type's kernels, measured on an H100
_LONGEST_FORK_WAIT_SECONDS = 20.0  # the forking thread may hold an import that the step needs
_ALL_CORES = contextlib.nullcontext()

Step = contextlib.AbstractContextManager[None]

_stepping = RLock()
"""Held through each step, so that no child inherits half an import or a driver's locks."""


class _Stopped(Exception):
    pass


class Starter:
    """Its thread does not keep the session alive."""

    def __init__(self, inventory: Inventory, engines: Engines, verifies: bool) -> None:
        """If it `verifies`, each device's profile is checked by brief timings."""
        self._inventory, self._engines, self._roster = inventory, engines, engines.roster
        self._verifies = verifies
        self.waited_seconds = 0.0
        """For which callers have been held up."""

    def least_seconds(self) -> float:
        """What a start surely takes, as far as can be told without listing the devices."""
        return 0.0 if has_built_anything() else _FIRST_COMPILE_SECONDS

    def seconds(self, plan: Plan) -> float:
        """What `wait_for` is predicted to take."""

        def of(device: Accelerator) -> float:
            cached = self._compilation(device, plan.problem).done
            return device.profile.link.startup_seconds if cached else _FIRST_COMPILE_SECONDS

        return max((of(x) for x in plan.machine.accelerators if x.name in plan.engines), default=0)

    def wait_for(self, plan: Plan) -> bool:
        """Make the plan's devices ready. True if any was not, and the plan may now be another."""
        problem, wanted = plan.problem, {}
        ready = self._roster.ready_kernels(problem.result_dtype)
        for name, blocking in plan.tiling.blockings.items():
            if name != BLAS and blocking.kernel not in ready.get(name, ()):
                wanted[name] = blocking.kernel
        return bool(wanted and self.wait_for_kernels(problem, wanted))

    def wait_for_kernels(self, problem: Problem, kernels: Mapping[str, str]) -> dict[str, str]:
        """Build one on each engine, all at once. Returns what each will run: "" if it failed."""
        start = perf_counter()
        running = self._engines.turns.take(self._warm_all, problem, kernels)
        self.waited_seconds += perf_counter() - start
        return running or {}

    def begin(self, problem: Problem) -> None:
        """List the devices, and make them ready for such problems. This returns at once."""
        starts, kind = self._roster.starts, kind_of(problem)
        if kind not in starts and in_background(self._serve, problem, starts):
            starts.setdefault(kind, True)
            self._roster.changed()

    def sparing_cores(self) -> contextlib.AbstractContextManager[None]:
        """Wraps a call of BLAS. It leaves a core to each start that is under way.

        BLAS's threads wait for one another, so one that shared its core would slow them tenfold.
        """
        if not (starts := sum(self._roster.starts.values())):
            return _ALL_CORES
        return processor.blas_held_to(max(2, self._inventory.host_only.host.cores - starts))

    def stop(self) -> None:
        """Once this returns, no start that has begun touches an engine or a driver."""
        busy, self._roster.starts = self._roster.is_starting, {}
        with _stepping if busy else contextlib.nullcontext():
            pass

    def _warm_all(self, problem: Problem, kernels: Mapping[str, str]) -> dict[str, str]:
        engines, news, running = self._engines, self._roster.news, {}
        opened = [engines.engine(name) for name in kernels if name not in self._roster.failed]
        for engine, start in [
            (x, engines.turns.submit(x.name, self._warm, x, problem, kernels[x.name], news))
            for x in opened
        ]:
            try:
                running[engine.name] = start.result()
                self._note_ready(engine, problem, kernels[engine.name])
            except OutOfMemory:  # a job knows what to do about that
                pass
            except EngineFault as fault:
                engines.dismiss(engine.name, news, fault)
                running[engine.name] = ""
        return running

    def _warm(self, engine: Engine, problem: Problem, kernel: str, warnings: list[str]) -> str:
        """Do all that the problem's first call would stop for. Returns the kernel that will run."""
        dtype = np.dtype(problem.result_dtype)
        *_, running = [engine.warm(dtype, each, warnings) for each in with_fallbacks(kernel)]
        if self._verifies:
            engine.verify(dtype)
        down_bytes = problem.count * problem.m * problem.n * dtype.itemsize
        with contextlib.suppress(OutOfMemory):
            engine.reserve(problem.least_bytes - down_bytes, down_bytes)
        return running

    def _note_ready(self, engine: Engine, problem: Problem, kernel: str) -> None:
        self._engines.note_profile(engine)
        self._roster.note_ready(engine.name, problem.result_dtype, kernel)

    def _compilation(self, device: Accelerator, problem: Problem) -> Compilation:
        kernels = [x for best in device.kernels(problem)[:1] for x in with_fallbacks(best.name)]
        dtype = np.dtype(problem.result_dtype)
        return Compilation(self._inventory.devices[device.name], device.profile, dtype, kernels)

    # These run in the background.

    def _serve(self, problem: Problem, starts: dict[Hashable, bool]) -> None:
        @contextlib.contextmanager
        def step() -> Iterator[None]:
            with _stepping:
                if starts is not self._roster.starts:
                    raise _Stopped
                yield

        starts[kind_of(problem)] = True
        try:
            with step():
                able = [x for x in self._inventory.machine.accelerators if x.kernels(problem)]
                caches = [self._compilation(device, problem) for device in able]
                for cache in caches:
                    cache.begin()  # even if the program is ending, for the sake of the next
            for device, cache in zip(able, caches, strict=True):
                kernel = device.kernels(problem)[0].name
                while starts is self._roster.starts and not cache.await_kernel(kernel):
                    pass
                self._start(device.name, problem, kernel, step)
        except _Stopped:
            pass
        except Exception as error:  # no caller is there to raise it to
            self._roster.news.append(f"the devices could not start, so BLAS goes on: {error!r}")
        finally:
            starts[kind_of(problem)] = False
            self._roster.changed()

    def _start(self, name: str, problem: Problem, kernel: str, step: Callable[[], Step]) -> None:
        """Build on a new engine, which no call can be using. Engines share built programs."""
        engines, roster, warnings = self._engines, self._roster, list[str]()
        if name in roster.failed or kernel in roster.ready_kernels(problem.result_dtype).get(
            name, ()
        ):
            return

        def in_turn(action: Callable[..., object], *arguments: object) -> None:
            def act() -> None:
                with step():
                    action(*arguments)

            while not engines.turns.take_if_free(act):
                with step():
                    pass

        try:
            with step():
                engine = engines.new(name)
            for each in with_fallbacks(kernel):
                with step():
                    engine.warm(np.dtype(problem.result_dtype), each, warnings)
            with step():
                if name not in engines.started:
                    self._warm(engine, problem, kernel, warnings)
                if engines.adopt(engine):
                    roster.news += warnings
                    self._note_ready(engine, problem, kernel)
                    return
            in_turn(self._warm_all, problem, {name: kernel})
        except EngineFault as fault:
            in_turn(engines.dismiss, name, roster.news, fault)


def kind_of(problem: Problem) -> Hashable:
    """Equal for problems that have the same kernels."""
    return problem.result_dtype, problem.precision, problem.left.narrow, problem.right.narrow


def _before_fork() -> None:
    _stepping.acquire(timeout=_LONGEST_FORK_WAIT_SECONDS)


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # the wait ran out
        _stepping.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
