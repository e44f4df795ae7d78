"""A sweep's heading and rows, as a table and as a plot."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from hetmm import units
from hetmm.planning.machine import BLAS
from hetmm.tuning import plots
from hetmm.tuning.benchmark import Row, Shape
from hetmm.tuning.output import table
from hetmm.tuning.sweep import LABELS, by_shape, leaf_size, slowdowns


def tabulate(heading: Row, rows: Sequence[Row]) -> Iterator[RenderableType]:
    """For each type, a line for each shape and plan, and then the verdict."""
    label = LABELS[heading["threshold"]]
    for dtype, own in _by_dtype(rows).items():
        headings = ("size", label, "", "leaves", "time", "predicted", "÷ best", "ran on")
        lines = table(*(x.replace(" point", "\npoint") for x in headings), text=("ran on",))
        for shape, group in by_shape(own).items():
            fastest = min(row["seconds"] for row in group)
            for runs in dict.fromkeys(tuple(row["runs"]) for row in group):
                alike = [row for row in group if tuple(row["runs"]) == runs]  # they share a plan
                row, values = alike[0], [x["value"] for x in alike if x["value"] is not None]
                lines.add_row(
                    _name(shape) if row is group[0] else "",
                    "–".join(map(str, dict.fromkeys(values[:1] + values[-1:]))) or "none",
                    "*" if alike[-1]["value"] is None else "",
                    str(row["leaves"]),
                    units.seconds(row["seconds"]),
                    units.seconds(row["predicted_seconds"]),
                    f"{row['seconds'] / fastest:.2f}",
                    row["ran_on"],
                )
        yield from (f"{dtype} on {heading['devices']}, host to host, warm.", "", lines, "")
        if means := slowdowns(own, dtype):
            best = min(heading["values"], key=means.__getitem__)
            yield f"* {_choice(heading, dtype)}. It takes {means[None]:.2f}× the best time."
            yield f"The best {label} given is {best}, which takes {means[best]:.2f}×.\n"


def draw(heading: Row, rows: Sequence[Row], host: str) -> Any:
    """For each type, the times and what each value costs."""
    label, groups = LABELS[heading["threshold"]], _by_dtype(rows)
    caption = f"Measured on {heading['devices']}.\nHost: {host}. Warm, host to host."
    if isinstance(limit := heading["options"].get("memory_limit"), int):
        caption += f" memory_limit = {units.format_bytes(limit)}."
    inches = (9, 1 + 3.4 * len(groups))
    figure, panels = plots.figure(
        f"Time under each {label}", caption, rows=len(groups), columns=2, inches=inches
    )
    for (dtype, own), times, costs in zip(groups.items(), panels[::2], panels[1::2], strict=True):
        if heading["threshold"] == "recursion_point":
            _draw_by_value(times, own, heading["values"])
        else:
            _draw_by_size(times, own)
        times.set(title=f"{dtype}; dotted lines are predicted", ylabel="ms")
        plots.log_scale(times.yaxis)
        times.legend()

        costs.set(title="each value, over all the sizes", xlabel=label, ylabel="time ÷ the best")
        if means := slowdowns(own, dtype):
            costs.axhline(means.pop(None), color=plots.RED, ls="--", label=_choice(heading, dtype))
            costs.plot(list(map(str, means)), list(means.values()), "o-", color=plots.GREEN)
            costs.tick_params("x", rotation=45 if len(means) > 6 else 0)
            costs.legend()
    return figure


def _draw_by_value(panel: Any, rows: Sequence[Row], values: Sequence[int]) -> None:
    for (shape, group), colour in zip(by_shape(rows).items(), itertools.cycle(plots.COLOURS)):
        given = [row for row in group if row["value"] is not None]
        _draw_times(panel, [row["value"] for row in given], given, _name(shape), colour)
        if group[-1]["value"] is None:
            panel.axhline(1e3 * group[-1]["seconds"], color=colour, ls="--", linewidth=1)
    panel.plot([], [], "--", color=plots.GREY, linewidth=1, label="with none given")
    plots.size_axis(panel, values, LABELS["recursion_point"])


def _draw_by_size(panel: Any, rows: Sequence[Row]) -> None:
    def size(row: Row) -> int:
        return leaf_size(Shape.of(row))

    sides: dict[str, dict[Shape, Row]] = {}
    for row in sorted(rows, key=size):
        devices = len(set(row["engines"]) - {BLAS})
        side = {0: BLAS, 1: "one device"}.get(devices, "several devices")
        side = "with none given" if row["value"] is None else side
        sides.setdefault(side, {})[Shape.of(row)] = row
    chosen = sides.pop("with none given", {}).values()
    for (side, own), colour in zip(sorted(sides.items()), plots.COLOURS, strict=False):
        _draw_times(panel, list(map(size, own.values())), list(own.values()), side, colour)
    marks = list(map(size, chosen)), [1e3 * row["seconds"] for row in chosen]
    panel.plot(*marks, "o", ms=10, fillstyle="none", color=plots.RED, label="with none given")
    plots.size_axis(panel, map(size, rows), "cube root of m·n·k")


def _draw_times(
    panel: Any, places: Sequence[int], rows: Sequence[Row], label: str, colour: str
) -> None:
    panel.plot(places, [1e3 * row["seconds"] for row in rows], "o-", color=colour, label=label)
    panel.plot(places, [1e3 * row["predicted_seconds"] for row in rows], ":", color=colour)


def _by_dtype(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {dtype: list(own) for dtype, own in itertools.groupby(rows, lambda x: x["dtype"])}


def _name(shape: Shape) -> str:
    is_cube = shape.operation == "matmul" and shape.m == shape.n == shape.k
    return f"{shape.n}³" if is_cube else str(shape)


def _choice(heading: Row, dtype: str) -> str:
    chosen = heading["chosen"][dtype]
    if heading["pinned"]:
        return f"The profile's pinned choice: {chosen}"
    return f"The model's choice: {'never reached' if chosen is None else chosen} for squares"
