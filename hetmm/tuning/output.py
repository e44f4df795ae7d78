"""How commands and experiments print: one table style, and the engines that a call ran on."""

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


def format_engines(report: hetmm.Report) -> str:
    """The engines that did work: a device with its kernel, and each one's share if several did."""
    busy = [engine for engine in report.engines if engine.flops]
    total = sum(engine.flops for engine in busy)
    labels = []
    for engine in busy:
        label = "BLAS" if engine.kind == "blas" else f"{engine.name} ({engine.kernel})"
        labels.append(f"{label} {engine.flops / total:.0%}" if len(busy) > 1 else label)
    return " + ".join(labels) or "no engine"
