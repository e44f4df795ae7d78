"""Telling the caller how far a job has got."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hetmm.host.threads import Lock, get_ident

Callback = Callable[[int, int], object]


class Progress:
    """Sums the engines' flops, and reports them from one thread at a time."""

    def __init__(self, callback: Callback, total_flops: int) -> None:
        self.silenced = False
        self.teller: int | None = None
        """The thread that is in the callback."""
        self._callback, self._done_flops, self._total_flops = callback, 0, total_flops
        self._lock = Lock()

    def advance(self, flops: int) -> None:
        """Work that is done again counts again, so the total is held back for `finish`."""
        with self._lock:
            self._done_flops += flops
            if self._done_flops < self._total_flops and not self.silenced:
                self._tell(self._done_flops)

    def finish(self) -> None:
        self._tell(self._total_flops)

    def _tell(self, done_flops: int) -> None:
        self.teller = get_ident()
        self._callback(done_flops, self._total_flops)
        self.teller = None


@contextmanager
def bar(label: str) -> Iterator[Callback]:
    """Draws on standard error while the block runs."""
    import rich.console
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True)) as display:
        line = display.add_task(label, total=None)
        yield lambda done, total: display.update(line, completed=done, total=total)
