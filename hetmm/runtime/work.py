"""One engine's part in a job: its tasks, its only way to write to C, and what has reached C."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from hetmm.engines.protocol import Meter, Stopped
from hetmm.host.threads import Lock, RLock
from hetmm.operands.call import Product
from hetmm.planning.shapes import Tile
from hetmm.planning.tasks import Lane, Task
from hetmm.runtime.balancing import Balancer

_RETHINK_SECONDS = 0.005  # an idle engine looks again this often at whether another is overdue


class LaneWork:
    """The `Work` of an engine that keeps to its own lane."""

    fixed = True

    def __init__(
        self,
        products: Sequence[Product],
        lane: Lane,
        meter: Meter,
        warnings: list[str],
        alone: bool,
    ) -> None:
        self.products, self.lane, self.meter = products, lane, meter
        self.warnings, self.alone = warnings, alone
        self.job = object()
        self.await_writes: Callable[[], None] | None = None
        self.stopped = self.declined = False
        self._writing = RLock()  # Ctrl-C may leave it held by the thread that cancels
        self._lines: dict[Tile, int] = {}
        """Of each tile, those that are committed."""

    def tasks(self) -> Iterator[Task | None]:
        return iter(self.lane.tasks)

    def likely_tasks(self) -> Iterator[Task]:
        return iter(self.lane.tasks)

    def write(self, action: Callable[..., Any], *arguments: Any) -> Any:
        with self._writing:
            self.check()
            return action(*arguments)

    def committed(self, tile: Tile, lines: int) -> None:
        self._lines[tile] = lines

    def decline(self, tile: Tile) -> None:
        self.declined = True

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def ended(self) -> None:
        """The engine has returned or raised."""

    def stop_writing(self) -> None:
        """Once this returns, the engine writes nothing more to C, however long it takes to stop."""
        self.stopped = True
        with self._writing:
            if self.await_writes:
                self.await_writes()

    def leftovers(self) -> list[Tile]:
        """All that was left to this engine and has not reached C, once every engine has ended."""
        return self._uncommitted(tile for task in self.lane.tasks for tile in task.tiles)

    def _uncommitted(self, tiles: Iterable[Tile]) -> list[Tile]:
        return [rest for tile in tiles for rest in tile.after(self._lines.get(tile, 0))]


class SharedWork(LaneWork):
    """The `Work` of an engine whose tasks come from a balancer."""

    fixed = False

    def join(self, lanes: Sequence[Lane], balancer: Balancer, lock: Lock) -> None:
        """The lock guards the balancer. Only the engines' own threads take it."""
        self._lanes, self._balancer, self._lock = lanes, balancer, lock
        self._open: dict[Tile, Task] = {}
        self._refused: list[Tile] = []

    def tasks(self) -> Iterator[Task | None]:
        balancer, name = self._balancer, self.lane.engine
        while True:
            with self._lock:
                self.check()
                changes, asked = balancer.changes, time.perf_counter()
                if task := balancer.claim(name, asked):
                    self._open |= dict.fromkeys(task.tiles, task)
                elif not balancer.might_get_more(name):
                    balancer.retire(name)
                    return
            yield task
            while not task and balancer.changes == changes:
                if time.perf_counter() > asked + _RETHINK_SECONDS:
                    break
                yield None

    def likely_tasks(self) -> Iterator[Task]:
        yield from self.lane.tasks
        for lane in self._lanes:
            if lane is not self.lane:
                yield from (x for x in reversed(lane.tasks) if self.lane.engine in x.engines)

    def write(self, action: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            self.check()
            self._balancer.committing(self.lane.engine)
        return super().write(action, *arguments)

    def committed(self, tile: Tile, lines: int) -> None:
        super().committed(tile, lines)
        if lines == tile.lines:
            with self._lock:
                self._close(tile)

    def decline(self, tile: Tile) -> None:
        with self._lock:
            self.check()
            self._balancer.committing(self.lane.engine)  # the tile must not go two ways at once
            self.declined = True
            self._refused.append(tile)
            self._close(tile)

    def check(self) -> None:
        if self.stopped or self.lane.engine in self._balancer.recalled:
            raise Stopped

    def ended(self) -> None:
        with self._lock:
            self._balancer.stopped(self.lane.engine)

    def leftovers(self) -> list[Tile]:
        in_hand = () if self.lane.engine in self._balancer.recalled else self._open
        waiting = (tile for task in self._balancer.waiting(self.lane.engine) for tile in task.tiles)
        return self._refused + self._uncommitted((*in_hand, *waiting))

    def _close(self, tile: Tile) -> None:
        task = self._open.pop(tile)
        if not any(other in self._open for other in reversed(task.tiles)):
            self._balancer.finished(self.lane.engine, task, time.perf_counter())
