"""Times hetmm, called as a case says, with the figures of its Report."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import hetmm
from experiments.peers.cases import Case
from experiments.stopwatch import Stopwatch, Timing
from hetmm.tuning.benchmark import CheckedProduct, let_blas_rest
from hetmm.tuning.output import format_engines
from hetmm.units import format_bytes


def time_hetmm(
    case: Case,
    product: CheckedProduct,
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
            product = product.copied_to(
                lambda like: hetmm.empty(like.shape, like.dtype, scheduler=scheduler)
            )
        a: Any = product.a
        if case.keep:
            a = scheduler.keep(a)
            stack.callback(a.release)
        out = product.out if case.out else None
        timing = stopwatch.time(
            product, lambda: scheduler.matmul(a, product.b, out=out, precision=case.precision)
        )
        report = scheduler.report
    if any(engine.kind == "blas" and engine.flops for engine in report.engines):
        let_blas_rest()

    uploaded = sum(engine.bytes_to_device for engine in report.engines)
    return timing.noting(
        f"{format_engines(report)}; {format_bytes(uploaded)} up",
        last_report=asdict(report),
    )
