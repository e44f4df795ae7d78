"""Each engine alone, the devices on a product each, and all on one product, over n."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from experiments.records import Record, Row
from experiments.tuning.bench import Bench, Variant, caption, describe
from hetmm.tuning import plots
from hetmm.tuning.benchmark import CheckedProduct, Shape

_SIZES = (1024, 2048, 3000, 4096, 6000, 8192)
_LARGEST_ON_BLAS = 4096
_PAPERS_POLICY = {"k0": 400, "k1": 3000, "recursion_point": 6016}

_ALONE, _APART, _TOGETHER = _GROUPS = (
    "each engine alone",
    "the devices on a product each",
    "all on one product",
)


def measure(bench: Bench) -> Iterator[Row]:
    devices = bench.several_devices
    yield describe(devices)
    alone = {f"device {index}": bench.scheduler([index], use_cpu=False) for index in devices}
    papers = {name: bench.size(size) for name, size in _PAPERS_POLICY.items()}
    together = {
        "the model's choice": bench.scheduler(devices),
        "always all devices": bench.scheduler(devices, use_cpu=False, k1=0),
        "the paper's policy": bench.scheduler(devices, **papers),
    }
    for product in map(bench.square, _SIZES):
        variants = {
            name: Variant.planned(scheduler, product, group=group)
            for group, schedulers in ((_ALONE, alone), (_TOGETHER, together))
            for name, scheduler in schedulers.items()
        }
        yield from bench.compare(product, variants)
        yield from _independent_products(bench, product.shape.n)
    for product in (bench.square(size) for size in _SIZES if size <= _LARGEST_ON_BLAS):
        blas = Variant.planned(bench.scheduler([]), product, group=_ALONE)
        yield from bench.compare(product, {"BLAS": blas})


def _independent_products(bench: Bench, n: int) -> Iterator[Row]:
    """Each device has its own scheduler and thread. The products are stacked, to be checked."""
    devices = bench.several_devices
    product = CheckedProduct.gaussian(Shape(len(devices) * n, n, n))
    schedulers = [
        bench.scheduler([index], copy=devices[:place].count(index), use_cpu=False)
        for place, index in enumerate(devices)
    ]

    def one(place: int) -> None:
        rows = slice(place * n, (place + 1) * n)
        schedulers[place].matmul(product.a[rows], product.b, product.out[rows])

    with ThreadPoolExecutor(len(devices)) as threads:

        def every() -> np.ndarray:
            list(threads.map(one, range(len(devices))))
            return product.out

        variant = Variant(every, on_blas=False, on_device=True, details={"group": _APART})
        yield from bench.compare(product, {f"{len(devices)} products at once": variant})


def draw(record: Record) -> Any:
    title = "Engines alone, side by side and together"
    figure, panels = plots.figure(title, caption(record), columns=3, inches=(11, 4.4), sharey=True)
    for panel, group in zip(panels, _GROUPS, strict=True):
        for name in record.distinct("series", group=group):
            rows = record.where(series=name)
            rates = [row["teraflops"] for row in rows]
            panel.plot([row["n"] for row in rows], rates, "o-", label=name)
        plots.size_axis(panel, record.distinct("n"))
        panel.tick_params("x", rotation=45)
        panel.set_title(group)
        panel.legend(loc="upper left")
    panels[0].set(ylabel="TFLOP/s in all", ylim=(0, None))
    return figure
