"""K0 and K1: the strategies on either side of each, over n, and what any threshold would cost.

A threshold only picks one of two strategies for each size. So timing both at every size gives the
cost of every threshold, with no run for each.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from experiments import plots
from experiments.records import Record, Row
from experiments.tuning.bench import Bench, Variant, caption, describe
from hetmm.scheduler import session_of

_K0_SIZES = (128, 256, 384, 512, 768, 1024, 1536, 2048)
_K1_SIZES = (512, 1024, 2048, 3000, 4096, 6000, 8192)


def measure_k0(bench: Bench) -> Iterator[Row]:
    device = bench.devices[:1]
    chosen = session_of(bench.scheduler(device)).thresholds("float32").k0
    sides = {"BLAS": bench.scheduler([]), "one device": bench.scheduler(device, use_cpu=False)}
    yield {**describe(device), "threshold": "K0", "chosen": chosen, "sides": list(sides)}
    # The device goes through every size first, so that it need not wait for BLAS to rest.
    for name, scheduler in reversed(sides.items()):
        for problem in map(bench.square, _K0_SIZES):
            yield from bench.compare(problem, {name: Variant.planned(scheduler, problem)})


def measure_k1(bench: Bench) -> Iterator[Row]:
    devices = bench.several_devices
    chosen = session_of(bench.scheduler(devices)).thresholds("float32").k1
    sides = {
        "one device": bench.scheduler(devices[:1], use_cpu=False),
        "all devices": bench.scheduler(devices, use_cpu=False, k1=0),
    }
    yield {**describe(devices), "threshold": "K1", "chosen": chosen, "sides": list(sides)}
    for problem in map(bench.square, _K1_SIZES):
        variants = {name: Variant.planned(side, problem) for name, side in sides.items()}
        yield from bench.compare(problem, variants)


def draw(record: Record) -> Any:
    name, chosen, sides = (record.rows[0][key] for key in ("threshold", "chosen", "sides"))
    title = f"{name}: from {sides[0]} to {sides[1]}"
    figure, (times, costs) = plots.figure(title, caption(record), columns=2)
    for side, colour in zip(sides, plots.COLOURS, strict=False):
        rows = record.where(series=side)
        sizes = [row["n"] for row in rows]
        times.plot(sizes, [1e3 * row["seconds"] for row in rows], "o-", color=colour, label=side)
        predicted = [1e3 * row["predicted_seconds"] for row in rows]
        times.plot(sizes, predicted, ":", color=colour, label=f"{side}, predicted")
    times.set(title="each strategy", ylabel="ms")
    plots.log_scale(times.yaxis)

    below, above = ({row["n"]: row["seconds"] for row in record.where(series=x)} for x in sides)
    sizes = sorted(below.keys() & above.keys())
    slowdowns = [_slowdown(threshold, sizes, below, above) for threshold in sizes]
    costs.plot(sizes, slowdowns, "o-", color=plots.GREEN, drawstyle="steps-pre")
    costs.set(title="each threshold, over all these sizes", ylabel="mean time ÷ the faster's")

    for panel, label in ((times, "n"), (costs, name)):
        if chosen is None:
            panel.plot([], [], " ", label="the model never switches")
        else:
            panel.axvline(chosen, color=plots.RED, ls="--", label=f"the model's {name}: {chosen}")
        plots.size_axis(panel, sizes, label)
    times.legend(frameon=True, framealpha=1, edgecolor="none")
    return figure


def _slowdown(
    threshold: int, sizes: list[int], below: dict[int, float], above: dict[int, float]
) -> float:
    """The geometric mean, against always picking the faster strategy."""
    return statistics.geometric_mean(
        (below if n < threshold else above)[n] / min(below[n], above[n]) for n in sizes
    )
