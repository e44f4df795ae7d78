"""The one style of every plot. Matplotlib is imported only to draw, so measuring needs none."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#777777",
)

_STYLE = {
    "figure.constrained_layout.use": True,
    "figure.titlesize": 12,
    "figure.titleweight": "bold",
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4.5,
}
_DOTS_PER_INCH = 110
_PALETTE_SIZE = 256


def figure(
    title: str,
    caption: str = "",
    *,
    rows: int = 1,
    columns: int = 1,
    inches: tuple[float, float] = (9, 4.2),
    simulated: bool = False,
    **layout: Any,
) -> tuple[Any, list[Any]]:
    """A figure and its panels, row by row. The caption names the hardware, or what is assumed."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({**_STYLE, "axes.prop_cycle": f"cycler(color={list(COLOURS)})"})
    result = Figure(figsize=inches)
    result.suptitle(f"Simulated: {title}" if simulated else title)
    if caption:
        result.supxlabel(caption, fontsize=8.5, color=GREY)
    return result, list(result.subplots(rows, columns, squeeze=False, **layout).flat)


def size_axis(panel: Any, sizes: Iterable[int], label: str = "n") -> None:
    """A logarithmic x axis with a tick at each size."""
    ticks = sorted(set(sizes))
    panel.set_xscale("log")
    panel.set_xticks(ticks, map(str, ticks), rotation=45 if len(ticks) > 6 else 0)
    panel.set_xticks([], minor=True)
    panel.set_xlabel(label)


def log_scale(axis: Any) -> None:
    """Make a panel's `xaxis` or `yaxis` logarithmic, and label it with plain numbers."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    digits = "23456789" if high < 5 * low else "25" if high < 30 * low else ""

    def minor(value: float, _: int) -> str:
        return f"{value:,g}" if f"{value:e}"[0] in digits else ""

    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axis.set_minor_formatter(minor)


def save(drawn: Any, path: Path) -> None:
    """Write a PNG with a palette, which is a third of the size."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    drawn.set_dpi(_DOTS_PER_INCH)
    pixels, size = FigureCanvasAgg(drawn).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.quantize(_PALETTE_SIZE, Image.Quantize.MEDIANCUT).save(path, "PNG", optimize=True)
