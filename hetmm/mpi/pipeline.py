"""The one path of a distributed product: agree, multiply panel after panel, agree again."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetmm.functions import checked_scheduler, default_scheduler
from hetmm.mpi import node, panels, record
from hetmm.mpi.agreement import together
from hetmm.mpi.courier import Courier, Delivery
from hetmm.mpi.exchange import Exchange
from hetmm.mpi.grid import Grid
from hetmm.mpi.layout import Block, Layout, Spread
from hetmm.operands.arguments import Argument
from hetmm.operands.call import summed_in
from hetmm.operands.kept import Kept
from hetmm.planning.shapes import as_slice
from hetmm.runtime.progress import Progress
from hetmm.runtime.report import Report
from hetmm.scheduler import Scheduler


def multiply(
    a: Any,
    b: Any,
    grid: Grid,
    scheduler: Scheduler | None,
    progress: Progress | None = None,
) -> np.ndarray:
    """This rank's block of the product. `progress` is told the steps done, and their total."""
    start, comm = time.perf_counter(), grid.everyone
    with together(comm):
        scheduler = checked_scheduler(scheduler) or default_scheduler()
        left, right = Argument.of(a), Argument.of(b)
        mine = Block.of(left, "A"), Block.of(right, "B"), node.Claim.of(scheduler)
    a_blocks, b_blocks, claims = zip(*comm.allgather(mine), strict=True)
    across = grid.across.size
    layout = Layout(Spread.of(a_blocks, across, "A"), Spread.of(b_blocks, across, "B"))

    with together(comm):
        steps = panels.steps(layout, grid.across.rank)
        exchange = Exchange(a, b, grid, layout, steps)
        allocate = np.empty if steps else np.zeros
        c = allocate((left.shape[0], right.shape[1]), summed_in(layout.dtype))
        record.trace_by_rank(scheduler)

    reports = []
    with together(comm):
        with (
            Courier(comm, exchange, steps) as courier,
            node.confined(scheduler, node.allot(claims, comm.rank)),
        ):
            for report in _sum(courier, exchange, c, scheduler):
                reports.append(report)
                if progress:
                    progress(len(reports), len(steps))
        with np.errstate(over="ignore"):
            c = c.astype(layout.dtype, copy=False)
        record.finish(scheduler, reports, courier.meter, start)
    return c


def _sum(
    deliveries: Iterable[Delivery], exchange: Exchange, c: np.ndarray, scheduler: Scheduler
) -> Iterator[Report]:
    """Add up the steps in `c`. A block of A that meets several panels of B is kept meanwhile."""
    with ExitStack() as lease:
        for step, arrived in deliveries:
            if c.size == 0:  # this rank only serves the others
                continue
            if step.columns.start == 0:
                lease.close()
                a = exchange.operand("a", step, arrived)
                if len(step.columns) < c.shape[1] and not isinstance(a, Kept):
                    a = lease.enter_context(scheduler.keep(a))
            b = exchange.operand("b", step, arrived)
            scheduler.gemm(a, b, c[:, as_slice(step.columns)], beta=int(step.inner.start > 0))
            yield scheduler.report
