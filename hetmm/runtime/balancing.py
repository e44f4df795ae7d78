"""Decides which engine takes which task as a product runs, so that all finish together.

An engine that runs out of tasks takes from the end of the latest one's lane. Any engine passes up a
task that the others would finish sooner without it. A group that has yet to write to C is recalled
if an idle engine could redo it sooner, and its work is thrown away unchecked.

It has no threads and no clock of its own: the caller gives the time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from hetmm.planning.tasks import Lane, Task

# An engine needs a few tasks in hand to keep its pipeline full, and one until its speed is known.
_TASKS_IN_HAND = 3
_MEMORY = 0.6  # the weight of an engine's past against its latest task
_WORTH_A_RECALL = 0.7  # of the time that the late engine still needs, since both are estimates


@dataclass
class _Runner:
    lane: Lane
    waiting: deque[Task]
    waiting_terms: int
    in_hand: dict[Task, int] = field(default_factory=dict)
    started: bool = False
    retired: bool = False
    since: float = 0.0
    """When it began on the oldest task in hand."""
    terms_seen: float = 0.0
    seconds_seen: float = 0.0
    settled_terms: float = 0.0
    """Its count of terms done, less those of the tasks in hand."""
    beyond_recall: bool = False
    """Some of its work in hand may have reached C, or it has stopped."""

    def speed(self, now: float) -> float:
        """As measured or else as predicted, and no more than its current task still allows."""
        speed = self.terms_seen / self.seconds_seen if self.seconds_seen else self.lane.speed
        if self.in_hand and now > self.since:
            speed = min(speed, next(iter(self.in_hand.values())) / (now - self.since))
        return speed

    def backlog(self, now: float) -> float:
        """The terms in hand that it has yet to do."""
        if not self.in_hand:
            return 0.0
        return max(0.0, sum(self.in_hand.values()) - (now - self.since) * self.speed(now))

    def seconds_with(self, terms: int, now: float) -> float:
        return (self.backlog(now) + terms) / self.speed(now)


class Balancer:
    """Engines work through their own lanes, then take from the end of a late one.

    An engine passes up any task, even its own, if the others would finish sooner without its help.

    Where memory is short a task is a large group of tiles, and cutting it up would multiply the
    uploads. So it is handed over whole, and *recalled* if an idle engine could redo it sooner.
    """

    def __init__(self, lanes: Sequence[Lane], terms_done: Callable[[str], float]) -> None:
        """`terms_done` gives an engine's running count of multiply-adds."""
        self.recalled: set[str] = set()
        """The engines that have lost their tasks in hand. They must commit nothing more."""
        self.changes = 0
        """Counts the events, other than time passing, after which a refused claim may succeed."""
        self._terms_done = terms_done
        self._runners = {
            lane.engine: _Runner(lane, deque(lane.tasks), sum(x.terms for x in lane.tasks))
            for lane in lanes
        }

    def claim(self, engine: str, now: float) -> Task | None:
        """A task for the engine, or None if it should take none just now."""
        runner = self._runners[engine]
        if runner.waiting and not (runner.started and _open_to_others(runner)):
            return self._hand_over(runner, runner, 0, len(runner.waiting[0].tiles), now)
        if len(runner.in_hand) >= self._hand_size(runner):
            return None
        if not (runner.waiting or runner.in_hand):
            self._recall_for(runner, now)
        for owner in self._owners(runner, now):
            end = 0 if owner is runner else -1
            task = owner.waiting[end]
            count = min(len(task.tiles), runner.lane.most_tiles)
            while count and not self._helps(runner, _part(task, count, end), now):
                count //= 2
            if count:
                return self._hand_over(runner, owner, end, count, now)
        return None

    def might_get_more(self, engine: str) -> bool:
        return any(
            any(engine in task.engines for task in _within_reach(owner))
            or _may_recall(engine, owner)
            for owner in self._runners.values()
        )

    def committing(self, engine: str) -> None:
        """It is about to write to C, so its work cannot be recalled until that task is finished."""
        self._runners[engine].beyond_recall = True

    def finished(self, engine: str, task: Task, now: float) -> None:
        runner = self._runners[engine]
        terms = runner.in_hand.pop(task)
        runner.settled_terms += terms
        runner.terms_seen = _MEMORY * runner.terms_seen + terms
        runner.seconds_seen = _MEMORY * runner.seconds_seen + max(now - runner.since, 1e-9)
        runner.since, runner.beyond_recall = now, False
        self.changes += 1

    def retire(self, engine: str) -> None:
        """It will take nothing more, so anyone may take what waits in its lane."""
        self._runners[engine].retired = True

    def stopped(self, engine: str) -> None:
        """It will finish nothing more either. What it has in hand is left to a later attempt."""
        self._runners[engine].retired = self._runners[engine].beyond_recall = True
        self.changes += 1

    def waiting(self, engine: str) -> Sequence[Task]:
        return self._runners[engine].waiting

    def _hand_size(self, runner: _Runner) -> int:
        if not runner.seconds_seen:
            return 1
        return _TASKS_IN_HAND if runner.lane.most_tiles == 1 else 2

    def _recall_for(self, idle: _Runner, now: float) -> None:
        for late in self._runners.values():
            if not _may_recall(idle.lane.engine, late):
                continue
            terms = sum(late.in_hand.values())
            done = self._terms_done(late.lane.engine) - late.settled_terms
            needs = (now - late.since) * (terms - done) / done if done > 0 else 0.0
            if idle.seconds_with(terms + late.waiting_terms, now) < _WORTH_A_RECALL * needs:
                self.recalled.add(late.lane.engine)
                late.waiting.extendleft(late.in_hand)
                late.waiting_terms += terms
                late.in_hand, late.retired = {}, True

    def _owners(self, runner: _Runner, now: float) -> list[_Runner]:
        """The lanes that it may take from: its own, or else the others', latest first."""
        if runner.waiting:
            return [runner]
        owners = [
            other
            for other in self._runners.values()
            # An engine that is still starting up keeps its first task.
            if len(other.waiting) > (0 if other.started or other.retired else 1)
            and runner.lane.engine in other.waiting[-1].engines
        ]
        return sorted(owners, key=lambda o: (not o.retired, -o.seconds_with(o.waiting_terms, now)))

    def _helps(self, runner: _Runner, task: Task, now: float) -> bool:
        others = [
            other
            for other in self._runners.values()
            if other is not runner and not other.retired and other.lane.engine in task.engines
        ]
        if not others:
            return True
        terms = task.terms
        left = sum(each.waiting_terms for each in self._runners.values())
        left_to_others = left + sum(other.backlog(now) for other in others)
        without = max(
            left_to_others / sum(other.speed(now) for other in others),
            min(other.seconds_with(terms, now) for other in others),
        )
        return runner.seconds_with(terms, now) <= without

    def _hand_over(self, runner: _Runner, owner: _Runner, end: int, count: int, now: float) -> Task:
        whole = owner.waiting[end]
        task = _part(whole, count, end)
        if task is whole:
            del owner.waiting[end]
        else:
            owner.waiting[end] = _part(whole, len(whole.tiles) - count, -1 - end)
        if not runner.in_hand:
            runner.since, runner.settled_terms = now, self._terms_done(runner.lane.engine)
        runner.started = True
        runner.in_hand[task] = task.terms
        owner.waiting_terms -= runner.in_hand[task]
        return task


def _may_recall(engine: str, owner: _Runner) -> bool:
    """A lone tile is not recalled: its kernels are all queued, and would run anyway."""
    return (
        owner.lane.engine != engine
        and not owner.beyond_recall
        and any(len(task.tiles) > 1 for task in owner.in_hand)
        and all(engine in task.engines for task in (*owner.in_hand, *owner.waiting))
    )


def _within_reach(owner: _Runner) -> Iterable[Task]:
    """Tasks leave a retired engine's lane only from its end, so the last one may bar the way."""
    return islice(reversed(owner.waiting), 1) if owner.retired else owner.waiting


def _open_to_others(runner: _Runner) -> bool:
    """Whether those who may run its next task can reach that task from the lane's end."""
    return runner.waiting[0].engines == runner.waiting[-1].engines


def _part(task: Task, count: int, end: int) -> Task:
    """The first (`end` 0) or last (-1) `count` tiles."""
    if count == len(task.tiles):
        return task
    return replace(task, tiles=task.tiles[-count:] if end else task.tiles[:count])
