"""Many small products, queued and then run together."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmm import functions, options
from hetmm.batch import entries, grouping
from hetmm.batch.execution import Execution
from hetmm.planning.formats import KERNELS
from hetmm.scheduler import Scheduler

__all__ = ["Batch"]


class Batch:
    """A queue of products. The result is that of running them in order. For one thread's use.

    >>> batch = Batch()
    >>> first = batch.add([[2.0]], [[3.0]])
    >>> second = batch.add(first, first)
    >>> batch.execute()
    >>> second
    array([[36.]])

    Args:
        scheduler: Runs the products, and reports on each `execute`. By default, the default one.
        max_batch_size: Adding to a queue this long executes it first.
        kernel: `"blas"`, or the name of a device's kernel, such as `"portable"`. By default the
            cost model chooses for each group.
    """

    def __init__(
        self,
        scheduler: Scheduler | None = None,
        max_batch_size: int = 65536,
        kernel: str | None = None,
    ) -> None:
        self._scheduler, self._kernel = functions.checked_scheduler(scheduler), kernel
        self._most = options.whole_number(max_batch_size, "max_batch_size", least=1)
        self._queue: list[entries.Entry] = []
        if kernel not in (None, "blas"):
            offered = self._execution().kernels_offered()
            if kernel not in offered:
                known = "no chosen device has" if kernel in KERNELS else "there is no"
                raise ValueError(f"{known} kernel {kernel!r}: choose from {['blas', *offered]}")

    def add(self, a: Any, b: Any, out: np.ndarray | None = None) -> np.ndarray:
        """Queue `a @ b`, and return the array that `execute` fills. Nothing is read until then."""
        entry = entries.checked(a, b, out)
        if len(self._queue) >= self._most:
            self.execute()
        self._queue.append(entry)
        return entry.out

    def execute(self) -> None:
        """Run the queue and empty it. After an error it holds the products still to be done."""
        execution = self._execution()
        try:
            execution.run(grouping.waves(self._queue))
        except BaseException:
            self._queue = [entry for entry in self._queue if id(entry) not in execution.done]
            raise
        self._queue = []

    def clear(self) -> None:
        """Forget the queue without running it."""
        self._queue = []

    def estimated_seconds(self) -> float:
        """What `execute` is predicted to take once the devices are warm."""
        return self._execution().predict(grouping.waves(self._queue))

    def __len__(self) -> int:
        return len(self._queue)

    def _execution(self) -> Execution:
        return Execution(self._scheduler or functions.default_scheduler(), self._kernel)
