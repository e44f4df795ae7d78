"""Brings each step's blocks to the ranks that need them, by non-blocking collectives.

The next step's blocks are fetched while the caller multiplies the last.

Most MPI libraries move a non-blocking collective along only while they are being called. So a
thread keeps calling, and naps in between to leave the core to the engines.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI

from hetmm.engines.protocol import PACK, Meter
from hetmm.host.threads import Workers
from hetmm.mpi.distribution import Distribution
from hetmm.mpi.grid import Grid
from hetmm.mpi.steps import Step
from hetmm.operands.arguments import Argument
from hetmm.operands.kept import Kept
from hetmm.planning.shapes import as_slice, overlap
from hetmm.runtime.trace import EXCHANGE, WAIT

MESSAGE_BYTES = 1 << 30
"""A larger block goes as several messages. Before MPI 4, a count must be under 2³¹."""

_NAP_SECONDS = 2e-4
_POLLS_BETWEEN_NAPS = 16


@dataclass(frozen=True)
class Broadcast:
    """A matrix that each rank of `comm` is to have, and of which each has some rows so far."""

    matrix: np.ndarray
    comm: MPI.Intracomm
    holdings: Sequence[range]
    """Each rank's rows."""

    def send(self) -> Iterator[MPI.Request]:
        """Start the collectives that complete it on every rank.

        One `Iallgatherv` would do, but mpi4py frees its counts while MPI may still read them.
        """
        for root, rows in enumerate(self.holdings):
            data = self.matrix[as_slice(rows)].reshape(-1).view(np.uint8)
            for start in range(0, len(data), MESSAGE_BYTES):
                yield self.comm.Ibcast(data[start : start + MESSAGE_BYTES], root=root)


class Exchange:
    """This rank's parts of `"a"` and `"b"`, and room for two blocks of each that travels."""

    def __init__(
        self, a: Any, b: Any, grid: Grid, distribution: Distribution, steps: Sequence[Step]
    ) -> None:
        self._given, self._grid, self._distribution = {"a": a, "b": b}, grid, distribution
        self._own = {name: Argument(operand) for name, operand in self._given.items()}
        # Read once: asking for a rank is a call of MPI, and another thread may be in one.
        self._ranks = {"a": grid.across.rank, "b": grid.down.rank}
        self._rows = len(distribution.a.rows[self._ranks["b"]])
        depth = max((len(step.inner) for step in steps), default=0)
        width = max((len(step.columns) for step in steps), default=0)
        self._buffers = {}
        a_dtype, b_dtype = distribution.a.dtype, distribution.b.dtype
        if grid.across.size > 1:
            self._buffers["a"] = itertools.cycle(np.empty((2, self._rows * depth), a_dtype))
        if grid.down.size > 1:
            self._buffers["b"] = itertools.cycle(np.empty((2, depth * width), b_dtype))

    @property
    def stores(self) -> list[Any]:
        return [each.data for each in self._own.values() if each.array is None]

    @property
    def may_pack_ahead(self) -> bool:
        """Not if that would read one store while the caller reads the other, and either minds."""
        stores, one_travels = self.stores, len(self._buffers) == 1
        return not (one_travels and len(stores) == 2) or all(x.bears_threads for x in stores)

    def blocks(self, step: Step) -> dict[str, Broadcast]:
        """Unfilled blocks of the operands that travel, in the memory of those of two steps ago."""
        blocks, depth = {}, len(step.inner)
        if "a" in self._buffers:
            rows, columns = range(self._rows), self._distribution.a.columns
            holdings = [rows if step.inner.start in held else range(0) for held in columns]
            matrix = self._matrix("a", len(rows), depth)
            blocks["a"] = Broadcast(matrix, self._grid.across, holdings)
        if "b" in self._buffers:
            holdings = [_within(step.inner, held) for held in self._distribution.b.rows]
            matrix = self._matrix("b", depth, len(step.columns))
            blocks["b"] = Broadcast(matrix, self._grid.down, holdings)
        return blocks

    def pack(self, step: Step, blocks: dict[str, Broadcast]) -> None:
        """Fill in this rank's rows of each block."""
        for name, block in blocks.items():
            if block.matrix.size and (rows := block.holdings[self._ranks[name]]):
                block.matrix[as_slice(rows)] = _part(self._own[name], *self._held(name, step))

    def operand(self, name: str, step: Step, blocks: dict[str, Broadcast]) -> Any:
        """What the step multiplies: a block that has arrived, or else a part of this rank's own."""
        if name in blocks:
            return blocks[name].matrix
        rows, columns = self._held(name, step)
        own, given = self._own[name], self._given[name]
        if (len(rows), len(columns)) == own.shape:
            if isinstance(given, Kept):
                return given
            if own.array is None:
                return own.data
        return _part(own, rows, columns)

    def _held(self, name: str, step: Step) -> tuple[range, range]:
        """The rows and columns of this rank's part that the step reads."""
        if name == "a":
            columns = self._distribution.a.columns[self._ranks[name]]
            return range(self._rows), _within(columns, step.inner)
        return _within(self._distribution.b.rows[self._ranks[name]], step.inner), step.columns

    def _matrix(self, name: str, rows: int, columns: int) -> np.ndarray:
        return next(self._buffers[name])[: rows * columns].reshape(rows, columns)


Delivery = tuple[Step, dict[str, Broadcast]]


class Prefetcher:
    """Iterate over it for each step with its blocks, which last until the next is asked for.

    A flag goes round with every step. Once any rank has failed, or has left the `with` block early,
    the deliveries end at the same step on all ranks, with no collective left unmatched.
    """

    def __init__(
        self, comm: MPI.Intracomm, exchange: Exchange, steps: Sequence[Step], calls_back: bool
    ) -> None:
        """`calls_back` says that the multiply runs the program's code, which may call MPI."""
        self.meter = Meter("MPI", "mpi", tracing=True)
        self.meter.seconds = dict.fromkeys((PACK, EXCHANGE, WAIT), 0.0)
        self._comm, self._exchange = comm, exchange
        self._deliveries = self._deliver(steps)
        self._thread = Workers(1, "hetmm-mpi")
        # So may a store, such as one of parallel HDF5.
        level = MPI.THREAD_MULTIPLE if calls_back or exchange.stores else MPI.THREAD_SERIALIZED
        self._threaded = comm.size > 1 and MPI.Query_thread() >= level and exchange.may_pack_ahead
        self._awaited = threading.Event()
        self._leaving = False
        self._packing_error: BaseException | None = None

    def __iter__(self) -> Iterator[Delivery]:
        arrival = self._begin(next, self._deliveries, None)
        while True:
            with self._timed(WAIT):
                self._awaited.set()
                delivery = arrival()
                self._awaited.clear()
            if delivery is None:
                break
            arrival = self._begin(next, self._deliveries, None)
            yield delivery
        if self._packing_error:
            raise self._packing_error

    def __enter__(self) -> Prefetcher:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._leaving = True
        self._awaited.set()
        self._begin(deque, self._deliveries, 0)()
        self._thread.close()

    def _begin(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Start a call on the thread, or put it off if none is allowed. Returns its `result`."""
        if self._threaded:
            return self._thread.submit(function, *arguments).result
        return lambda: function(*arguments)

    def _deliver(self, steps: Sequence[Step]) -> Iterator[Delivery]:
        for step in steps:
            blocks = self._exchange.blocks(step)
            try:
                with self._timed(PACK):
                    self._exchange.pack(step, blocks)
            except BaseException as error:
                self._packing_error = error
            failures = np.array([self._leaving or self._packing_error is not None], np.intc)
            with self._timed(EXCHANGE):
                requests = [request for block in blocks.values() for request in block.send()]
                self._complete([*requests, self._comm.Iallreduce(MPI.IN_PLACE, failures)])
            if failures[0]:
                return
            yield step, blocks

    def _complete(self, requests: list[MPI.Request]) -> None:
        while not any(MPI.Request.Testall(requests) for _ in range(_POLLS_BETWEEN_NAPS)):
            if self._awaited.wait(_NAP_SECONDS):
                MPI.Request.Waitall(requests)

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.meter.spent(activity, start)


def _within(span: range, other: range) -> range:
    """What the two have in common, counted from the start of `span`."""
    common = overlap(span, other)
    return range(common.start - span.start, common.stop - span.start) if common else range(0)


def _part(operand: Argument, rows: range, columns: range) -> np.ndarray:
    if operand.transposed:
        return _part(operand.T, columns, rows).T
    return np.asarray(operand.data[as_slice(rows), as_slice(columns)])
