"""The whole of what passes between the runtime and an engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from hetmm.engines.meter import Meter
from hetmm.host.hands import Hands
from hetmm.operands.product import Product
from hetmm.planning.blocking import Blocking
from hetmm.planning.lowering import Task
from hetmm.planning.shapes import Tile


class Feed(Protocol):
    """One engine's view of a running product. Any of the engine's threads may use it."""

    product: Product
    blocking: Blocking
    meter: Meter

    def take(self) -> Task | None:
        """The next task, or None when there will be no more. It may wait for earlier commits."""

    def likely_tasks(self) -> Iterator[Task]:
        """Those that `take` may give, in the likeliest order."""

    def commit(self, tile: Tile, first_line: int, block: np.ndarray, hands: Hands) -> None:
        """Hand over the tile's next lines, once everything that made them is known to be good."""

    def window(self, tile: Tile) -> np.ndarray | None:
        """The tile's own place in C, if the engine may fill that instead of committing blocks."""

    def filling(self, tile: Tile, hands: Hands) -> AbstractContextManager[None]:
        """Wraps all writes to a window. The tile is committed if no error passes through."""

    def decline(self, task: Task) -> None:
        """Leave a task, none of it committed, to another engine. This is no fault."""

    def check(self) -> None:
        """Raise if the engine should stop. It lets that error pass."""

    def halt(self) -> None:
        """Make `take` and `check` stop this engine's other threads, after an error on this one."""

    def warn(self, message: str) -> None:
        """Have the caller warned of something that the engine worked around."""


class Engine(Protocol):
    """Only one thread at a time calls an engine."""

    name: str
    kind: str

    def warm(self, dtype: np.dtype, kernel: str, warn: Callable[[str], None]) -> str:
        """Pay for start-up now. Returns the kernel that will run when `kernel` is planned."""

    def run(self, feed: Feed) -> None:
        """Do tasks until there are none. Nothing is in flight when it returns or raises.

        It raises `EngineFault` for its own failures. Any other error ends the product.
        """

    def tidy(self) -> None:
        """Free the blocks of kept operands that were released."""

    def close(self) -> None:
        """Free everything."""
