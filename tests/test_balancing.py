"""Engines of any speed finish together, on a virtual clock."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from virtual_clock import TERAFLOP, lanes_for, play

from hetmm.planning.shapes import Problem

UNEVEN = (1, 3, 8)

ROOMY = {
    "square": Problem(8192, 8192, 8192),
    "small": Problem(4096, 4096, 4096),
    "awkward": Problem(6001, 7003, 5005),
    "tall": Problem(100_000, 2048, 2048),
    "long k": Problem(1024, 1024, 1 << 20),
    "symmetric": Problem(8192, 8192, 8192, symmetric=True),
    "stack": Problem(512, 512, 512, count=2000),
}
CASES = {name: (problem, 16 << 30) for name, problem in ROOMY.items()} | {
    "short of memory": (Problem(16384, 16384, 16384), 256 << 20),
}
EVEN_SHORTER_OF_TASKS = {"one group each": (Problem(16384, 16384, 16384), 1 << 30)}


def over(cases):
    return pytest.mark.parametrize(("problem", "memory_bytes"), cases.values(), ids=list(cases))


def seconds_at_one_teraflop(problem):
    return problem.flops / problem.flops_per_term / TERAFLOP


@over(CASES | EVEN_SHORTER_OF_TASKS)
def test_uneven_engines_end_within_a_tenth_of_the_ideal(problem, memory_bytes):
    outcome = play(lanes_for(problem, UNEVEN, memory_bytes), UNEVEN)
    assert outcome.seconds <= 1.1 * seconds_at_one_teraflop(problem) / 12


@over(CASES)
@pytest.mark.parametrize("when", [0.3, 0.5, 0.7])
def test_within_a_fifth_when_the_fastest_slows_to_a_quarter(problem, memory_bytes, when):
    work = seconds_at_one_teraflop(problem)
    change = when * work / 12, (1, 3, 2)
    outcome = play(lanes_for(problem, UNEVEN, memory_bytes), UNEVEN, change)
    assert outcome.seconds <= 1.2 * (when * work / 12 + (1 - when) * work / 6)


@over(CASES | EVEN_SHORTER_OF_TASKS)
@pytest.mark.parametrize("truth", [(4, 0.2), (0.2, 4)])
def test_an_engine_twenty_times_slower_than_believed_holds_up_nothing(problem, memory_bytes, truth):
    outcome = play(lanes_for(problem, (4, 4), memory_bytes), truth)
    assert outcome.seconds <= 1.05 * seconds_at_one_teraflop(problem) / 4


SPEEDS = st.sampled_from([0.1, 0.5, 1, 3, 8])


@settings(max_examples=40)
@given(
    engines=st.lists(st.tuples(SPEEDS, SPEEDS, SPEEDS), min_size=2, max_size=4),
    n=st.integers(600, 4000),
    memory_bytes=st.sampled_from([16 << 20, 64 << 20, 16 << 30]),
    dice=st.randoms(use_true_random=False),
)
def test_every_tile_is_done_once_by_an_allowed_engine_and_nobody_waits_forever(
    engines, n, memory_bytes, dice
):
    believed, before, after = zip(*engines, strict=True)
    problem = Problem(n, n, n)

    def restricted(task, owner):
        return replace(task, engines=(owner,)) if dice.random() < 0.2 else task

    lanes = [
        replace(lane, tasks=tuple(restricted(task, lane.engine) for task in lane.tasks))
        for lane in lanes_for(problem, believed, memory_bytes)
    ]
    outcome = play(lanes, before, change=(seconds_at_one_teraflop(problem) / 20, after))
    allowed = {tile: task.engines for lane in lanes for task in lane.tasks for tile in task.tiles}
    assert Counter(tile for tiles in outcome.done.values() for tile in tiles) == Counter([*allowed])
    assert all(engine in allowed[tile] for engine, tiles in outcome.done.items() for tile in tiles)
