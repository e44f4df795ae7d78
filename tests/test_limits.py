"""The largest plans, and products of so many tiles that listing them would exhaust the memory."""

import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import Script

import hetmm
from hetmm.planning.shapes import divide_under, halves
from hetmm.planning.spans import Spans


@pytest.mark.parametrize(
    "options",
    [
        {"profile": "a8-3850"},
        {"profile": "a8-3850", "recursion_point": 1},
        {"profile": "nvidia-h200"},
        {"profile": "nvidia-h200", "memory_limit": 65536, "use_cpu": False},
        {"profile": "nvidia-h200", "winograd": "auto"},
        {"devices": []},
    ],
)
def test_the_largest_plan_takes_little_memory(options):
    scheduler = hetmm.Scheduler(**options)
    scheduler.plan(9, 9, 9)
    tracemalloc.start()
    try:
        text = str(scheduler.plan(10**12, 10**12, 10**12 - 1))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert f"{10**12} × {10**12} × {10**12 - 1}" in text


@pytest.mark.parametrize("sizes", [(10**12 + 1, 1, 1), (1, 1, 10**400), (10**30,) * 3])
def test_a_longer_dimension_is_refused(sizes):
    with pytest.raises(ValueError, match=r"longer than 1e\+12"):
        hetmm.plan(*sizes)


def test_too_many_leaves_to_list():
    plan = hetmm.Scheduler(profile="a8-3850").plan(10**6, 10**6, 10**6)
    with pytest.raises(ValueError, match="at most 1000000 can be listed"):
        _ = plan.leaves


@given(st.integers(1, 3000), st.integers(0, 13), st.integers(1, 700))
def test_spans_are_those_that_cutting_would_list(length, halvings, limit):
    spans, listed = Spans(length), [range(length)]
    for _ in range(halvings):
        spans, listed = spans.halved(), [x for span in listed for x in halves(span) if x]
    divided = Spans.under(length, limit), list(divide_under(range(length), limit))
    for lazy, eager in (spans, listed), divided:
        assert list(lazy) == eager
        assert list(lazy.lengths().elements()) == sorted(map(len, eager), reverse=True)
        box = range(length // 3, length // 2 + 1)
        touching = [x for x in eager if x.start < box.stop and box.start < x.stop]
        assert list(lazy.touching(box)) == touching


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps allocations")
def test_ten_million_tiles_begin_under_a_cap_on_memory(device):
    Script(f"""
        import re, resource

        class Begun(Exception):
            pass

        class Result:
            def __init__(self, n):
                self.shape, self.dtype = (n, n), ONES.dtype

            def __setitem__(self, where, block):
                assert (block == 64).all()
                raise Begun

        def begin(n):
            a, b = (np.broadcast_to(np.float32(x), (n, 32)) for x in (1, 2))
            try:
                scheduler.matmul(a, b.T, Result(n))
            except Begun:
                return [engine.kind for engine in scheduler.report.engines]

        scheduler = hetmm.Scheduler([{device}], use_cpu=False, memory_limit=65536)
        assert begin(10_000) == ["opencl"]
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20),) * 2)
        assert begin(100_000) == begin(10**9) == ["opencl"]
    """).assert_succeeds()
