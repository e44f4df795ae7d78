"""What must hold of every plan and of its tasks, with no device in sight."""

import math
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from machines import gpu, lanes_of, machine

from hetmm.planning import planner, tasks
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem, Side, as_slice, divide_under

DTYPES = ("float32", "float64", "complex64", "complex128", "int16")
KERNELS = (
    ("portable",),
    ("wgmma-bf16x6", "portable"),
    ("wgmma-f16x3-guarded", "wgmma-i8x15", "wgmma-i8", "portable"),
)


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
        suits_blas=draw(st.booleans()),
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
    lanes = lanes_of(planner.plan(machine, problem))
    check_covered_once(problem, [tile for _, _, tile in tiles_of(lanes)])
    for lane, task, tile in tiles_of(lanes):
        steps = list(task.steps(lane.blockings[tile.part].depth))
        assert [step.start for step in steps] == [tile.inner.start, *(x.stop for x in steps[:-1])]
        assert steps[-1].stop == tile.inner.stop
        assert max(map(len, steps)) <= lane.blockings[tile.part].depth


@settings(max_examples=60)
@given(problems(200), machines(200, 64 << 10), machines(200, 64 << 10), st.randoms())
def test_what_one_machine_leaves_another_covers(problem, first, second, random):
    done, left = [], []
    for _, _, tile in tiles_of(lanes_of(planner.plan(first, problem))):
        lines = random.randint(0, len(tile.rows))
        left += tile.after(lines)
        done += [tile.piece(0, (1, lines))] if lines else []
    rest = tiles_of(tasks.lanes(planner.plan(second, problem), left))
    check_covered_once(problem, done + [tile for _, _, tile in rest])


@settings(max_examples=100)
@large
def test_leaves_partition_the_product_and_hold_the_tiles(problem, machine):
    plan = planner.plan(machine, problem)
    cuts = plan.cuts[-1]
    for spans, length in (
        (cuts.rows, problem.m),
        (cuts.columns, problem.n),
        (cuts.inner, problem.k),
    ):
        assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), length]
    leaves = plan.leaves
    assert sum(leaf.m * leaf.n * leaf.k for leaf in leaves) == problem.m * problem.n * problem.k
    assert max(cuts.largest) <= (machine.recursion_point or math.inf)
    assert 0 < plan.tiling.seconds < math.inf
    if plan.tiling.shape.entries * 5000 < problem.m * problem.n * problem.count:
        return
    for lane, task, tile in tiles_of(lanes_of(plan)):
        rows = next(span for span in cuts.rows if tile.rows.start in span)
        columns = next(span for span in cuts.columns if tile.columns.start in span)
        assert tile.rows[-1] in rows
        assert tile.columns[-1] in columns
        assert lane.engine in task.engines
        assert task.engines == plan.leaf_engines[len(rows), len(columns)]


def bytes_of_panel(kernel, problem, items, rows, depth):
    """Counted from the diagrams in the .cl files, and not by the planner's formulas."""
    reals = 2 if "complex" in problem.dtype else 1
    if kernel == "portable":
        squares = len(range(0, rows * reals, 16)) * len(range(0, depth, 16))
        return items * squares * 16 * 16 * max(4, problem.itemsize // reals)
    shelves, sheet = items * len(range(0, rows * reals, 128)), 128 * 64
    slabs, plane = len(range(0, depth, 32)), 2 * len(range(0, depth, 128))
    scales_and_witness = 128 * 16 + min(plane, 4) * sheet
    if kernel == "wgmma-i8x15":
        reserve = bytes_of_panel("portable", problem, items, rows, depth)
        return reserve + shelves * (15 * plane * sheet + scales_and_witness)
    if kernel == "wgmma-f16x3-guarded":
        return shelves * ((3 + 2) * slabs * sheet + scales_and_witness)
    return shelves * sheet * (4 * plane if kernel == "wgmma-i8" else 3 * slabs)


def buffers_at_once(problem, task, blocking):
    """The bytes of each buffer that a task holds, going by its tiles alone."""
    depth, items = max(map(len, task.steps(blocking.depth))), len(task.tiles[0].items)
    blocks = {("left", tile.rows) for tile in task.tiles}
    blocks |= {("left" if problem.symmetric else "right", tile.columns) for tile in task.tiles}
    shapes = [(items if getattr(problem, side).stacked else 1, len(x), depth) for side, x in blocks]
    entries = [math.prod(tile.shape) for tile in task.tiles]
    tiles = [size * problem.itemsize for size in entries]
    if "complex" in problem.dtype:  # four real products for each entry, besides the entry
        tiles += [4 * size * problem.itemsize // 2 for size in entries]
    if problem.dtype == "int16":  # summed in 32 bits
        tiles += [4 * size for size in entries]
    if blocking.kernel == "wgmma-i8x15":  # the residues of two launches
        reals, (_, rows, columns) = problem.itemsize // 8, task.tiles[0].shape
        patches = len(range(0, rows * reals, 128)) * len(range(0, columns * reals, 256))
        tiles += [items * patches * 128 * 256 * 15] * 2
    panels = [bytes_of_panel(blocking.kernel, problem, *shape) for shape in shapes]
    if blocking.group is None:  # the panels of every step stay, for later tiles
        panels *= len(list(task.steps(blocking.depth)))
    return [*tiles, *panels, max(map(math.prod, shapes)) * problem.itemsize]


@settings(max_examples=300)
@small
def test_memory_fits(problem, machine):
    devices = {device.name: device for device in machine.accelerators}
    for lane in lanes_of(planner.plan(machine, problem)):
        for task in lane.tasks:
            blocking = lane.blockings[task.tiles[0].part]
            shape = blocking.shape
            assert len(task.tiles) <= lane.most_tiles
            for tile in task.tiles:
                assert np.less_equal(tile.shape, (shape.count, shape.rows, shape.columns)).all()
            if lane.engine != BLAS:
                sizes = buffers_at_once(problem, task, blocking)
                assert sum(sizes) <= devices[lane.engine].memory_bytes
                assert max(sizes) <= devices[lane.engine].profile.max_buffer_bytes


@settings(max_examples=60)
@small
def test_regions_cover_every_term_once_however_small_they_are(problem, machine):
    with mock.patch.object(tasks, "_REGION_TILES", 4):
        lanes = lanes_of(planner.plan(machine, problem))
    check_covered_once(problem, [tile for _, _, tile in tiles_of(lanes)])


def test_the_first_tasks_of_a_vast_product_are_made_without_the_rest():
    box = machine(gpu(memory_bytes=64 << 10), use_cpu=False)
    plan = planner.plan(box, Problem(100_000, 100_000, 100_000))
    assert plan.problem.m * plan.problem.n / plan.tiling.shape.entries > 10**6
    assert 1000 < len(tiles_of(tasks.lanes(plan, next(tasks.regions(plan))))) < 5000


@given(st.integers(1, 10**7), st.integers(1000, 10**5) | st.integers(10**3, 2 * 10**3))
def test_spans_are_cut_without_gaps_and_under_the_limit(length, limit):
    spans = list(divide_under(range(7, 7 + length), limit))
    assert [7, *(span.stop for span in spans)] == [*(span.start for span in spans), 7 + length]
    assert max(map(len, spans)) == len(spans[0]) <= limit
    assert len(spans) <= 1.25 * math.ceil(length / limit) + 1
