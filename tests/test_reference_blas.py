"""`gemm` by the method of the reference BLAS's tests, on every engine."""

import itertools

import numpy as np
import pytest
from numerics import assert_within, gaussian
from routes import FLOATS, route_fixture
from support import whole_numbers

route = route_fixture()

SIZES = (0, 1, 2, 3, 5, 9)
TILE_EDGES = ((15, 17, 16), (16, 33, 31), (65, 63, 33), (127, 129, 15), (128, 257, 32), (9, 5, 513))
TRANSPOSES = tuple(itertools.product((False, True), repeat=3))
ROGUE = -1e4


def scalars(dtype):
    if np.dtype(dtype).kind == "c":
        return list(itertools.product((0, 1, 0.7 - 0.9j), (0, 1, 1.3 - 1.1j)))
    return list(itertools.product((0, 1, 0.7), (0, 1, 1.3)))


def guarded(values, transposed):
    """A copy inside a frame of rogue values, and that whole frame."""
    frame = np.full(np.add(values.shape, 4), ROGUE, values.dtype, "F" if transposed else "C")
    frame[2:-2, 2:-2] = values
    return frame[2:-2, 2:-2], frame


def check(route, scheduler, shape, dtype, transposes, alpha, beta):
    m, n, k = shape
    given = [gaussian(each, dtype, seed) for seed, each in enumerate([(m, k), (k, n), (m, n)])]
    (a, b, c), frames = zip(*map(guarded, given, transposes), strict=True)
    before = [frame.copy() for frame in frames]

    assert scheduler.gemm(a, b, c, alpha=alpha, beta=beta) is c

    assert_within(min(k + 8, 16), c, *given, alpha, beta)
    if alpha and 0 not in shape:
        route.assert_ran_fast(scheduler, dtype)
    c[...] = given[2]
    assert all(map(np.array_equal, frames, before)), "written outside C"


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_small_shape(route, dtype):
    """There are 8 layouts and 9 pairs of scalars, so in turn they meet in every combination."""
    scheduler = route.scheduler()
    turns = zip(itertools.cycle(TRANSPOSES), itertools.cycle(scalars(dtype)))
    shapes = itertools.product(SIZES, repeat=3)
    for shape, (transposes, pair) in zip(shapes, turns, strict=False):
        check(route, scheduler, shape, dtype, transposes, *pair)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_layout_with_every_scalar(route, dtype):
    scheduler = route.scheduler()
    for transposes, pair in itertools.product(TRANSPOSES, scalars(dtype)):
        check(route, scheduler, (5, 9, 3), dtype, transposes, *pair)


@pytest.mark.parametrize("dtype", FLOATS)
def test_tile_edges_whole_and_in_quadrants(route, dtype):
    turns = zip(itertools.cycle(TRANSPOSES), itertools.cycle(scalars(dtype)[3:]))
    for scheduler in route.scheduler(), route.scheduler(recursion_point=70):
        for shape in TILE_EDGES:
            transposes, pair = next(turns)
            check(route, scheduler, shape, dtype, transposes, *pair)


@pytest.mark.parametrize("dtype", FLOATS)
def test_small_whole_numbers_are_exact_in_every_transpose(route, dtype):
    scheduler = route.scheduler()
    for m, n, k in (1, 1, 1), (63, 65, 17), (129, 127, 257):
        a, b = whole_numbers((m, k), dtype, seed=1), whole_numbers((k, n), dtype, seed=2)
        exact = a.astype(complex) @ b
        for left, right in itertools.product("CF", repeat=2):
            assert np.array_equal(scheduler.matmul(a.copy(left), b.copy(right)), exact)
            route.assert_ran_fast(scheduler, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_zero_scalar_hides_what_it_multiplies(route, dtype):
    scheduler = route.scheduler(recursion_point=20)
    a, b = np.ones((33, 17), dtype), np.ones((17, 35), dtype)
    for alpha, poison in itertools.product((1, 2), (np.nan, np.inf)):
        c = scheduler.gemm(a, b, np.full((33, 35), poison, dtype), alpha=alpha)
        assert (c == 17 * alpha).all()
        route.assert_ran_fast(scheduler, dtype)
    a[...] = b[...] = np.nan
    assert (scheduler.gemm(a, b, np.ones((33, 35), dtype), alpha=0, beta=2) == 2).all()
    assert (scheduler.gemm(a, b, np.full((33, 35), np.nan, dtype), alpha=0) == 0).all()


def test_an_empty_inner_dimension_leaves_beta_times_c(route):
    scheduler, a, b = route.scheduler(), np.ones((3, 2, 0)), np.ones((3, 0, 4))
    assert (scheduler.matmul(a, b, out=np.full((3, 2, 4), np.nan)) == 0).all()
    assert (scheduler.gemm(a, b, np.full((3, 2, 4), np.nan)) == 0).all()
    assert (scheduler.gemm(a, b, np.ones((3, 2, 4)), alpha=np.inf, beta=3) == 3).all()
