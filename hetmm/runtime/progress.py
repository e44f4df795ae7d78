"""The progress bar."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hetmm.runtime.job import Progress


@contextmanager
def bar(label: str) -> Iterator[Progress]:
    """Draws on standard error while the block runs."""
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True)) as display:
        line = display.add_task(label, total=None)
        yield lambda done, total: display.update(line, completed=done, total=total)
