"""Plays a real plan through the real balancer, on engines that exist only as speeds."""

import math
from collections import deque
from dataclasses import dataclass, field

from hetmm.planning import planner, tasks
from hetmm.planning.machine import Accelerator, Machine
from hetmm.profiles.schema import DeviceProfile, HostProfile, KernelProfile, Link, Rate
from hetmm.runtime.balancing import Balancer

TERAFLOP = 0.5e12
"""In multiply-adds."""

_LINK = Link(25e9, 25e9, 5e-4, 3e-5, 1.0)
_HOST = HostProfile("host", 16, 40e9, (Rate(512, 2e11),), (Rate(512, 1e11),))
_LOOKS_PER_JOB = 400


def lanes_for(problem, teraflops, memory_bytes=16 << 30):
    """The lanes of GPUs named "0", "1" and so on, all of which must be used."""
    accelerators = []
    for index, rate in enumerate(teraflops):
        kernel = KernelProfile("portable", "float32", (Rate(512, rate * 1e12),))
        profile = DeviceProfile("gpu", "gpu", memory_bytes, memory_bytes, False, _LINK, (kernel,))
        accelerators.append(Accelerator(str(index), profile, memory_bytes))
    machine = Machine("virtual", _HOST, tuple(accelerators), use_cpu=False, k1=0)
    plan = planner.plan(machine, problem)
    (region,) = tasks.regions(plan)
    return tasks.lanes(plan, region)


@dataclass
class Outcome:
    seconds: float = 0.0
    done: dict = field(default_factory=dict)
    """The tiles that each engine finished."""


def play(lanes, teraflops, change=(math.inf, None)):
    """`change` is a time, and the speeds from then on."""
    terms_done = {lane.engine: 0.0 for lane in lanes}
    balancer, now = Balancer(lanes, terms_done.get), 0.0
    outcome = Outcome(done={lane.engine: [] for lane in lanes})
    hands = {lane.engine: deque() for lane in lanes}
    total = sum(task.terms for lane in lanes for task in lane.tasks)
    look_seconds = total / (sum(teraflops) * TERAFLOP) / _LOOKS_PER_JOB
    working = set(hands)
    while True:
        for engine in sorted(working):
            while (
                engine not in balancer.recalled
                and _has_room(hands[engine])
                and (task := balancer.claim(engine, now))
            ):
                terms = task.terms
                hands[engine].append(_Work(task, terms, terms))
            if not balancer.might_get_more(engine):
                balancer.retire(engine)
                working.remove(engine)
        for engine in balancer.recalled:
            hands[engine].clear()
            working.discard(engine)
        busy = {engine: hand[0] for engine, hand in hands.items() if hand}
        if not busy:
            assert not working, "work waits, and every engine passes it up"
            outcome.seconds = now
            return outcome

        rates = teraflops if now < change[0] else change[1]
        speeds = {engine: rates[int(engine)] * TERAFLOP for engine in busy}
        step = min(look_seconds, *(work.left / speeds[name] for name, work in busy.items()))
        now += step
        for engine, work in busy.items():
            work.left -= step * speeds[engine]
            terms_done[engine] += step * speeds[engine]
            if work.left < 1:
                hands[engine].popleft()
                balancer.finished(engine, work.task, now)
                outcome.done[engine] += work.task.tiles


@dataclass
class _Work:
    task: tasks.Task
    terms: int
    left: float


def _has_room(hand):
    """A pipeline runs several single tiles ahead, but only the last steps of a group."""
    if hand and len(hand[-1].task.tiles) > 1:
        return len(hand) == 1 and hand[0].left < hand[0].terms / 8
    return len(hand) < 8
