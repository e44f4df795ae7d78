"""The cost model against the clock: three ratios, on square, tall, wide and long shapes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from experiments.records import Record, Row, markdown
from experiments.tuning.bench import Bench, Variant, caption, describe
from hetmm import units
from hetmm.tuning import plots
from hetmm.tuning.benchmark import CheckedProduct, Shape

_SQUARES = (4096, 8192, 12288)
_OBLONGS = {"tall": (32768, 2048, 2048), "wide": (2048, 32768, 2048), "long k": (2048, 2048, 65536)}
_POINTS = (2048, 4096, 8192)
_LEAST_SECONDS = 0.5  # differences of 5% need more rounds than a sweep does
_AUTOMATIC, _NO_CPU = "automatic", "automatic, no CPU"

_RATIOS = ("predicted ÷ measured", "automatic ÷ best by hand", "CPU allowed ÷ forbidden")


def measure(bench: Bench) -> Iterator[Row]:
    devices = bench.devices
    yield describe(devices)
    schedulers = {
        _AUTOMATIC: bench.scheduler(devices),
        _NO_CPU: bench.scheduler(devices, use_cpu=False),
        **{
            f"recursion point {x}": bench.scheduler(devices, use_cpu=False, recursion_point=x)
            for x in map(bench.size, _POINTS)
        },
    }
    for kind, product in _products(bench):
        case = f"{kind} {product.shape}"
        variants = {name: Variant.planned(x, product, case=case) for name, x in schedulers.items()}
        yield from bench.compare(product, variants, _LEAST_SECONDS)


def _products(bench: Bench) -> Iterator[tuple[str, CheckedProduct]]:
    for size in _SQUARES:
        yield "square", bench.square(size)
    for kind, sizes in _OBLONGS.items():
        m, n, k = map(bench.size, sizes)
        yield kind, CheckedProduct.gaussian(Shape(m, n, k))


@dataclass(frozen=True)
class _Comparison:
    case: str
    automatic: Row
    no_cpu: Row
    by_hand: Row

    @property
    def ratios(self) -> tuple[float, float, float]:
        """In the order of `_RATIOS`."""
        seconds = self.automatic["seconds"]
        return (
            self.automatic["predicted_seconds"] / seconds,
            seconds / self.by_hand["seconds"],
            seconds / self.no_cpu["seconds"],
        )


def _comparisons(record: Record) -> Iterator[_Comparison]:
    for case in record.distinct("case"):
        rows = {row["series"]: row for row in record.where(case=case)}
        automatic, no_cpu = rows.pop(_AUTOMATIC, None), rows.pop(_NO_CPU, None)
        if automatic and no_cpu and rows:
            yield _Comparison(
                case, automatic, no_cpu, min(rows.values(), key=lambda x: x["seconds"])
            )


def tabulate(record: Record) -> str:
    lines = [
        (
            comparison.case,
            comparison.by_hand["series"],
            units.seconds(comparison.automatic["seconds"]),
            *(f"{ratio:.2f}" for ratio in comparison.ratios),
        )
        for comparison in _comparisons(record)
    ]
    return markdown(("m×n×k", "best by hand", "automatic", *_RATIOS), lines, text=2)


def draw(record: Record) -> Any:
    figure, panels = plots.figure(
        "The cost model against the clock",
        caption(record),
        columns=3,
        inches=(10, 3.8),
        sharey=True,
    )
    comparisons = list(_comparisons(record))
    cases = [comparison.case for comparison in comparisons]
    for index, name in enumerate(_RATIOS):
        panel, ratios = panels[index], [comparison.ratios[index] for comparison in comparisons]
        panel.axvline(1, color=plots.GREY, linewidth=1)
        panel.scatter(ratios, cases, color=plots.BLUE, zorder=3)
        panel.set(title=name, xlim=(min([0.75, *ratios]) - 0.05, max([1.25, *ratios]) + 0.05))
    panels[0].invert_yaxis()
    return figure
