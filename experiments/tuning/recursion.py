"""One product at each depth of recursion, with all the device's memory and with too little."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from experiments import plots
from experiments.records import Record, Row
from experiments.tuning.bench import Bench, Variant, caption, describe
from hetmm.units import format_bytes

_SIZE = 8192
_POINTS = (1024, 2048, 4096, 8192)
_AUTOMATIC = "automatic"


def measure(bench: Bench) -> Iterator[Row]:
    device, problem = bench.devices[:1], bench.square(_SIZE)
    yield describe(device)
    points = {_AUTOMATIC: None, **{f"recursion point {x}": x for x in map(bench.size, _POINTS)}}
    for limit in (None, max(1 << 20, 2 * problem.out.nbytes)):
        variants = {
            name: Variant.planned(
                bench.scheduler(device, use_cpu=False, recursion_point=point, memory_limit=limit),
                problem,
                recursion_point=point,
                memory_limit=limit,
            )
            for name, point in points.items()
        }
        yield from bench.compare(problem, variants)


def draw(record: Record) -> Any:
    title = f"The recursion point, for n = {record.distinct('n')[0]}"
    figure, panels = plots.figure(title, caption(record), columns=2, sharey=True)
    for panel, limit in zip(panels, record.distinct("memory_limit"), strict=False):
        given = [row for row in record.where(memory_limit=limit) if row["recursion_point"]]
        points = [row["recursion_point"] for row in given]
        panel.plot(points, [1e3 * row["seconds"] for row in given], "o-", label="measured")
        predicted = [1e3 * row["predicted_seconds"] for row in given]
        panel.plot(points, predicted, ":", color=plots.GREY, label="predicted")
        for row in record.where(memory_limit=limit, series=_AUTOMATIC):
            place, label = (row["leaf_edge"], 1e3 * row["seconds"]), "the model's choice, measured"
            panel.plot(*place, "*", markersize=14, color=plots.RED, label=label)
        plots.size_axis(panel, points, "recursion point")
        panel.set_title(f"memory_limit = {format_bytes(limit)}" if limit else "all the memory")
    panels[0].set(ylabel="ms", ylim=(0, None))
    panels[0].legend()
    return figure
