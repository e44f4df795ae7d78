"""A climb's rows as Markdown tables and as a plot."""

from __future__ import annotations

from typing import Any

from experiments.records import Record, Row, markdown
from hetmm import units
from hetmm.tuning import plots

_HEADINGS = ("rung", "host to host", "GFLOP/s", "speed-up", "kernel", "kernel GFLOP/s", "error")


def tabulate(record: Record) -> str:
    parts = [_conditions(record)]
    for n in dict.fromkeys(row["n"] for row in record.rows):
        lines = [_line(record, row) for row in record.rows if row["n"] == n]
        parts += [f"n = {n}:", markdown(_HEADINGS, lines)]
    return "\n\n".join(parts) + "\n"


def draw(record: Record) -> Any:
    groups = {n: record.where(n=n) for n in record.distinct("n")}
    heights = [len(rows) for rows in groups.values()]
    figure, panels = plots.figure(
        "The ladder",
        _conditions(record),
        rows=len(groups),
        inches=(10, 1.5 + 0.4 * len(groups) + 0.24 * sum(heights)),
        sharex=True,
        height_ratios=heights,
    )
    for panel, (n, rows) in zip(panels, groups.items(), strict=True):
        _draw_panel(panel, record, rows)
        panel.set_title(f"n = {n}")
    slowest = min(_gigaflops(row) for row in record.where())
    panels[-1].set(xlabel="GFLOP/s", xlim=(slowest / 2, 2 * max(x.dataLim.x1 for x in panels)))
    plots.log_scale(panels[-1].xaxis)
    panels[0].legend(loc="upper right")
    return figure


def _draw_panel(panel: Any, record: Record, rows: list[Row]) -> None:
    on_host = {place: row for place, row in enumerate(rows) if "kernel_seconds" not in row}
    on_device = {place: row for place, row in enumerate(rows) if "kernel_seconds" in row}
    for chosen, field, colour, label in (
        (on_host, "seconds", plots.ORANGE, "CPU"),
        (on_device, "kernel_seconds", plots.SKY, "device, kernel alone"),
        (on_device, "seconds", plots.BLUE, "device, host to host"),
    ):
        if chosen:
            rates = [_gigaflops(row, field) for row in chosen.values()]
            panel.barh(list(chosen), rates, height=0.7, color=colour, label=label)
    panel.set_yticks(range(len(rows)), map(_label, rows))
    figures = [f"{units.seconds(row['seconds'])},  {_speed_up(record, row)}" for row in rows]
    panel.secondary_yaxis("right").set_ticks(range(len(rows)), figures)
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.grid(False, axis="y")


def _conditions(record: Record) -> str:
    hardware = " and ".join([*record.distinct("device"), record.host])
    if not (right := record.where()):
        return "No rung ran and gave the right answer."
    first = right[0]
    return (
        f"Measured on {hardware}.\n{first['dtype']}, medians. "
        f"Speed-up is the host-to-host rate over that of {_label(first)} at n = {first['n']}."
    )


def _line(record: Record, row: Row) -> list[str]:
    if row["status"] != "ok":
        return [_label(row), row["status"], *[""] * (len(_HEADINGS) - 2)]

    def time_and_rate(field: str) -> list[str]:
        if field not in row:
            return ["", ""]
        return [units.seconds(row[field]), _three_digits(_gigaflops(row, field))]

    whole, kernel = time_and_rate("seconds"), time_and_rate("kernel_seconds")
    return [_label(row), *whole, _speed_up(record, row), *kernel, f"{row['error']:.0e}"]


def _label(row: Row) -> str:
    if "block_size" in row:
        return f"{row['rung']}, block {row['block_size']}"
    if edge := row.get("work_group"):
        return f"{row['rung']}, group {edge**2 if row['rung'] == 'flat' else f'{edge}×{edge}'}"
    return str(row["rung"])


def _gigaflops(row: Row, field: str = "seconds") -> float:
    return float(2e-9 * row["n"] ** 3 / row[field])


def _speed_up(record: Record, row: Row) -> str:
    return f"{_three_digits(_gigaflops(row) / _gigaflops(record.where()[0]))}×"


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"
