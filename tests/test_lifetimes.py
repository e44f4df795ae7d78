"""Running work keeps what it needs, may call hetmm again, and leaves the process as it was."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from processes import Script
from support import (
    PATIENCE_SECONDS,
    assert_all_end,
    launches,
    needed,
    wait_until,
    with_one_blas_limit,
)

import hetmm
from hetmm.engines.blas import engine as blas
from hetmm.host import processor

ONES = np.ones((256, 256), "float32")


def on_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def here(function, *arguments):
    return function(*arguments)


def square(scheduler):
    assert (scheduler.matmul(ONES, 2 * ONES) == 512).all()
    assert launches(scheduler)


def test_a_batch_outlives_the_default_scheduler(device):
    def progress(done, total):
        running.set()
        assert replaced.wait(PATIENCE_SECONDS)

    def execute():
        batch = hetmm.Batch()
        results = [batch.add(ONES, ONES)]
        results += [batch.add(results[-1], ONES / 256) for _ in range(3)]
        batch.execute()
        return results

    before, running, replaced = set(threading.enumerate()), threading.Event(), threading.Event()
    old = id(hetmm.configure(devices=[device], use_cpu=False, progress=progress))
    with ThreadPoolExecutor(3) as pool:
        results = pool.submit(execute)
        assert running.wait(PATIENCE_SECONDS)
        third = pool.submit(hetmm.matmul, ONES, ONES)
        new = pool.submit(hetmm.configure, devices=[device], use_cpu=False)
        wait_until(lambda: id(hetmm.default_scheduler()) != old, "the scheduler is not replaced")
        replaced.set()
        assert all((each == 256).all() for each in (*results.result(), third.result()))
    square(new.result())
    new.result().close()
    assert_all_end(set(threading.enumerate()) - before)


@pytest.mark.parametrize("engines", [1, 2])
@pytest.mark.parametrize("where", [here, on_a_thread])
def test_an_operand_that_multiplies(device, where, engines):
    class Squared:
        shape, dtype = ONES.shape, ONES.dtype

        def __getitem__(self, box):
            where(square, scheduler)
            return ONES[box]

    with hetmm.Scheduler([device] * engines, use_cpu=False, k1=0) as scheduler:
        assert (scheduler.matmul(Squared(), ONES) == 256).all()
        assert launches(scheduler)


def test_a_dask_product_as_an_operand(device):
    needed("dask")
    lazy, c = needed("hetmm.dask").matmul(ONES, ONES), np.empty_like(ONES)
    scheduler = hetmm.configure(devices=[device], use_cpu=False)
    assert (hetmm.gemm(lazy, ONES, c) == 256**2).all()
    assert launches(scheduler)


@pytest.mark.parametrize("engines", [0, 1, 2])
@pytest.mark.parametrize("where", [here, on_a_thread])
def test_a_callback_that_multiplies_every_time(device, where, engines):
    def multiply():
        assert (scheduler.matmul(ONES, 2 * ONES) == 512).all()
        counts.append(launches(scheduler))

    counts, options = [], {"use_cpu": not engines, "k1": 0, "progress": lambda *_: where(multiply)}
    with hetmm.Scheduler([device] * engines, **options) as scheduler:
        multiply()
    assert len(counts) > 1
    assert all(bool(count) == bool(engines) for count in counts)


@pytest.mark.parametrize("name", ["hetmm-worker", "hetmm-engine", "hetmm-start"])
def test_a_threads_name_changes_nothing(device, name):
    def multiply():
        threading.current_thread().name = name
        square(scheduler)

    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        on_a_thread(multiply)


def test_blas_beside_a_device_keeps_a_limit_of_the_calling_thread(device, monkeypatch):
    class Pools(threading.local):
        """Like MKL's."""

        threads = 16

        def info(self):
            return [{"num_threads": self.threads}]

        @contextlib.contextmanager
        def limit(self, limits):
            before, self.threads = self.threads, limits
            yield
            self.threads = before

    def run(work):
        seen.append(pools.threads)
        original(work)

    pools, original, seen = Pools(), blas.run, []
    monkeypatch.setattr(processor, "_blas_pools", lambda: pools)
    monkeypatch.setattr(processor, "cores", lambda: 16)
    monkeypatch.setattr(blas, "run", run)
    a = np.ones((257, 257), "float32")  # so that its leaves fall on both sides of k0
    with hetmm.Scheduler([device], recursion_point=129, k0=129) as scheduler:
        for limit in 3, 16:
            with pools.limit(limit):
                assert (scheduler.matmul(a, 2 * a) == 514).all()
            assert launches(scheduler)
    assert seen == [3, 12]


@with_one_blas_limit
def test_blas_beside_devices_on_two_threads_keeps_the_users_limits(device):
    def limits():
        return [
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        ]

    def multiply(_):
        a = np.ones((257, 257), "float32")  # so that its leaves fall on both sides of k0
        options = {"recursion_point": 129, "k0": 129, "progress": lambda *_: seen.extend(limits())}
        with hetmm.Scheduler([device], **options) as scheduler:
            for _ in range(3):
                assert (scheduler.matmul(a, 2 * a) == 514).all()
                assert {x.kind for x in scheduler.report.engines} == {"blas", "opencl"}

    before, seen = limits(), []
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(multiply, range(2)))
        assert limits() == before
        with threadpoolctl.threadpool_limits(1):
            seen.clear()
            list(pool.map(multiply, range(2)))
            assert {*seen, *limits()} == {1}
    assert limits() == before


def test_the_environment_and_pyopencls_cache_are_as_they_were(tmp_path, pocl_pair):
    """With numba's compiler turned off, too, and nothing of its work in the cache."""
    Script(
        """
        import os, pathlib

        before = dict(os.environ)
        assert launches(hetmm.Scheduler([pocl()], use_cpu=False))
        assert dict(os.environ) == before
        assert not list(pathlib.Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so"))

        import numba, pyopencl as cl, pyopencl.invoker

        assert numba.config.DISABLE_JIT
        assert not len(pyopencl.invoker.invoker_cache)
        context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        cl.Kernel(cl.Program(context, "__kernel void idle(int x) {}").build(), "idle")
        assert len(pyopencl.invoker.invoker_cache)
        """,
        NUMBA_DISABLE_JIT=1,
        XDG_CACHE_HOME=tmp_path,
        POCL_CACHE_DIR=tmp_path / "pocl",
        POCL_KERNEL_CACHE=None,
    ).assert_succeeds()


def test_a_trace_that_is_emptied_or_cannot_be_written(device, tmp_path):
    trace = tmp_path / "trace.json"
    with hetmm.Scheduler([device], use_cpu=False, trace=trace) as scheduler:
        square(scheduler)
        trace.write_text("")
        square(scheduler)
        assert json.loads(trace.read_text())["traceEvents"]
        trace.unlink()
        trace.mkdir()
        with pytest.warns(RuntimeWarning, match="trace.json"):
            square(scheduler)
