"""A block that several devices need is packed once, and no engine depends on another for it."""

import itertools
import threading
import warnings

import numpy as np
import pyopencl as cl
import pytest
import stand_ins
from faults import Saboteur, watch_buffers
from routes import total
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl import discovery, pinned
from hetmm.engines.opencl.sharing import SharedStaging
from hetmm.host import processor
from hetmm.host.copier import Helpers
from hetmm.planning import cost

N = 256
A, B = whole_numbers((N, N)), whole_numbers((N, N), seed=1)
OPERAND_BYTES = A.nbytes + B.nbytes


def sharing(devices, **options):
    options = {"use_cpu": False, "k1": 0, "recursion_point": 64, "deterministic": True} | options
    return hetmm.Scheduler(devices, **options)


def assert_all_worked(scheduler, count):
    assert [engine.launches > 0 for engine in scheduler.report.engines] == [True] * count


@pytest.fixture
def cards(pocl_pair, pretend, chunks_of):
    """`cards(platform)` gives two devices, each with its own context and memory."""

    def of(platform):
        for index in pocl_pair:
            pretend(index, shares_host_memory=False, platform=platform)
        chunks_of(128 << 10)
        return pocl_pair

    return of


@pytest.fixture
def no_helpers(monkeypatch):
    """A chunk stays unpacked until an engine's own thread comes to it."""
    monkeypatch.setattr(processor, "cores", lambda: 1)


@pytest.fixture
def pinned_bytes(monkeypatch):
    """The size of each allocation of pinned memory."""
    allocate, sizes = pinned.allocate, []
    monkeypatch.setattr(pinned, "allocate", lambda x, size: sizes.append(size) or allocate(x, size))
    return sizes


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_each_block_is_packed_once(discrete, count, deterministic):
    with sharing([discrete] * count, deterministic=deterministic) as scheduler:
        for a in A, A + 1, np.asfortranarray(A), A[::-1, ::-1]:
            assert np.array_equal(scheduler.matmul(a, B), a @ B)
            assert_all_worked(scheduler, count)
            assert total(scheduler, "bytes_packed") == OPERAND_BYTES
            assert total(scheduler, "bytes_to_device") > OPERAND_BYTES


def test_an_operand_that_changes_between_calls_is_packed_anew(discrete):
    a = A.copy()
    with sharing([discrete] * 4) as scheduler:
        for _ in range(3):
            a += 1
            assert np.array_equal(scheduler.matmul(a, B), a @ B)
            assert_all_worked(scheduler, 4)


def test_other_kinds_of_product(discrete):
    stack, wide = whole_numbers((8, N, N), seed=2), whole_numbers((N, N), "complex64")
    with sharing([discrete] * 4) as scheduler:
        for a, b in (A.T, A), (A, A), (A, stack), (stack, stack[::-1]), (wide, wide.conj()):
            assert np.array_equal(scheduler.matmul(a, b), a @ b)
            assert_all_worked(scheduler, 4)
            assert total(scheduler, "bytes_packed") <= a.nbytes + b.nbytes
        with scheduler.keep(A) as left, scheduler.keep(B.T) as right:
            assert np.array_equal(scheduler.matmul(left, B), A @ B)
            assert np.array_equal(scheduler.matmul(right, B), B.T @ B)


@pytest.mark.usefixtures("no_helpers")
def test_every_engines_guard_sees_a_shared_block(cards, pretend, monkeypatch):
    """The refusal has each engine load blocks again, ahead of those that it has begun to pack."""
    stand_ins.install(monkeypatch)
    pretend(index := cards("PoCL")[0], kernels=stand_ins.KERNELS)
    a, b = A.copy(), B + 4
    a[::64, 70] = np.inf
    with sharing([index] * 4) as scheduler:
        assert np.array_equal(scheduler.matmul(a, b), a @ b)
        assert_all_worked(scheduler, 4)
        assert all("+" in engine.kernel for engine in scheduler.report.engines)
        assert total(scheduler, "bytes_packed") == OPERAND_BYTES


@pytest.mark.parametrize(("platform", "shared"), [("NVIDIA CUDA", True), ("another", False)])
def test_two_devices_share_only_where_the_driver_pins_for_both(cards, platform, shared):
    with sharing(cards(platform)) as scheduler:
        assert np.array_equal(scheduler.matmul(A, B), A @ B)
        assert_all_worked(scheduler, 2)
        assert total(scheduler, "bytes_packed") == (1 if shared else 1.5) * OPERAND_BYTES

        a, b = (hetmm.empty((N, N), scheduler=scheduler) for _ in range(2))
        a[...], b[...] = A, B
        assert np.array_equal(scheduler.matmul(a, b), A @ B)
        first, second = scheduler.report.engines
        assert first.bytes_packed == 0
        assert second.bytes_packed == (0 if shared else second.bytes_to_device)


def test_pinned_memory_is_bounded_and_let_go(discrete, chunks_of, pinned_bytes, monkeypatch):
    chunks_of(16 << 10)
    alive = watch_buffers(monkeypatch)
    with sharing([discrete] * 2) as scheduler:
        for _ in range(3):
            assert np.array_equal(scheduler.matmul(A, B), A @ B)
            assert_all_worked(scheduler, 2)
    rings = cost.UPLOAD_RING_BYTES + cost.DOWNLOAD_RING_BYTES
    assert sum(pinned_bytes) <= 2 * (cost.SHARED_SEGMENTS * cost.UPLOAD_RING_BYTES + rings)
    assert not alive


def test_small_products_reuse_one_segment(discrete, chunks_of, pinned_bytes):
    chunks_of(1 << 20)
    with sharing([discrete] * 2) as scheduler:
        for _ in range(8):
            scheduler.matmul(A, B)
            assert_all_worked(scheduler, 2)
    assert pinned_bytes.count(cost.UPLOAD_RING_BYTES) == 1


@pytest.mark.usefixtures("no_helpers")
@pytest.mark.parametrize("chunk_bytes", [128 << 10, 8 << 10])
def test_a_stalled_engine_holds_up_no_other(discrete, chunks_of, monkeypatch, chunk_bytes):
    """It stalls with chunks half packed, until the other has uploaded all that it needs."""
    chunks_of(chunk_bytes)
    copy, threads, sent, done = cl.enqueue_copy, [], [], threading.Event()

    def stalling_copy(queue, target, source, **options):
        if isinstance(source, np.ndarray):
            threads.append(threading.get_ident())
            if threads[0] == threading.get_ident():
                assert done.wait(60)
            else:
                sent.append(source.nbytes)
                if sum(sent) == 0.75 * OPERAND_BYTES:
                    done.set()
        return copy(queue, target, source, **options)

    with sharing([discrete] * 2) as scheduler:
        scheduler.matmul(B, A)
        monkeypatch.setattr(cl, "enqueue_copy", stalling_copy)
        assert np.array_equal(scheduler.matmul(A, B), A @ B)
        assert_all_worked(scheduler, 2)
        fits = 2 * cost.SHARED_SEGMENTS * cost.UPLOAD_RING_BYTES >= OPERAND_BYTES
        assert (total(scheduler, "bytes_packed") == OPERAND_BYTES) == fits


@pytest.mark.usefixtures("no_helpers")
@pytest.mark.parametrize("step", ["upload", "prepare", "status", "download", "wait"])
def test_the_others_finish_what_a_failed_engine_began(discrete, monkeypatch, step):
    saboteur = Saboteur(monkeypatch)
    for turn, deterministic in itertools.product((0, 3, 9), (True, False)):
        with sharing([discrete] * 3, deterministic=deterministic) as scheduler:
            scheduler.matmul(B, A)
            saboteur.arm(step, [turn])
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                assert np.array_equal(scheduler.gemm(A, B, B.copy(), beta=1), A @ B + B)
            assert saboteur.strikes == 1
            assert [each.category for each in warned] == [hetmm.DeviceWarning]
            assert np.array_equal(scheduler.matmul(-A, B), -A @ B)
            assert_all_worked(scheduler, 2)
            assert total(scheduler, "bytes_packed") == OPERAND_BYTES


def test_an_interrupted_product_leaves_nothing_for_the_next(discrete):
    def interrupt(done, _total):
        if armed and done:
            raise armed.pop()

    a, armed = A.copy(), []
    with sharing([discrete] * 4, progress=interrupt) as scheduler:
        for _ in range(3):
            armed.append(KeyboardInterrupt())
            with pytest.raises(KeyboardInterrupt):
                scheduler.matmul(a, B)
            a += 1
            assert np.array_equal(scheduler.matmul(a, B), a @ B)
            assert_all_worked(scheduler, 4)


def test_engines_use_their_own_rings_if_no_more_can_be_pinned(discrete, chunks_of, monkeypatch):
    def allocate(context, size_bytes):
        if size_bytes == cost.UPLOAD_RING_BYTES:
            raise cl.MemoryError("no more")
        return real_allocate(context, size_bytes)

    chunks_of(1 << 20)
    real_allocate = pinned.allocate
    monkeypatch.setattr(pinned, "allocate", allocate)
    with sharing([discrete] * 2) as scheduler:
        assert np.array_equal(scheduler.matmul(A, B), A @ B)
        assert_all_worked(scheduler, 2)
        assert total(scheduler, "bytes_packed") == total(scheduler, "bytes_to_device")


def test_memory_is_not_reused_while_a_copy_or_an_upload_holds_it(discrete):
    context, job = discovery.context(hetmm.devices()[discrete]), object()
    staging, piece = SharedStaging(context), np.ones((1, 1, cost.UPLOAD_RING_BYTES // 4), "float32")

    def take(key):
        return staging.take(job, key, piece, piece.dtype, engines=1)

    held = [take(key) for key in range(cost.SHARED_SEGMENTS)]
    assert take("more") is None
    helpers, queue = Helpers(cores=1, engines=1), cl.CommandQueue(context)
    (channel, _), (chunk, staged) = helpers.channels(0), held.pop()
    assert chunk.start_packing(channel, staged, piece)
    del staged
    assert take("more") is None

    assert chunk.extent().largest == 1
    found, staged = take(cost.SHARED_SEGMENTS - 1)
    assert found is chunk
    assert not found.start_packing(channel, staged, piece)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, piece.nbytes)
    event = cl.enqueue_copy(queue, buffer, staged, is_blocking=False)
    del staged
    assert take("more") is None
    event.wait()
    assert take("more") is not None
    helpers.close()


def test_one_engine_packs_what_it_uploads(each_link):
    a, b = A[:64, :64].copy(), B[:64, :64].copy()
    with hetmm.Scheduler([each_link], use_cpu=False) as scheduler:
        for _ in range(4):  # the last are direct calls
            scheduler.matmul(a, b)
            assert launches(scheduler) > 0
            assert total(scheduler, "bytes_packed") == a.nbytes + b.nbytes


def test_a_pinned_operand_is_not_counted_even_in_later_calls(discrete):
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        a, b = hetmm.empty((64, 64), scheduler=scheduler), B[:64, :64].copy()
        a[...] = 1
        for left, expected in 4 * [(a, b.nbytes)] + 4 * [(a.copy(), 2 * b.nbytes)]:
            scheduler.matmul(left, b)
            assert launches(scheduler) > 0
            assert total(scheduler, "bytes_packed") == expected


def test_blas_packs_only_what_it_cannot_read():
    with hetmm.Scheduler([], k0=0) as scheduler:
        for a, expected in (A, 0), (A[::-1, ::-1], A.nbytes):
            assert np.array_equal(scheduler.matmul(a, B), a @ B)
            assert total(scheduler, "bytes_packed") == expected
