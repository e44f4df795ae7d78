"""Times hetmm, called as a case says, with the figures of its Report."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import hetmm
from experiments.peers.cases import BEST_PEER, RESIDENT, Case
from experiments.peers.link import copying_seconds, link_seconds
from experiments.stopwatch import Missing, Stopwatch, Timing
from hetmm.tuning.benchmark import CheckedProduct, let_blas_rest
from hetmm.tuning.flags import device_indices
from hetmm.tuning.output import format_engines
from hetmm.units import format_bytes


def time_hetmm(
    case: Case,
    product: CheckedProduct,
    stopwatch: Stopwatch,
    scheduler: hetmm.Scheduler,
    options: dict[str, Any],
) -> Timing:
    """Time `case` on `scheduler`, or on one like it where the case has options of its own."""
    own = dict(case.options)
    if case.engines:
        own["devices"] = case.engines * [_first_device(options)]
    with ExitStack() as stack:
        if own:
            scheduler = stack.enter_context(hetmm.Scheduler(**(options | own)))
        scheduler.warm()
        if case.pinned:
            product = _pinned(product, scheduler)
        if case.refused:
            product = _badly_scaled(product)
        a: Any = product.a
        if case.keep:
            a = scheduler.keep(a)
            stack.callback(a.release)
        out = product.out if case.out else None

        def multiply() -> Any:
            if product.out.dtype == product.b.dtype:
                return scheduler.matmul(a, product.b, out=out, precision=case.precision)
            return scheduler.gemm(a, product.b, product.out)  # `matmul` would sum in their type

        timing = stopwatch.time(product, multiply)
        reports = [report := usual_report(scheduler, multiply)]
        for _ in range(stopwatch.repeats if case.engines else 0):  # their shares vary by the run
            multiply()
            reports.append(scheduler.report)
    if any(engine.kind == "blas" and engine.flops for engine in report.engines):
        let_blas_rest()

    uploaded = sum(engine.bytes_to_device for engine in report.engines)
    operands = [product.b] if case.shape.gram else [product.a, product.b]
    operand_bytes = sum(x.nbytes for x in operands)
    packed = [sum(x.bytes_packed for x in each.engines) / operand_bytes for each in reports]
    link = copying = None
    if case.against in (BEST_PEER, RESIDENT) and uploaded:
        device = hetmm.devices()[_first_device(options)]
        link = link_seconds(device, operand_bytes, product.out.nbytes, stopwatch.repeats)
        copying = None if case.pinned else copying_seconds(operands, product.out, stopwatch.repeats)
    return timing.noting(
        f"{format_engines(report)}; {format_bytes(uploaded)} up; "
        f"at most {max(packed):.2f} × the operands packed",
        link_seconds=link,
        copying_seconds=copying,
        packed_over_operands=packed,
        kernels=[engine.kernel for engine in report.engines if engine.flops],
        last_report=asdict(report),
    )


def usual_report(scheduler: hetmm.Scheduler, multiply: Callable[[], Any]) -> hetmm.Report:
    """The last call's, unless that was one of the router's few trials of the slower side."""
    while scheduler.report.reason.startswith("It was a trial"):
        multiply()
    return scheduler.report


def _pinned(product: CheckedProduct, scheduler: hetmm.Scheduler) -> CheckedProduct:
    """The same product in pinned memory."""
    given = product.a, product.b, product.out
    a, b, out = (hetmm.empty(x.shape, x.dtype, scheduler=scheduler) for x in given)
    a[:], b[:] = product.a, product.b
    return replace(product, a=a, b=b, out=out)


def _badly_scaled(product: CheckedProduct) -> CheckedProduct:
    """The same terms exactly, but each large entry of A meets a small one of B."""
    scales = np.resize(np.array([1, 2**20], product.a.dtype), product.shape.k)
    return replace(product, a=product.a * scales, b=product.b / scales[:, None])


def _first_device(options: dict[str, Any]) -> int:
    """Of those that a scheduler with these options uses."""
    if "devices" in options:
        chosen = options["devices"]
    elif "HETMM_DEVICES" in os.environ:
        chosen = device_indices(os.environ["HETMM_DEVICES"].strip())
    else:
        chosen = [x.index for x in hetmm.devices() if x.kind != "cpu" and not x.simulated]
    if not chosen:
        raise Missing("there is no GPU; name another OpenCL device with --devices")
    return chosen[0]
