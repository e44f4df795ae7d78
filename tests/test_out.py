"""`out` and `c` in any layout or type, even when they share storage with an operand."""

import itertools
import tempfile

import numpy as np
import pytest
from numerics import LAYOUTS, assert_identical, laid_out
from routes import FLOATS, route_fixture
from support import whole_numbers

import hetmm

route = route_fixture()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_array_that_was_given_is_filled_and_returned(route, dtype):
    scheduler = route.scheduler(recursion_point=20)
    for stack, layout in itertools.product([(), (2,)], LAYOUTS):
        a, b = whole_numbers((*stack, 23, 9), dtype, 1), whole_numbers((9, 21), dtype, 2)
        out = laid_out(np.full((*stack, 23, 21), np.nan, dtype), layout)
        assert scheduler.matmul(a, b, out) is out
        assert np.array_equal(out, a @ b)
        assert scheduler.gemm(a, b, out, alpha=2, beta=-1) is out
        assert np.array_equal(out, a @ b)
        route.assert_ran_fast(scheduler, dtype)


def test_the_product_is_rounded_to_its_own_type_and_then_cast(route):
    scheduler = route.scheduler()
    for given, wanted in itertools.product("befdF", ["e", "f", ">d", "D", "q", "O"]):
        a, b = np.full((3, 45), 7, given), np.full((45, 2), 7, given)  # 2205 is no float16
        out = np.zeros((3, 2), wanted)
        if np.can_cast(given, wanted, "same_kind"):
            assert_identical(scheduler.matmul(a, b, out), np.matmul(a, b, out.copy()))
        else:
            with pytest.raises(TypeError, match="Cannot cast"):
                scheduler.matmul(a, b, out)


def test_out_may_be_a_tuple_a_scalar_array_or_a_larger_stack(route):
    scheduler, a = route.scheduler(), whole_numbers((5, 5))
    for x, y, shape in (a, a, (5, 5)), (a[0], a[1], ()), (a, a, (2, 3, 5, 5)), (a, a[0], (4, 5)):
        out = np.full(shape, np.nan, "float32")
        assert scheduler.matmul(x, y, (out,)) is out
        assert (out == x @ y).all()
        route.assert_ran(scheduler)


def test_out_may_overlap_an_operand(route):
    scheduler = route.scheduler(recursion_point=20)
    for views in [
        lambda x: (x, x, x),
        lambda x: (x, x.copy(), x.T),
        lambda x: (x.T, x, x),
        lambda x: (x.copy(), x[::-1], x),
        lambda x: (x[:30], x.copy(), x[10:]),
        lambda x: (x, x[0], x[:, 3]),
        lambda x: (x.reshape(4, 20, 20), x[:20, :20], x.reshape(4, 20, 20)),
        lambda x: (x[:, ::2], x[:20, :20].copy(), x[:, 1::2]),
    ]:
        a, b, out = views(whole_numbers((40, 40)))
        expected = a @ b
        assert np.array_equal(scheduler.matmul(a, b, out), expected)
        a, b, c = views(whole_numbers((40, 40)))
        expected = 2 * (a @ b) - c
        assert np.array_equal(scheduler.gemm(a, b, c, alpha=2, beta=-1), expected)
        route.assert_ran(scheduler)


def test_a_matrix_is_squared_in_place_in_little_memory(route):
    scheduler, a = route.scheduler(memory_limit=512 << 10), np.ones((300, 300), "float32")
    assert (scheduler.matmul(a, a, out=a) == 300).all()
    route.assert_ran(scheduler)


@pytest.mark.parametrize("how", ["same name", "link", "strided view", "no name"])
def test_one_file_may_be_mapped_twice(route, tmp_path, how):
    values, path = whole_numbers((40, 40)), tmp_path / "a"
    path.touch()
    (tmp_path / "link").hardlink_to(path)
    for scheduler in route.scheduler(recursion_point=20), hetmm.default_scheduler():
        with tempfile.TemporaryFile() as unnamed:
            files = {"link": (path, tmp_path / "link"), "no name": (unnamed, unnamed)}
            first, second = files.get(how, (path, path))
            out = np.memmap(first, "float32", "w+", shape=(40, 40))
            a = np.memmap(second, "float32", "r", shape=(40, 40))
        if how == "strided view":
            a = np.lib.stride_tricks.as_strided(a)
        out[...] = values
        assert scheduler.matmul(a, a, out) is out
        assert np.array_equal(out, values @ values)
