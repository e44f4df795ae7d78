"""How the commands print: one table style, and numbers with their units."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

import hetmm

_PIPE_COLUMNS = 200


def console() -> Console:
    """Standard output. Text is taken literally, and tables are not folded to fit a pipe."""
    result = Console(markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = _PIPE_COLUMNS
    return result


def show(*parts: RenderableType) -> None:
    for part in parts:
        console().print(part, soft_wrap=isinstance(part, str))


def table(*headings: str, text: Sequence[str]) -> Table:
    """An empty table. Columns named in `text` align left; the others hold numbers."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        result.add_column(heading, justify="left" if heading in text else "right", overflow="fold")
    return result


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_teraflops(flops: float, seconds: float) -> str:
    rate = flops / seconds / 1e12
    return f"{rate:.3f}" if rate < 1 else f"{rate:.2f}"


def last_report(scheduler: hetmm.Scheduler) -> hetmm.Report:
    """The report of a scheduler that is known to have multiplied."""
    assert scheduler.report is not None
    return scheduler.report


def format_engines(report: hetmm.Report) -> str:
    """The engines that did work: a device with its kernel, and each one's share if several did."""
    busy = [engine for engine in report.engines if engine.flops]
    total = sum(engine.flops for engine in busy)
    labels = []
    for engine in busy:
        label = "BLAS" if engine.kind == "blas" else f"{engine.name} ({engine.kernel})"
        labels.append(f"{label} {engine.flops / total:.0%}" if len(busy) > 1 else label)
    return " + ".join(labels) or "no engine"
