"""Callers on many threads, and calls made from within a call."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from support import launches, with_one_blas_limit

import hetmm
from hetmm.host import processor

ONES = np.ones((256, 256), "float32")


def on_threads(count, function):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(function, range(count)))


def test_callers_share_a_cold_scheduler_and_each_gets_its_own_report(each_link):
    identity, together = np.eye(128, dtype="float32"), threading.Barrier(8)

    def multiply(i):
        a = np.full((128 + i, 128), i, "float32")
        together.wait()
        for _ in range(50):
            assert (scheduler.matmul(a, identity) == i).all()
            assert [engine.flops for engine in scheduler.report.engines] == [2 * a.size * 128]
            assert launches(scheduler)

    with hetmm.Scheduler([each_link], use_cpu=False) as scheduler:
        on_threads(8, multiply)
        assert scheduler.report.engines == ()


def test_schedulers_share_a_device(each_link):
    def multiply(i):
        with hetmm.Scheduler([each_link], use_cpu=False, recursion_point=128) as scheduler:
            for _ in range(5):
                assert (scheduler.matmul(i * ONES, ONES) == 256 * i).all()
                assert launches(scheduler)

    on_threads(4, multiply)


def test_closing_does_not_disturb_other_callers(each_link):
    def multiply_and_close(i):
        for _ in range(3):
            assert (scheduler.matmul(i * ONES, ONES) == 256 * i).all()
            assert launches(scheduler)
            scheduler.close()

    scheduler = hetmm.Scheduler([each_link], use_cpu=False, recursion_point=128)
    on_threads(3, multiply_and_close)


@pytest.mark.parametrize("action", ["multiply", "release", "close"])
def test_a_callback_may_use_its_own_scheduler(each_link, action):
    def progress(done, total):
        if pending:
            pending.pop()()

    with hetmm.Scheduler(
        [each_link], use_cpu=False, recursion_point=128, progress=progress
    ) as scheduler:
        actions = {
            "multiply": lambda: np.testing.assert_array_equal(
                scheduler.matmul(ONES, 2 * ONES), 512
            ),
            "release": scheduler.keep(ONES).release,
            "close": scheduler.close,
        }
        pending = [actions[action]]
        assert (scheduler.matmul(3 * ONES, ONES) == 768).all()
        assert launches(scheduler)
        assert not pending


@with_one_blas_limit
def test_overlapping_jobs_give_blas_its_threads_back():
    def threads():
        return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]

    def hold(index):
        with processor.blas_held_to(1):
            together.wait()
            assert 1 in threads()
            together.wait()

    before, together = threads(), threading.Barrier(2)
    on_threads(2, hold)
    assert threads() == before
    with threadpoolctl.threadpool_limits(1):  # and this thread may set limits again
        assert set(threads()) == {1}
