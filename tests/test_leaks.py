"""Nothing outlives its use. The cycle collector is off, so that it cannot hide a cycle."""

import contextlib
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from faults import NO_MEMORY, Saboteur, watch_buffers
from support import launches

import hetmm


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def allocations(monkeypatch):
    return watch_buffers(monkeypatch)


def alive(references):
    return sum(reference() is not None for reference in references)


def in_tiles(devices, **options):
    return hetmm.Scheduler(devices, k0=0, k1=0, recursion_point=128, **options)


def operands(n=200):
    return np.ones((n, n), "float32"), np.ones((n, n), "float32")


@pytest.mark.parametrize("engines", [0, 1, 2])
@pytest.mark.parametrize("watched", [False, True])
def test_a_call_keeps_no_array(each_link, engines, watched, tmp_path):
    options = {"progress": lambda *_: None, "trace": tmp_path / "trace.json"} if watched else {}
    with in_tiles([each_link] * engines, **options) as scheduler:
        a, b = operands()
        references = [weakref.ref(x) for x in (a, b, scheduler.matmul(a, b))]
        del a, b
        assert not alive(references)
        assert bool(launches(scheduler)) == bool(engines)


@pytest.mark.parametrize("step", ["upload", "download"])
def test_a_call_that_met_a_fault_keeps_no_array(each_link, monkeypatch, step):
    Saboteur(monkeypatch).arm(step, [1], NO_MEMORY)
    with in_tiles([each_link]) as scheduler:
        a, b = operands()
        references = [weakref.ref(x) for x in (a, b, scheduler.matmul(a, b))]
        del a, b
        assert not alive(references)


def test_a_call_that_raised_keeps_no_array(each_link):
    with in_tiles([each_link], progress=lambda *_: 1 / 0) as scheduler:
        a, b = operands()
        references = [weakref.ref(a), weakref.ref(b)]
        with contextlib.suppress(ZeroDivisionError):
            scheduler.matmul(a, b)
        del a, b
    assert not alive(references)


def test_repeated_calls_reach_a_steady_state(each_link, allocations):
    a, b = operands()

    def after(calls):
        for _ in range(calls):
            scheduler.matmul(a, b)
        return tracemalloc.get_traced_memory()[0], set(threading.enumerate())

    with in_tiles([each_link], memory_limit=1 << 20) as scheduler:
        after(5)
        # CPython 3.11 and 3.12 keep up to 2000 dead tuples of 20 items, and never use them again.
        [tuple(range(20)) for _ in range(2000)]
        tracemalloc.start()
        try:
            (early_bytes, early_threads), (late_bytes, late_threads) = after(10), after(40)
        finally:
            tracemalloc.stop()
        assert launches(scheduler)
        assert late_threads <= early_threads
        assert late_bytes - early_bytes < 40 * 1024
        assert 0 < len(allocations) < 30


@pytest.mark.parametrize("closed", [False, True])
def test_a_scheduler_takes_its_threads_and_memory_with_it(each_link, allocations, closed):
    before, kept = set(threading.enumerate()), []
    for _ in range(3):
        scheduler = in_tiles([each_link] * 2)
        scheduler.matmul(*operands())
        assert launches(scheduler)
        assert allocations
        if closed:
            scheduler.close()
            kept.append(scheduler)
        del scheduler
        assert set(threading.enumerate()) <= before
        assert not allocations
