"""Telling the caller how far a product has got."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], object]


class Tally:
    """Sums the engines' flops, and reports them from one thread at a time."""

    def __init__(self, progress: Progress, total_flops: int) -> None:
        self.silenced = False
        self._progress, self._done_flops, self._total_flops = progress, 0, total_flops
        self._lock = threading.Lock()

    def advance(self, flops: int) -> None:
        """Work that is done again counts again, so the total is held back for `finish`."""
        with self._lock:
            self._done_flops += flops
            if self._done_flops < self._total_flops and not self.silenced:
                self._progress(self._done_flops, self._total_flops)

    def finish(self) -> None:
        self._progress(self._total_flops, self._total_flops)


@contextmanager
def bar(label: str) -> Iterator[Progress]:
    """Draws on standard error while the block runs."""
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True)) as display:
        line = display.add_task(label, total=None)
        yield lambda done, total: display.update(line, completed=done, total=total)
