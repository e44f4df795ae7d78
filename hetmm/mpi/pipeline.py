"""The one path of a distributed product: agree, multiply block after block, agree again."""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

import numpy as np
from mpi4py import MPI

from hetmm.engines.protocol import Meter
from hetmm.mpi import interrupts, node
from hetmm.mpi.agreement import together
from hetmm.mpi.distribution import Distribution, Holding, Spread
from hetmm.mpi.exchange import Delivery, Exchange, Prefetcher
from hetmm.mpi.grid import Grid
from hetmm.mpi.steps import cut
from hetmm.operands.arguments import Argument, summed_in
from hetmm.operands.kept import Kept
from hetmm.planning.shapes import as_slice
from hetmm.runtime.progress import Callback
from hetmm.runtime.report import EngineReport, Report
from hetmm.runtime.session import Session
from hetmm.scheduler import Scheduler, checked_scheduler, session_of

_renamed: weakref.WeakSet[Session] = weakref.WeakSet()


def multiply(
    a: Any, b: Any, grid: Grid, scheduler: Scheduler | None, progress: Callback | None = None
) -> np.ndarray:
    """This rank's block of the product. `progress` is told the steps done, and their total."""
    with interrupts.holding():
        return _multiply(a, b, grid, scheduler, progress)


def _multiply(
    a: Any, b: Any, grid: Grid, scheduler: Scheduler | None, progress: Callback | None
) -> np.ndarray:
    start, comm = time.perf_counter(), grid.everyone
    with together(comm):
        scheduler = checked_scheduler(scheduler)
        session = session_of(scheduler)
        left, right = Argument(a), Argument(b)
        mine = Holding.of(left, "A"), Holding.of(right, "B"), node.Claim.of(session)
    a_blocks, b_blocks, claims = zip(*comm.allgather(mine), strict=True)
    across = grid.across.size
    distribution = Distribution(Spread.of(a_blocks, across, "A"), Spread.of(b_blocks, across, "B"))

    with together(comm):
        steps = cut(distribution, grid.across.rank)
        exchange = Exchange(a, b, grid, distribution, steps)
        allocate = np.empty if steps else np.zeros
        c = allocate((left.shape[0], right.shape[1]), summed_in(distribution.dtype))
        prefetcher = Prefetcher(comm, exchange, steps, callable(session.options.progress))
        allotment = node.allot(claims, comm.rank)
        _trace_by_rank(session)

    reports = []
    with together(comm):
        with prefetcher, node.confined(session, allotment):
            for report in _sum(prefetcher, exchange, c, scheduler):
                reports.append(report)
                if progress:
                    progress(len(reports), len(steps))
        with np.errstate(over="ignore"):
            c = c.astype(distribution.dtype, copy=False)
        _record(session, reports, prefetcher.meter, start)
    return c


def _sum(
    deliveries: Iterable[Delivery], exchange: Exchange, c: np.ndarray, scheduler: Scheduler
) -> Iterator[Report]:
    """Add up the steps in `c`. A block of A that meets several blocks of B is kept meanwhile."""
    with ExitStack() as lease:
        for step, arrived in deliveries:
            interrupts.raise_held()
            if c.size == 0:  # this rank only serves the others
                continue
            if step.columns.start == 0:
                lease.close()
                a = exchange.operand("a", step, arrived)
                if len(step.columns) < c.shape[1] and not isinstance(a, Kept):
                    a = lease.enter_context(scheduler.keep(a))
            b = exchange.operand("b", step, arrived)
            part, beta = c[:, as_slice(step.columns)], int(step.inner.start > 0)
            interrupts.allowing(scheduler.gemm, a, b, part, beta=beta)
            yield scheduler.report


def _trace_by_rank(session: Session) -> None:
    """From now on, rank 3 of the world writes `run.rank3.json` in place of `run.json`."""
    if (path := session.options.trace) and session not in _renamed:
        session.trace_to(path.with_stem(f"{path.stem}.rank{MPI.COMM_WORLD.rank}"))
        _renamed.add(session)


def _record(session: Session, reports: Sequence[Report], prefetcher: Meter, start: float) -> None:
    """Leave on the session the report and the trace of a call whose steps gave these reports."""
    stop = time.perf_counter()
    by_name = defaultdict(list)
    for report in reports:
        for engine in report.engines:
            by_name[engine.name].append(engine)
    reason = reports[-1].reason if reports else "This rank had nothing to multiply."
    session.record(Report(stop - start, tuple(map(_summed, by_name.values())), reason))
    session.add_to_trace("distributed product", start, stop, prefetcher)


def _summed(parts: Sequence[EngineReport]) -> EngineReport:
    totals: dict[str, Any] = {
        name: (max if name == "peak_bytes" else sum)([getattr(part, name) for part in parts])
        for name in (field.name for field in fields(EngineReport))
        if not isinstance(getattr(parts[0], name), str)
    }
    kernels = {kernel for part in parts for kernel in part.kernel.split("+") if kernel}
    return replace(parts[0], kernel="+".join(sorted(kernels, reverse=True)), **totals)
