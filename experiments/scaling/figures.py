"""The figures of docs/clusters.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from experiments.records import Record, Row
from hetmm.tuning import plots

_PARTS = {"compute": plots.BLUE, "device transfer": plots.GREEN, "communication": plots.ORANGE}
_KINDS = {"strong": "Strong: one product in all", "weak": "Weak: one product for each rank"}


def scaling(record: Record, caption: str) -> Any:
    inches = 11, 1.6 + 0.14 * len(record.rows)
    figure, panels = plots.figure("Scaling on one machine", caption, columns=2, inches=inches)
    for panel, (kind, title) in zip(panels, _KINDS.items(), strict=True):
        _bars(panel, record.where(scaling=kind))
        panel.set(title=title, xlabel="seconds (parallel efficiency)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def projection(nodes: Sequence[int], seconds: Mapping[str, list[float]], caption: str) -> Any:
    title = "Projected from the cost model, not measured"
    figure, [panel] = plots.figure(title, caption, inches=(7, 4.2))
    for name, times in seconds.items():
        panel.plot(nodes, times, "o--", label=name, markerfacecolor="none")
    alone = min(times[0] for times in seconds.values())
    panel.plot(nodes, [alone / count for count in nodes], ":", color=plots.GREY, label="ideal")
    plots.size_axis(panel, nodes, "nodes")
    plots.log_scale(panel.yaxis)
    panel.set_ylabel("seconds")
    panel.legend()
    return figure


def _bars(panel: Any, rows: Sequence[Row]) -> None:
    names = [f"{row['algorithm']} × {row['ranks']}" for row in rows]
    totals = [row["seconds"] for row in rows]
    bars = panel.barh(names, totals, color=plots.GREY, label="not split")
    labels = [f"{row['seconds']:.3f} ({row['efficiency']:.0%})" for row in rows]
    panel.bar_label(bars, labels, padding=3)
    ends = [0.0] * len(rows)
    for part, colour in _PARTS.items():
        lengths = [row.get(part, 0.0) for row in rows]
        panel.barh(names, lengths, left=ends, color=colour, label=part)
        ends = [end + length for end, length in zip(ends, lengths, strict=True)]
    panel.set_xlim(0, 1.4 * max(totals))
    panel.invert_yaxis()
    panel.grid(False, axis="y")
