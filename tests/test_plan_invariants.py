"""What must hold of every plan and of its tasks, with no device in sight."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import gpu, machine

from hetmm.planning import lowering, planner
from hetmm.planning.blocking import footprint
from hetmm.planning.machine import BLAS
from hetmm.planning.plan import Plan
from hetmm.planning.shapes import Problem, Side, as_slice, divide_under

DTYPES = ("float32", "float64", "complex64", "complex128")
KERNELS = (("portable",), ("wgmma-bf16x6", "portable"))


@st.composite
def problems(draw, largest):
    m, n, k = (draw(st.integers(1, largest)) for _ in range(3))
    dtype, symmetric = draw(st.sampled_from(DTYPES)), draw(st.booleans())
    left = Side(draw(st.booleans()), draw(st.booleans()))
    return Problem(
        *(m, m if symmetric else n, k * draw(st.sampled_from((1, 1, 20))), dtype),
        itemsize=np.dtype(dtype).itemsize,
        count=draw(st.sampled_from((1, 1, 1, 5))),
        symmetric=symmetric,
        in_place=draw(st.booleans()),
        left=left,
        right=left if symmetric else Side(),
    )


@st.composite
def machines(draw, largest, least_memory):
    memories = st.integers(0, 12).map(lambda doublings: least_memory << doublings)
    devices = [
        gpu(
            f"gpu {index}",
            draw(st.sampled_from((1e11, 1e12, 1e14))),
            draw(memories),
            draw(st.sampled_from(KERNELS)),
        )
        for index in range(draw(st.integers(0, 3)))
    ]
    threshold = st.none() | st.integers(0, largest)
    return machine(
        *devices,
        blas_memory_bytes=draw(memories),
        use_cpu=draw(st.booleans()),
        k0=draw(threshold),
        k1=draw(threshold),
        recursion_point=draw(st.none() | st.integers(largest // 2, 20 * largest)),
    )


small = given(problems(200), machines(200, 64 << 10))
large = given(problems(30_000), machines(30_000, 512 << 20))


def tiles_of(lanes):
    return [(lane, task, tile) for lane in lanes for task in lane.tasks for tile in task.tiles]


def check_covered_once(problem, tiles):
    """Each entry has each l once, in tiles of different parts. So beta is applied once, too."""
    depth = np.zeros((problem.count, problem.m, problem.n), int)
    written = {}
    for tile in tiles:
        place = as_slice(tile.items), as_slice(tile.rows), as_slice(tile.columns)
        depth[place] += len(tile.inner)
        inner, entries = written.setdefault(tile.part, (tile.inner, np.zeros(depth.shape, bool)))
        assert inner == tile.inner
        assert not entries[place].any()
        entries[place] = True
    wanted = np.triu(np.ones_like(depth)) if problem.symmetric else np.ones_like(depth)
    assert (depth[wanted == 1] == problem.k).all()
    assert sorted(l for inner, _ in written.values() for l in inner) == [*range(problem.k)]


@settings(max_examples=150)
@small
def test_tasks_cover_every_term_once(problem, machine):
    lanes = lowering.lower(planner.plan(machine, problem))
    check_covered_once(problem, [tile for _, _, tile in tiles_of(lanes)])
    for lane, task, tile in tiles_of(lanes):
        steps = list(task.steps(lane.blocking.depth))
        assert [step.start for step in steps] == [tile.inner.start, *(x.stop for x in steps[:-1])]
        assert steps[-1].stop == tile.inner.stop
        assert max(map(len, steps)) <= lane.blocking.depth


@settings(max_examples=60)
@given(problems(200), machines(200, 64 << 10), machines(200, 64 << 10), st.randoms())
def test_what_one_machine_leaves_another_covers(problem, first, second, random):
    done, left = [], []
    for _, _, tile in tiles_of(lowering.lower(planner.plan(first, problem))):
        lines = random.randint(0, len(tile.rows))
        left += tile.after(lines)
        done += [tile.piece(0, (1, lines))] if lines else []
    rest = tiles_of(lowering.lower_regions(planner.plan(second, problem), left))
    check_covered_once(problem, done + [tile for _, _, tile in rest])


@settings(max_examples=100)
@large
def test_leaves_partition_the_product_and_hold_the_tiles(problem, machine):
    blueprint = planner.plan(machine, problem)
    cuts = blueprint.leaves
    for spans, length in (
        (cuts.rows, problem.m),
        (cuts.columns, problem.n),
        (cuts.inner, problem.k),
    ):
        assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), length]
    leaves = Plan(0.0, blueprint).leaves
    assert sum(leaf.m * leaf.n * leaf.k for leaf in leaves) == problem.m * problem.n * problem.k
    assert max(cuts.largest) <= (machine.recursion_point or math.inf)
    assert 0 < blueprint.tiling.seconds < math.inf
    if blueprint.tiling.shape.entries * 5000 < problem.m * problem.n * problem.count:
        return
    for lane, task, tile in tiles_of(lowering.lower(blueprint)):
        rows = next(span for span in cuts.rows if tile.rows.start in span)
        columns = next(span for span in cuts.columns if tile.columns.start in span)
        assert tile.rows[-1] in rows
        assert tile.columns[-1] in columns
        assert lane.engine in task.engines
        assert task.engines == blueprint.block_engines[len(rows), len(columns)]


@settings(max_examples=200)
@small
def test_memory_fits(problem, machine):
    devices = {device.name: device for device in machine.accelerators}
    for lane in lowering.lower(planner.plan(machine, problem)):
        blocking, shape = lane.blocking, lane.blocking.shape
        for task in lane.tasks:
            assert len(task.tiles) <= lane.most_tiles
            for tile in task.tiles:
                assert np.less_equal(tile.shape, (shape.count, shape.rows, shape.columns)).all()
        if lane.engine != BLAS:
            sizes = footprint(problem, blocking)
            down, across = blocking.group or (1, 1)
            needed = sizes.total(down * across + blocking.spare_tiles, down, across)
            assert needed <= devices[lane.engine].memory_bytes
            assert sizes.largest_bytes <= devices[lane.engine].profile.max_buffer_bytes


@given(st.integers(1, 10**7), st.integers(1000, 10**5) | st.integers(10**3, 2 * 10**3))
def test_spans_are_cut_without_gaps_and_under_the_limit(length, limit):
    spans = list(divide_under(range(7, 7 + length), limit))
    assert [7, *(span.stop for span in spans)] == [*(span.start for span in spans), 7 + length]
    assert max(map(len, spans)) == len(spans[0]) <= limit
    assert len(spans) <= 1.25 * math.ceil(length / limit) + 1
