"""hetmm as a contestant: called as a case says, with the figures of its Report."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import hetmm
from experiments.contest.cases import Case
from experiments.contest.stopwatch import Stopwatch, Timing
from hetmm.cli.output import format_bytes, format_engines, last_report
from hetmm.cli.problem import Problem


def time_hetmm(
    case: Case,
    problem: Problem,
    stopwatch: Stopwatch,
    scheduler: hetmm.Scheduler,
    options: dict[str, Any],
) -> Timing:
    """Time `case` on `scheduler`, or on one like it where the case sets a memory limit."""
    with ExitStack() as stack:
        if case.memory_limit is not None:
            limited: dict[str, Any] = options | {"memory_limit": case.memory_limit}
            scheduler = stack.enter_context(hetmm.Scheduler(**limited))
        scheduler.warm()
        if case.pinned:
            problem = problem.copied_to(
                lambda like: hetmm.empty(like.shape, like.dtype, scheduler=scheduler)
            )
        a: Any = problem.a
        if case.keep:
            a = scheduler.keep(a)
            stack.callback(a.release)
        out = problem.out if case.out else None
        timing = stopwatch.time(
            problem, lambda: scheduler.matmul(a, problem.b, out=out, precision=case.precision)
        )
        report = last_report(scheduler)

    uploaded = sum(engine.bytes_to_device for engine in report.engines)
    return timing.noting(
        f"{format_engines(report)}; {format_bytes(uploaded)} up",
        last_report=asdict(report),
    )
