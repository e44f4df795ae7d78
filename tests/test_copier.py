"""The threads that copy and scan blocks."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hetmm.host.copier import Helpers


@pytest.fixture(scope="module")
def helpers():
    helpers = Helpers(cores=4, engines=12)
    yield helpers
    helpers.close()


@pytest.fixture
def channel(helpers):
    return helpers.channels(0)[0]


def pack(channel, target, source):
    return channel.extent(channel.start_packing(target, source))


def scan(channel, block):
    return channel.extent(channel.start_scan(block))


@pytest.mark.parametrize("dtype", ["f", "d", "F", "D"])
@pytest.mark.parametrize("width", [1, 15, 16, 33, 1001, 40_000])
def test_a_copy_fills_its_target_and_nothing_around_it(channel, dtype, width):
    source = (
        np.random.default_rng(0).standard_normal((3, 9, width + 5)).astype(dtype)[:, ::-2, 3:-2]
    )
    around = np.full((3, 7, width + 2), np.nan, dtype)
    channel.start_copy(around[:, 1:-1, 1:-1], source)
    channel.finish(channel.last)
    np.testing.assert_array_equal(around[:, 1:-1, 1:-1], source)
    assert np.isnan(around).sum() == around.size - source.size


@pytest.mark.parametrize("place", [0, 7, 16, 50_000, -17, -1])
@pytest.mark.parametrize("kind", ["<f4", ">f4", "<f8"])
def test_packing_finds_one_odd_value_wherever_it_lies(channel, kind, place):
    source, target = np.ones((1, 99, 1001), kind), np.empty((1, 99, 1001), kind[1:])
    source[0, 50, :9] = 0
    for value, largest in ((-(2.0**-140), 1), (-8, 8), (np.inf, math.inf), (np.nan, math.inf)):
        source.reshape(-1)[place] = value
        for extent in (pack(channel, target, source), scan(channel, target)):
            assert extent.largest == largest
            assert extent.smallest == (min(1, abs(value)) if "4" in kind else math.ulp(0))


def test_zeros_have_no_smallest_magnitude(channel):
    extent = scan(channel, -np.zeros((1, 5, 77), "f"))
    assert (extent.smallest, extent.largest) == (math.inf, 0)


def test_many_threads_may_post_at_once(helpers):
    def copy_often(value):
        channel, _ = helpers.channels(value // 100 - 1)
        source, target = np.empty((2, 1, 64, 4099), "f")
        for turn in range(30):
            source.fill(value + turn)
            assert pack(channel, target, source).largest == value + turn
            assert (target == value + turn).all()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(copy_often, range(100, 1300, 100)))


def test_helpers_whose_cores_blas_keeps_taking_copy_everything(channel):
    """They then sleep between most jobs, so a lost wake-up or piece would show."""
    source, target = np.empty((2, 1, 256, 4099), "f")
    square = np.ones((300, 300), "f")
    for turn in range(1, 200):
        source.fill(turn)
        np.matmul(square, square)
        assert pack(channel, target, source).largest == turn
        assert (target == turn).all()


def test_faulting_pages_in_changes_nothing(channel):
    memory = np.arange(3 << 20, dtype="f4")
    channel.start_mapping(memory)
    channel.settle()
    np.testing.assert_array_equal(memory, np.arange(3 << 20))


def test_more_jobs_than_the_ring_has_rows_are_all_done(channel):
    sources = np.arange(200, dtype="f")[:, None, None, None] + np.zeros((1, 9, 9001), "f")
    targets = np.empty_like(sources)
    for target, source in zip(targets, sources, strict=True):
        channel.start_copy(target, source.copy())  # which only the channel keeps alive
    channel.settle()
    np.testing.assert_array_equal(targets, sources)
