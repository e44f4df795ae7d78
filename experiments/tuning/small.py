"""What hetmm costs where it has little to gain: small products, a tiny one, and planning."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import hetmm
from experiments.records import Record, Row, markdown
from experiments.stopwatch import Missing
from experiments.tuning import scaling
from experiments.tuning.bench import Bench, Variant, caption, describe
from hetmm import units
from hetmm.tuning import plots
from hetmm.tuning.benchmark import CheckedProduct
from hetmm.tuning.output import format_engines

_SIZES = (256, 512, 1024, 1280, 1536, 2048, 4096)
_NUMPY, _COLD, _WARM = "NumPy", "devices not yet started", "devices started"
_CROWDED = "devices started, just after a BLAS call"
_SERIES = (_COLD, _WARM, _CROWDED)
_LEAST_SECONDS = 8  # BLAS's own times scatter by 15%, so 5% needs hundreds of rounds to show

_TINY_SIZE, _TINY_CALLS, _TINY_ROUNDS = 4, 1000, 15
_PLANNED_SIZE, _PLANNED_DEVICES = 100_000, 8


def measure(bench: Bench) -> Iterator[Row]:
    try:
        devices = bench.devices
    except Missing:
        devices = []
    yield describe(devices)
    for product in map(bench.square, _SIZES):
        with hetmm.Scheduler(bench.named_devices) as cold:
            warm = Variant.planned(bench.scheduler(devices), product)
            variants = {
                _NUMPY: Variant.numpy(product),
                _COLD: _unstarted(cold, product),
                _WARM: warm,
            }
            yield from bench.compare(product, variants, _LEAST_SECONDS)
        if warm.on_device:  # alone, or NumPy would be dropped as hopeless beside it
            yield from bench.compare(product, {_CROWDED: _after_blas(warm)}, _LEAST_SECONDS / 4)
    yield _tiny_product()
    yield _planning(bench.profile)


def _unstarted(scheduler: hetmm.Scheduler, product: CheckedProduct) -> Variant:
    """Not `Variant.planned`: asking for a plan would list the devices."""
    return Variant(
        lambda: scheduler.matmul(product.a, product.b, product.out),
        on_blas=True,
        on_device=False,
        ran_on=lambda: format_engines(scheduler.report),
    )


def _after_blas(variant: Variant) -> Variant:
    """BLAS's threads spin on every core meanwhile. The product that wakes them is timed too."""
    small = np.ones((2, 256, 256), np.float32)

    def multiply() -> np.ndarray:
        np.matmul(*small)
        return variant.multiply()

    return replace(variant, multiply=multiply, on_blas=True, on_device=False)


def _tiny_product() -> Row:
    a, b = np.random.default_rng(0).random((2, _TINY_SIZE, _TINY_SIZE), np.float32)
    right = np.allclose(hetmm.matmul(a, b), a @ b)
    ours, numpys = (timeit.Timer(partial(matmul, a, b)) for matmul in (hetmm.matmul, np.matmul))
    added = [ours.timeit(_TINY_CALLS) - numpys.timeit(_TINY_CALLS) for _ in range(_TINY_ROUNDS)]
    return {
        "overhead": f"added to a {_TINY_SIZE}×{_TINY_SIZE} product",
        "status": "ok" if right else "wrong",
        "seconds": statistics.median(added) / _TINY_CALLS,
    }


def _planning(profile: str) -> Row:
    def seconds() -> float:
        scheduler = scaling.imagined(scaling.with_gpus(profile, _PLANNED_DEVICES))
        start = time.perf_counter()
        scheduler.plan(_PLANNED_SIZE, _PLANNED_SIZE, _PLANNED_SIZE)
        return time.perf_counter() - start

    return {
        "overhead": f"planning n = {_PLANNED_SIZE:,} for {_PLANNED_DEVICES} devices",
        "profile": profile,
        "seconds": statistics.median(seconds() for _ in range(5)),
    }


def _speeds(record: Record, series: str) -> dict[int, float]:
    """As multiples of NumPy's, by size."""
    return {
        ours["n"]: theirs["seconds"] / ours["seconds"]
        for theirs in record.where(series=_NUMPY)
        for ours in record.where(series=series, n=theirs["n"])
    }


def tabulate(record: Record) -> str:
    def cell(speed: float | None) -> str:
        return "" if speed is None else f"{speed:.2f}"

    columns = [_speeds(record, series) for series in _SERIES]
    speeds = [
        (row["n"], units.seconds(row["seconds"]), *(cell(x.get(row["n"])) for x in columns))
        for row in record.where(series=_NUMPY)
    ]
    overheads = [
        (row["overhead"], units.seconds(row["seconds"]))
        for row in record.where()
        if "overhead" in row
    ]
    headings = ("n", _NUMPY, *(f"speed-up, {series}" for series in _SERIES))
    return f"{markdown(headings, speeds)}\n\n{markdown(('', 'time'), overheads)}"


def draw(record: Record) -> Any:
    figure, (panel,) = plots.figure(
        "Default settings against NumPy", caption(record), inches=(7, 4)
    )
    for series in _SERIES:
        if speeds := sorted(_speeds(record, series).items()):
            panel.plot(*zip(*speeds, strict=True), "o-", label=series)
    panel.axhline(1, color=plots.GREY, ls=":")
    plots.size_axis(panel, record.distinct("n"))
    panel.set_ylabel("speed ÷ NumPy's")
    panel.set_ylim(bottom=min(0.5, 0.9 * panel.dataLim.y0), top=max(2.0, 1.2 * panel.dataLim.y1))
    plots.log_scale(panel.yaxis)
    panel.legend()
    return figure
