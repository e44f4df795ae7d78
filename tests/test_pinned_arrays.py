"""`hetmm.empty`: arrays that a device with its own memory copies with no staging."""

import gc

import numpy as np
import pyopencl as cl
import pytest
from routes import total
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl.transfers import Transfers
from hetmm.host.copier import Channel
from hetmm.planning import planner
from hetmm.planning.blocking import UPLOAD_BUFFERS


@pytest.fixture
def scheduler(discrete):
    with hetmm.Scheduler([discrete], use_cpu=False, recursion_point=50) as made:
        yield made


def pinned(values, scheduler):
    array = hetmm.empty(values.shape, values.dtype, scheduler=scheduler)
    array[...] = values
    return array


def staged(scheduler):
    assert launches(scheduler) > 0
    return total(scheduler, "packing_seconds") > 0


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "int8", "uint32", "int64"])
def test_nothing_is_staged_in_either_direction(scheduler, dtype):
    a, b, c = (pinned(whole_numbers((90, 90), dtype, seed), scheduler) for seed in range(3))
    assert (type(a), a.dtype, a.flags.c_contiguous) == (np.ndarray, dtype, True)
    for view in (lambda x: x), np.transpose, (lambda x: x[3:70, 11:78]), (lambda x: x[::2, :45]):
        expected = c.copy()
        view(expected)[...] = view(a) @ view(b)
        scheduler.matmul(view(a), view(b), view(c))
        assert np.array_equal(c, expected)
        assert not staged(scheduler)


def test_stacks_and_vectors_are_not_staged(scheduler):
    a, b, c = (pinned(whole_numbers((6, 20, 20), seed=seed), scheduler) for seed in range(3))
    for x, y, out in (a, b, c), (a[0], b[0, 0], c[0, 0]):
        assert np.array_equal(scheduler.matmul(x, y, out), x @ y)
        assert not staged(scheduler)


def test_what_cannot_be_copied_directly_is_staged(scheduler):
    a, b, c = (pinned(whole_numbers((60, 60), seed=seed), scheduler) for seed in range(3))
    for x, y, out in [
        (a.copy(), b, c),
        (a, b, c.copy()),
        (a[::-1], b, c),
        (a[:, ::2], b[::2], c),
        (a, b, c[:, ::-1]),
        (a, b.astype("float64"), c),
    ]:
        assert np.array_equal(scheduler.matmul(x, y, out), x @ y)
        assert staged(scheduler)
    expected = a @ b + c
    assert np.array_equal(scheduler.gemm(a, b, c, beta=1), expected)
    assert np.array_equal(scheduler.matmul(a.T, a, c), a.T @ a)


def test_the_guards_see_pinned_values(scheduler):
    a = pinned(np.ones((40, 40), "float32"), scheduler)
    a[39, 39] = np.inf
    assert np.isposinf(scheduler.matmul(a, np.ones_like(a))[39]).all()


@pytest.mark.parametrize("flushes", [False, True])
def test_the_host_reads_them_only_for_a_guard(discrete, pretend, monkeypatch, flushes):
    scans, scan = [], Channel.start_scan
    monkeypatch.setattr(Channel, "start_scan", lambda *x: scans.append(1) or scan(*x))
    pretend(discrete, flushes_subnormals=flushes)
    with hetmm.Scheduler([discrete], use_cpu=False, tensor_cores=False) as scheduler:
        a, b = (pinned(whole_numbers((90, 90), seed=seed), scheduler) for seed in range(2))
        assert np.array_equal(scheduler.matmul(a, b), a @ b)
        assert launches(scheduler)
        assert bool(scans) == flushes
        a[0] = np.finfo(a.dtype).max
        with hetmm.accelerate(scheduler), pytest.warns(RuntimeWarning, match="overflow|invalid"):
            a @ b


def test_only_a_product_that_needs_no_copying_is_planned_as_pinned(scheduler, monkeypatch):
    def suits(machine, problem):
        return problem.pinning == machine.accelerators[0].pinning

    planned, plan = [], planner.plan
    monkeypatch.setattr(planner, "plan", lambda *x: planned.append(suits(*x)) or plan(*x))
    a, b, c = (pinned(whole_numbers((60, 60), seed=seed), scheduler) for seed in range(3))
    for given, expected in ((a, b, c), True), ((a, b.copy(), c), False):
        planned.clear()
        assert np.array_equal(scheduler.matmul(*given), a @ b)
        assert set(planned) == {expected}


def test_another_device_stages_it(scheduler, pocl_pair, pretend):
    a = pinned(whole_numbers((30, 30)), scheduler)
    pretend(pocl_pair[1], shares_host_memory=False)
    with hetmm.Scheduler([pocl_pair[1]], use_cpu=False) as other:
        assert np.array_equal(other.matmul(a, a), a @ a)
        assert staged(other)


def test_a_view_outlives_its_array_and_the_scheduler(discrete):
    values = whole_numbers((64, 64))
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        view = pinned(values, scheduler)[:32, :32]
        scheduler.matmul(view, view)
    del scheduler
    gc.collect()
    assert np.array_equal(view, values[:32, :32])
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        out = hetmm.empty((32, 32), scheduler=scheduler)
        assert np.array_equal(scheduler.matmul(view, view, out), view @ view)
        assert not staged(scheduler)


def test_it_is_an_ordinary_array_where_pinning_gains_nothing(pocl_pair):
    for devices in [], pocl_pair:
        array = hetmm.empty(7, scheduler=hetmm.Scheduler(devices))
        assert (array.shape, array.dtype, array.flags.owndata) == ((7,), np.float32, True)


def test_it_is_an_ordinary_array_where_it_cannot_be_pinned(discrete, pretend):
    pretend(discrete, max_buffer_bytes=1 << 20)
    hetmm.configure(devices=[discrete])
    assert not hetmm.empty((4, 4)).flags.owndata
    for shape, dtype in ((0, 4), "float32"), (4, object), (1 << 20, "float32"):
        assert hetmm.empty(shape, dtype).flags.owndata


def test_bad_arguments(scheduler):
    with pytest.raises(ValueError, match="negative"):
        hetmm.empty(-1, scheduler=scheduler)
    with pytest.raises(TypeError, match="data type"):
        hetmm.empty(4, "float7", scheduler=scheduler)
    with pytest.raises(TypeError, match="must be a hetmm"):
        hetmm.empty(4, scheduler=0)


def test_the_read_of_a_pinned_result_awaits_its_kernel(scheduler, monkeypatch):
    """OpenCL promises that one queue sees another's writes only through an event."""

    def launch(*arguments, **options):
        kernels.append(real_launch(*arguments, **options))
        return kernels[-1]

    def copy(queue, target, source, **options):
        if isinstance(target, np.ndarray) and np.shares_memory(target, c):
            awaited.append(any(event in kernels for event in options["wait_for"]))
        return real_copy(queue, target, source, **options)

    a, kernels, awaited = whole_numbers((90, 90)), [], []
    c, real_launch, real_copy = pinned(a, scheduler), cl.enqueue_nd_range_kernel, cl.enqueue_copy
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", launch)
    monkeypatch.setattr(cl, "enqueue_copy", copy)
    assert np.array_equal(scheduler.matmul(a, -a, c), a @ -a)
    assert launches(scheduler)
    assert awaited == [True] * 4


def test_blocks_take_the_upload_buffers_in_turn(scheduler, monkeypatch):
    """One that took the last block's buffer would leave the link idle while that is prepared."""
    taken, send = [], Transfers.send
    monkeypatch.setattr(Transfers, "send", lambda *x: taken.append(x[2]) or send(*x))
    a, b = whole_numbers((2, 200, 50))
    assert np.array_equal(scheduler.matmul(a, b.T), a @ b.T)
    assert len(set(taken)) == UPLOAD_BUFFERS
    assert taken[UPLOAD_BUFFERS:] == taken[:-UPLOAD_BUFFERS]
