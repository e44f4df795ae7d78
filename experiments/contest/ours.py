"""hetmm as a contestant: called as a case says, with the figures of its Report."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import hetmm
from experiments.contest.cases import Case
from experiments.contest.stopwatch import Stopwatch, Timing
from hetmm.cli.output import format_bytes, format_engines
from hetmm.cli.problem import Problem

_ENGINE_FIGURES = (
    "name",
    "kind",
    "kernel",
    "flops",
    "launches",
    "bytes_to_device",
    "bytes_from_device",
    "peak_bytes",
    "packing_seconds",
    "transfer_seconds",
    "compute_seconds",
)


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
            limited = options | {"memory_limit": case.memory_limit}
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
        report = scheduler.report

    uploaded = sum(engine.bytes_to_device for engine in report.engines)
    engines = [{name: getattr(e, name) for name in _ENGINE_FIGURES} for e in report.engines]
    return timing.noting(
        f"{format_engines(report)}; {format_bytes(uploaded)} up",
        last_report={"seconds": report.seconds, "engines": engines},
    )
