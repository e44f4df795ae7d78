"""Large results take the memory of one that was dropped, and never of one in use."""

import numpy as np
import pytest
from support import launches, whole_numbers

import hetmm


@pytest.fixture
def scheduler(device, monkeypatch):
    monkeypatch.setattr("hetmm.host.results._LEAST_BYTES", 1 << 16)
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        scheduler.warm()
        yield scheduler


def test_memory_is_used_again_only_when_no_view_of_it_is_left(scheduler):
    a, b = whole_numbers((300, 20)), whole_numbers((20, 300), seed=1)
    result = scheduler.matmul(a, b)
    address, survivors = result.ctypes.data, [result.T[5:], memoryview(result), result.view("i4")]
    del result
    while survivors:
        assert scheduler.matmul(a, -b).ctypes.data != address
        np.testing.assert_array_equal(survivors[0], (a @ b).T[5:])
        survivors.pop()
    result = scheduler.matmul(-a, b)
    assert result.ctypes.data == address
    assert launches(scheduler)
    scheduler.close()
    np.testing.assert_array_equal(result, -a @ b, strict=True)
    assert result.flags.c_contiguous
    assert result.flags.writeable


def test_a_result_too_large_for_memory_is_numpys_error(scheduler):
    a = np.broadcast_to(np.float32(1), (1 << 24, 1))
    with pytest.raises(MemoryError):
        scheduler.matmul(a, a.T)
