"""Asks the session where a program's call belongs, and computes it unless that is BLAS."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from hetmm.accel.entrances import Small
from hetmm.accel.gates import Outcome, settings
from hetmm.accel.sites import PACKAGE, Factored, Missed, Site, calling_line
from hetmm.accel.summary import Summary
from hetmm.operands.call import Call, Product
from hetmm.operands.delegation import suits_numpy
from hetmm.operands.leases import will_write
from hetmm.operands.plain import TINY_VOLUME, plain_volume
from hetmm.planning.machine import BLAS
from hetmm.runtime import factoring
from hetmm.runtime.report import TOO_BRIEF
from hetmm.runtime.routing import Choice
from hetmm.runtime.session import Session

_LOOP_VOLUME = 64**3  # for types that BLAS lacks, hetmm gains from about here

# Compiled code calls BLAS on pieces, from many threads at once: scikit-learn's have 256 rows. Those
# would queue for the GIL and the device.
_FORTRAN_VOLUME = 2**29

_LONG_SECONDS = 0.01
_MOST_CUBES = 4  # of n³ flops, in any function of linalg
_THREADED_ENTRIES = 100**2  # OpenBLAS factors a smaller matrix on one thread

_current: Dispatcher | None = None


def serve(dispatcher: Dispatcher | None) -> None:
    """From now on this one gets the products. With None, the gates pass everything."""
    global _current
    _current = dispatcher
    if dispatcher is None:
        settings.blas_types = settings.other_types = settings.fortran = Small.entries = math.inf
        return
    session = dispatcher.session
    settings.main_thread = threading.main_thread().ident
    settings.blas_types = min(session.pinned_volume, TINY_VOLUME)
    settings.other_types = min(session.pinned_volume, _LOOP_VOLUME)
    settings.fortran = min(session.pinned_volume, _FORTRAN_VOLUME)
    dispatcher.gate_linalg()


def for_caller() -> Dispatcher | None:
    """For a handler to call first. hetmm's own products, on any thread, have none."""
    caller = sys._getframe(1).f_back
    return None if caller and caller.f_code.co_filename.startswith(PACKAGE) else _current


def current() -> Dispatcher | None:
    return _current


class Dispatcher:
    def __init__(self, session: Session) -> None:
        self.session, self.summary = session, Summary()
        self.saw_start = False
        """Whether devices were starting at the last look. It is quicker to read than to ask."""

    def gate_linalg(self) -> None:
        """Let small calls pass the hooks, unless they would take a core from a start."""
        self.saw_start = self.session.is_starting
        if self is _current:
            brief = (self.session.least_flops / _MOST_CUBES) ** (2 / 3)
            Small.entries = min(brief, _THREADED_ENTRIES) if self.saw_start else brief

    def sparing_cores(self) -> contextlib.AbstractContextManager[None]:
        """Wraps a call that the original does, which leaves a core to any start under way."""
        self.gate_linalg()
        return self.session.sparing_cores()

    def offer(
        self,
        a: np.ndarray,
        b: np.ndarray,
        out: np.ndarray | None,
        site: Site,
        *,
        uses_blas: bool = True,
        apart: bool = False,
        prepare: Callable[[], object] = tuple,
        if_not_finite: Callable[[np.ndarray], Callable[[], object]] | None = None,
    ) -> Outcome | None:
        """`a @ b`, of matrices or stacks. The outcome has no result if the original is to do it.

        Args:
            uses_blas: Whether the original would call BLAS, for types that BLAS has.
            apart: Whether hetmm is to put the result in a new array, even if `out` is given.
            prepare: Called before hetmm reads the operands, if it is to.
            if_not_finite: Gives the outcome's `finish` for a result that holds inf or NaN.
        """
        start, session, starting = perf_counter(), self.session, self.session.starting_seconds
        precision, target = session.options.precision, None if apart else out
        if volume := plain_volume(a, b, out):
            if (brief := session.brief_volumes[a.dtype]) and self is _current:
                settings.blas_types = brief  # the gates pass what the session would
            if volume < brief:
                return self._leave(site, None, start)
            choice = session.choose_plain(a, b, precision)
            if choice.as_given:
                return self._leave(site, choice, start)
            if out is not None and out.shape != (len(a), b.shape[1]):
                return None
            prepare()
            result = session.matmul(a, b, target, precision, choice, start, np.empty)
        else:
            if out is not None:
                will_write(out)
            if not (a.size and b.size) or suits_numpy(a, b, out, session.unplanned_volume):
                return None
            try:
                call = Call(a, b, None)
            except (ValueError, MemoryError):
                return None  # the original raises it in its own words
            if out is not None and (out.shape, out.dtype) != (call.result.shape, call.result.dtype):
                return None
            products: list[Product] = []
            call.perform(products.append, precision)
            choice = session.choose_product(problem := products[0].problem)
            if uses_blas and choice.as_given and problem.suits_blas and problem.floating:
                return self._leave(site, choice, start)
            prepare()
            result = call.result if target is None else target
            session.perform(call if target is None else Call(a, b, target), precision, start)

        outcome, (engines, reason, launches) = Outcome(result), session.outline
        floats = result.dtype.kind in "fc"
        if if_not_finite and floats and not session.is_finite(result, a.shape[-1]):
            outcome = Outcome(result, if_not_finite(result))
        seconds, starting = perf_counter() - start, session.starting_seconds - starting
        self.summary.add(site, engines, reason, seconds, launches, starting)
        return outcome

    @contextlib.contextmanager
    def attempt(self, name: str, request: factoring.Request) -> Iterator[Any]:
        """`factoring.attempt`, for the summary too."""
        start, site = perf_counter(), (calling_line(), Factored(name, request.workload))
        session, starting = self.session, self.session.starting_seconds
        try:
            with factoring.attempt(session, request) as found:
                yield found
        finally:
            engines, reason, launches = session.outline
            seconds, starting = perf_counter() - start, session.starting_seconds - starting
            self.summary.add(site, engines or BLAS, reason, seconds, launches, starting)
            self.gate_linalg()

    @contextlib.contextmanager
    def missing(self, name: str, given: Iterable[Any], reason: str) -> Iterator[None]:
        """Wraps a call that the original does. If long, it is counted, less the calls within it."""
        start, within = perf_counter(), self.summary.counted_seconds
        try:
            with self.sparing_cores():
                yield
        finally:
            seconds = perf_counter() - start - (self.summary.counted_seconds - within)
            if seconds >= _LONG_SECONDS:
                shapes = tuple(x.shape for x in given if isinstance(x, np.ndarray))
                self.summary.add((calling_line(), Missed(name, shapes)), "the CPU", reason, seconds)

    def _leave(self, site: Site, choice: Choice | None, start: float) -> Outcome:
        """The original does the call."""
        session = self.session
        cores = self.sparing_cores()
        cores.__enter__()  # if the original raises, this is dropped, which also ends it

        def finish() -> None:
            cores.__exit__(None, None, None)
            self.summary.add(site, BLAS, choice or TOO_BRIEF, seconds := perf_counter() - start)
            if choice:
                session.observe(choice, seconds)

        return Outcome(None, finish)
