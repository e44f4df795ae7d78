"""Times are right whatever the unit of a driver's timestamps."""

import time

import numpy as np
import pyopencl as cl
import pytest
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl import clock, discovery
from hetmm.engines.opencl.commands import profiled_queue
from hetmm.engines.opencl.kernels import trials


@pytest.fixture
def queue(device):
    return profiled_queue(discovery.context(hetmm.devices()[device]))


@pytest.fixture
def ticks_per_nanosecond(monkeypatch):
    def change(ticks):
        read = cl.Event.get_profiling_info
        monkeypatch.setattr(cl.Event, "get_profiling_info", lambda *x: int(read(*x) * ticks))
        monkeypatch.setattr(clock, "_units", {})

    return change


@pytest.mark.parametrize(
    ("ticks", "unit"), [(1, 1e-9), (3 / 125, pytest.approx(125e-9 / 3, rel=0.5)), (0, 0)]
)
def test_the_unit_is_found_once(queue, ticks_per_nanosecond, monkeypatch, ticks, unit):
    ticks_per_nanosecond(ticks)
    assert clock.tick_seconds(queue) == unit
    monkeypatch.setattr(clock, "_read", lambda *_: pytest.fail("it was found again"))
    assert clock.tick_seconds(queue) == unit


@pytest.mark.parametrize("ticks", [1e6, 0])
def test_a_launch_lies_within_the_hosts_wait_for_it(queue, ticks_per_nanosecond, ticks):
    kernel = trials.checked(queue, "portable", np.dtype("float32"))
    ticks_per_nanosecond(ticks)
    start = time.perf_counter()
    assert 0 < trials.measure(queue, kernel, 128) < time.perf_counter() - start


def test_a_reports_times_lie_within_its_call(device, ticks_per_nanosecond):
    ticks_per_nanosecond(1e6)
    a = whole_numbers((200, 200))
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        scheduler.matmul(a, a + 1)
        assert launches(scheduler)
        assert 0 < scheduler.report.engines[0].compute_seconds < 2 * scheduler.report.seconds
