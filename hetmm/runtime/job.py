"""What lasts for a whole product, however many attempts it takes: C, the meters and the gate."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from hetmm.engines.meter import Meter
from hetmm.engines.protocol import Engine
from hetmm.host.hands import Hands
from hetmm.operands.destination import Destination
from hetmm.operands.product import Product
from hetmm.operands.stacks import ArrayStack
from hetmm.planning.shapes import Tile

Progress = Callable[[int, int], object]


class Stopped(Exception):
    """Unwinds an engine whose job was cancelled, or that failed on another of its threads."""


class Job:
    def __init__(
        self, product: Product, parts: int, progress: Progress | None, tracing: bool
    ) -> None:
        self.product = product
        self.meters: dict[str, Meter] = {}
        self.warnings: list[str] = []
        self.cancelled = False
        self._tracing, self._progress, self._flops_done = tracing, progress, 0
        self._reporting = threading.Lock()
        self._gate = threading.Condition()
        self._writers: set[int] = set()

        # When k is split, each part goes to a sum of its own. `finish` adds them in a fixed order.
        problem, dtype = product.problem, product.dtype
        self._sums = np.zeros((parts, problem.m, problem.n), dtype) if parts > 1 else None
        self._destinations = [product.destination]
        if self._sums is not None:
            self._destinations = [Destination(ArrayStack(x, ()), dtype, dtype) for x in self._sums]

    def meter(self, engine: Engine) -> Meter:
        if engine.name not in self.meters:
            on_flops = self._advance if self._progress else None
            intervals: list | None = [] if self._tracing else None
            self.meters[engine.name] = Meter(engine.name, engine.kind, on_flops, intervals)
        return self.meters[engine.name]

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
                    self._gate.notify_all()

    def cancel(self) -> None:
        """Stop the engines. They may take a while, but once this returns, none writes to C."""
        with self._gate:
            self.cancelled = True
            self._gate.wait_for(lambda: self._writers <= {threading.get_ident()})

    def finish(self) -> None:
        product = self.product
        if self._sums is not None:
            with np.errstate(all="ignore"):
                total = ArrayStack(self._sums.sum(axis=0), ())
            product.destination.pour(product.problem.whole, total, Hands())
        if self._progress:
            self._progress(product.problem.flops, product.problem.flops)

    def _advance(self, flops: int) -> None:
        """Work that is done again counts again, so the total is held back for `finish`."""
        total = self.product.problem.flops
        with self._reporting:
            self._flops_done += flops
            if self._progress and self._flops_done < total and not self.cancelled:
                self._progress(self._flops_done, total)
