"""Large results take the memory of one that was dropped, and never of one in use."""

import mmap
import runpy
import weakref

import numpy as np
import pytest
from support import launches, whole_numbers

import hetmm
from hetmm.host import results


@pytest.fixture
def scheduler(device, monkeypatch):
    monkeypatch.setattr("hetmm.host.results._LEAST_BYTES", 1 << 16)
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        scheduler.warm()
        yield scheduler


def region_of(result):
    """An address would prove nothing, since the system gives out a freed one again."""
    return result.base.base.obj


def test_memory_is_used_again_only_when_no_view_of_it_is_left(scheduler):
    a, b = whole_numbers((300, 20)), whole_numbers((20, 300), seed=1)
    result = scheduler.matmul(a, b)
    region = weakref.ref(region_of(result))
    survivors = [result.T[5:], memoryview(result), result.view("i4")]
    del result
    while survivors:
        assert region_of(scheduler.matmul(a, -b)) is not region()
        np.testing.assert_array_equal(survivors[0], (a @ b).T[5:])
        survivors.pop()
    result = scheduler.matmul(-a, b)
    assert region_of(result) is region()
    assert launches(scheduler)
    scheduler.close()
    np.testing.assert_array_equal(result, -a @ b, strict=True)
    assert result.flags.c_contiguous
    assert result.flags.writeable


def test_memory_is_used_again_by_a_python_that_lacks_the_constant(monkeypatch):
    monkeypatch.delattr(mmap, "MADV_FREE", raising=False)
    memory, form = runpy.run_path(results.__file__)["ResultMemory"](), ((1 << 25,), np.dtype("u1"))
    region = weakref.ref(region_of(memory.empty(*form)))
    assert region_of(memory.empty(*form)) is region()


def test_two_results_do_not_overlap(scheduler, monkeypatch, tmp_path):
    a = whole_numbers((300, 300))
    first, second = scheduler.matmul(a, np.eye(300, dtype="float32")), scheduler.matmul(a, a)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    np.testing.assert_array_equal(scheduler.gemm(first, -a, second), a @ -a)
    np.testing.assert_array_equal(scheduler.gemm(first, a, first), a @ a)


def test_a_result_too_large_for_memory_is_numpys_error(scheduler):
    a = np.broadcast_to(np.float32(1), (1 << 24, 1))
    with pytest.raises(MemoryError):
        scheduler.matmul(a, a.T)
