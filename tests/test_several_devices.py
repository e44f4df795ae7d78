"""Engines share a product, each within its memory, and all at once."""

import math
import random
import time

import numpy as np
import pytest
from support import whole_numbers
from timelines import intervals

import hetmm
from hetmm.engines.opencl.commands import Commands
from hetmm.runtime.work import LaneWork
from hetmm.scheduler import session_of


def assert_all_worked(scheduler, count):
    assert [engine.launches > 0 for engine in scheduler.report.engines] == [True] * count


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k", "limit", "dtype"),
    [
        (320, 320, 320, 128 << 10, "float32"),
        (701, 650, 603, 512 << 10, "float32"),
        (1024, 1024, 1024, 2 << 20, "float32"),
        (5000, 100, 120, 256 << 10, "float32"),
        (90, 4000, 200, 256 << 10, "float32"),
        (900, 900, 40, 256 << 10, "float32"),
        (8, 8, 10**6, 4 << 20, "float32"),
        (500, 450, 400, 768 << 10, "float64"),
    ],
)
def test_operands_far_larger_than_memory(pocl_pair, pretend, staged, m, n, k, limit, dtype):
    for index in pocl_pair:
        pretend(index, shares_host_memory=not staged)
    a, b = whole_numbers((m, k), dtype), whole_numbers((k, n), dtype, seed=1)
    with hetmm.Scheduler(pocl_pair, use_cpu=False, k1=0, memory_limit=limit) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert_all_worked(scheduler, 2)
    engines = scheduler.report.engines
    assert max(engine.peak_bytes for engine in engines) <= limit
    bound = max(a.size + b.size, 2 * m * n * k / math.sqrt(limit / a.itemsize))
    assert sum(engine.bytes_to_device for engine in engines) / a.itemsize <= 3 * bound


def test_each_device_has_its_own_limit(pocl_pair):
    a, b = whole_numbers((500, 500)), whole_numbers((500, 500), seed=1)
    limits = dict(zip(pocl_pair, (256 << 10, 2 << 20), strict=True))
    with hetmm.Scheduler(pocl_pair, use_cpu=False, k1=0, memory_limit=limits) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert_all_worked(scheduler, 2)
    for engine in scheduler.report.engines:
        assert engine.peak_bytes <= limits[pocl_pair[engine.name.endswith("#2")]]


@pytest.mark.parametrize(("m", "n", "k"), [(300, 280, 200), (40, 50, 6000)])
def test_deterministic_bits_and_shares_survive_random_delays(
    device, pocl_pair, monkeypatch, m, n, k
):
    """Beside a GPU, PoCL rounds differently, so a tile that changed engines would show."""
    check, dice = LaneWork.check, random.Random(0)

    def tardy_check(work):
        time.sleep(dice.random() * delays[work.meter.name])
        check(work)

    monkeypatch.setattr(LaneWork, "check", tardy_check)
    a, b = (np.random.default_rng(0).standard_normal(x, "float32") for x in ((m, k), (k, n)))
    options = {"use_cpu": False, "k1": 0, "deterministic": True, "memory_limit": 1 << 20}
    outcomes = set()
    with hetmm.Scheduler([device, pocl_pair[1]], **options) as scheduler:
        for laggard in (0, 1, 0, 1):
            names = session_of(scheduler).inventory.devices
            delays = {name: 0.002 * (index == laggard) for index, name in enumerate(names)}
            bits = scheduler.matmul(a, b).tobytes()
            outcomes.add((bits, *(engine.flops for engine in scheduler.report.engines)))
            assert_all_worked(scheduler, 2)
    assert len(outcomes) == 1


@pytest.mark.parametrize("memory_limit", [None, 600 << 10])
@pytest.mark.parametrize("staged", [False, True])
def test_a_slow_device_loses_its_work_and_beta_is_applied_once(
    pocl_pair, pretend, monkeypatch, staged, memory_limit
):
    """The slow one sees its first kernels finish, then no more until all is done elsewhere."""
    pretend(pocl_pair[1], shares_host_memory=not staged)
    retire, done, patience = Commands.check, {}, time.monotonic() + 60

    def slow_retire(commands, command, *arguments, **options):
        meter = commands.meter
        done[meter.name] = meter
        while meter.name.endswith("#2") and meter.flops and time.monotonic() < patience:
            if sum(x.bytes_from_device for x in [*done.values()]) >= wanted_bytes:
                break
            time.sleep(0.01)
        retire(commands, command, *arguments, **options)

    monkeypatch.setattr(Commands, "check", slow_retire)
    a, b, c = (whole_numbers((384, 384), seed=seed) for seed in range(3))
    expected = a @ b + c
    # A group of tiles is recalled whole, but a lone tile in hand stays where it is.
    wanted_bytes = c.nbytes if memory_limit else c.nbytes * 15 // 16
    options = {"memory_limit": memory_limit} if memory_limit else {"recursion_point": 96}
    with hetmm.Scheduler(pocl_pair, use_cpu=False, k1=0, **options) as scheduler:
        np.testing.assert_array_equal(scheduler.gemm(a, b, c, beta=1), expected)
    assert_all_worked(scheduler, 2)
    assert max(engine.bytes_from_device for engine in scheduler.report.engines) >= wanted_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(("partner", "n"), [("itself", 6144), ("pocl", 4096)])
def test_engines_are_busy_at_the_same_time(device, pocl_pair, tmp_path, partner, n):
    path, ones = tmp_path / "trace.json", np.ones((n, n), "float32")
    devices = [device, device if partner == "itself" else pocl_pair[0]]
    with hetmm.Scheduler(devices, use_cpu=False, k1=0, trace=path) as scheduler:
        scheduler.warm()
        for _ in range(2):
            assert (scheduler.matmul(ones, 2 * ones) == 2 * n).all()
    assert_all_worked(scheduler, 2)
    first, second = (
        intervals(path, engine.name, "upload", "prepare", "multiply", "download")
        for engine in scheduler.report.engines
    )
    assert any(x[0] < y[1] and y[0] < x[1] for x in first for y in second)
