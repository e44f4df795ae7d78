"""What lasts for a whole product, however many attempts it takes: C and the gate to it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hetmm.engines.meter import Meter
from hetmm.engines.protocol import Engine
from hetmm.host.hands import Hands
from hetmm.operands.destination import Destination
from hetmm.operands.product import Product
from hetmm.operands.stacks import ArrayStack
from hetmm.planning.shapes import Tile
from hetmm.runtime.journal import Journal
from hetmm.runtime.progress import Progress, Tally


class Stopped(Exception):
    """Unwinds an engine whose work was cancelled or recalled, or that failed on another thread."""


class Job:
    def __init__(
        self, product: Product, parts: int, progress: Progress | None, journal: Journal
    ) -> None:
        self.product = product
        self.warnings = journal.warnings
        self.cancelled = False
        self._journal = journal
        self._tally = Tally(progress, product.problem.flops) if progress else None
        self._gate = threading.RLock()
        self._writer_left = threading.Condition(self._gate)
        self._writers: set[int] = set()

        # When k is split, each part goes to a sum of its own. `finish` adds them in a fixed order.
        problem, dtype = product.problem, product.dtype
        self._sums = np.zeros((parts, problem.m, problem.n), dtype) if parts > 1 else None
        self._destinations = [product.destination]
        if self._sums is not None:
            self._destinations = [Destination(ArrayStack(x, ()), dtype, dtype) for x in self._sums]

    def meter(self, engine: Engine) -> Meter:
        meter = self._journal.meter(engine.name, engine.kind)
        meter.on_flops = self._tally.advance if self._tally else None
        return meter

    def terms_done(self, engine: str) -> float:
        return self._journal.meters[engine].flops / self.product.problem.flops_per_term

    def destination(self, tile: Tile) -> Destination:
        return self._destinations[tile.part]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wraps every write to C, so that none follows a cancellation."""
        with self._gate:
            if self.cancelled:
                raise Stopped
            self._writers.add(threading.get_ident())
        try:
            yield
        finally:
            with self._gate:
                self._writers.discard(threading.get_ident())
                if self.cancelled:
                    self._writer_left.notify_all()

    def cancel(self) -> None:
        """Stop the engines. They may take a while, but once this returns, none writes to C."""
        if self._tally:
            self._tally.silenced = True
        with self._gate:
            self.cancelled = True
            self._writers.discard(threading.get_ident())  # Ctrl-C may have left it there
            self._writer_left.notify_all()
            self._writer_left.wait_for(lambda: not self._writers)

    def finish(self) -> None:
        product = self.product
        if self._sums is not None:
            with np.errstate(all="ignore"):
                total = ArrayStack(self._sums.sum(axis=0), ())
            product.destination.pour(product.problem.whole, total, Hands())
        if self._tally:
            self._tally.finish()
