"""One attempt at some lanes: hands out their tasks, and keeps the ledger of what reached C."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hetmm.engines.meter import UNPACK
from hetmm.engines.protocol import Engine
from hetmm.host.hands import Hands
from hetmm.planning.lowering import Lane, Task
from hetmm.planning.shapes import Tile
from hetmm.runtime.balancing import Balancer
from hetmm.runtime.job import Job, Stopped

_RETHINK_SECONDS = 0.005  # an idle engine looks again this often at whether another is overdue


class Attempt:
    def __init__(self, job: Job, lanes: Sequence[Lane], adaptive: bool) -> None:
        self.job, self.lanes = job, lanes
        self.balancer = Balancer(lanes, job.product.problem.symmetric, adaptive, job.terms_done)
        self.lock = threading.RLock()
        """Guards the balancer and the ledgers. Ctrl-C could leave a `with Condition` holding it."""
        self.changed = threading.Condition(self.lock)
        self.feeds: list[LaneFeed] = []

    def feed(self, lane: Lane, engine: Engine) -> LaneFeed:
        self.feeds.append(LaneFeed(self, lane, engine))
        return self.feeds[-1]

    def leftovers(self) -> list[Tile]:
        """All that has not reached C, once the engines have stopped."""
        unclaimed = [tile for task in self.balancer.unclaimed() for tile in task.tiles]
        return unclaimed + [tile for feed in self.feeds for tile in feed.uncommitted()]


class LaneFeed:
    """The `Feed` of one engine."""

    def __init__(self, attempt: Attempt, lane: Lane, engine: Engine) -> None:
        self.product, self.blocking = attempt.job.product, lane.blocking
        self.meter = attempt.job.meter(engine)
        self.declined: list[Tile] = []
        self._job, self._lanes, self._lane = attempt.job, attempt.lanes, lane
        self._balancer, self._lock, self._changed = attempt.balancer, attempt.lock, attempt.changed
        self._halted = False
        self._open: dict[Tile, tuple[Task, int]] = {}
        """Each tile in hand, with its task and the number of its lines that are committed."""

    def take(self) -> Task | None:
        with self._lock:
            while True:
                self.check()
                if task := self._balancer.claim(self._lane.engine, time.perf_counter()):
                    self._open.update((tile, (task, 0)) for tile in task.tiles)
                    return task
                if not self._balancer.might_get_more(self._lane.engine):
                    self._balancer.retire(self._lane.engine)
                    return None
                self._changed.wait(_RETHINK_SECONDS)

    def likely_tasks(self) -> Iterator[Task]:
        yield from self._lane.tasks
        for lane in self._lanes:
            if lane is not self._lane:
                yield from reversed(lane.tasks)

    def commit(self, tile: Tile, first_line: int, block: np.ndarray, hands: Hands) -> None:
        start = time.perf_counter()
        self._begin_commit()
        with self._job.writing():
            self._job.destination(tile).write(tile.piece(first_line, block.shape), block, hands)
        self.meter.spent(UNPACK, start)
        self._committed(tile, first_line + block.shape[0] * block.shape[1])

    def window(self, tile: Tile) -> np.ndarray | None:
        return self._job.destination(tile).window(tile)

    @contextmanager
    def filling(self, tile: Tile, hands: Hands) -> Iterator[None]:
        destination = self._job.destination(tile)
        self._begin_commit()
        with self._job.writing():
            yield
            if destination.symmetric and (window := destination.window(tile)) is not None:
                destination.write(tile, window, hands)
        self._committed(tile, tile.lines)

    def decline(self, task: Task) -> None:
        with self._lock:
            self.check()
            for tile in task.tiles:
                del self._open[tile]
            self.declined += task.tiles
            self._balancer.dropped(self._lane.engine, task)

    def check(self) -> None:
        if self._halted or self._job.cancelled or self._lane.engine in self._balancer.recalled:
            raise Stopped

    def halt(self) -> None:
        with self._lock:
            self._halted = True
            self._balancer.stopped(self._lane.engine)
            self._changed.notify_all()

    def warn(self, message: str) -> None:
        self._job.warnings.append(message)

    def uncommitted(self) -> list[Tile]:
        if self._lane.engine in self._balancer.recalled:
            return self.declined
        rests = (rest for tile, (_, lines) in self._open.items() for rest in tile.after(lines))
        return [*self.declined, *rests]

    def _begin_commit(self) -> None:
        with self._lock:
            self.check()
            self._balancer.committing(self._lane.engine)

    def _committed(self, tile: Tile, lines: int) -> None:
        with self._lock:
            task, _ = self._open.pop(tile)
            if lines < tile.lines:
                self._open[tile] = task, lines
            elif not any(other in self._open for other in reversed(task.tiles)):
                self._balancer.finished(self._lane.engine, task, time.perf_counter())
                self._changed.notify_all()
