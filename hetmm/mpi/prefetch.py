"""Fetches the next step's blocks while the caller multiplies the last.

Most MPI libraries move a non-blocking collective along only while they are being called. So a
thread keeps calling, and naps in between to leave the core to the engines.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import numpy as np
from mpi4py import MPI

from hetmm.engines.protocol import PACK, Meter
from hetmm.host.threads import Workers
from hetmm.mpi.exchange import Broadcast, Exchange
from hetmm.mpi.steps import Step
from hetmm.runtime.trace import EXCHANGE, WAIT

Delivery = tuple[Step, dict[str, Broadcast]]

_NAP_SECONDS = 2e-4
_POLLS_BETWEEN_NAPS = 16


class Prefetcher:
    """Iterate over it for each step with its blocks, which last until the next is asked for.

    A flag goes round with every step. Once any rank has failed, or has left the `with` block early,
    the deliveries end at the same step on all ranks, with no collective left unmatched.
    """

    def __init__(self, comm: MPI.Intracomm, exchange: Exchange, steps: Sequence[Step]) -> None:
        self.meter = Meter("MPI", "mpi", tracing=True)
        self.meter.seconds = dict.fromkeys((PACK, EXCHANGE, WAIT), 0.0)
        self._comm, self._exchange = comm, exchange
        self._deliveries = self._deliver(steps)
        self._thread = Workers(1, "hetmm-mpi")
        self._threaded = comm.size > 1 and MPI.Query_thread() >= MPI.THREAD_SERIALIZED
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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leaving = True
        self._awaited.set()
        self._begin(deque, self._deliveries, 0)()
        self._thread.close()

    def _begin(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Start a call on the thread, or put it off if MPI allows none. Returns its `result`."""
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
