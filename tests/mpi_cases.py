"""What each rank runs for test_mpi.py: `python -m mpi4py mpi_cases.py FOLDER DEVICES CASE...`.

Starting a job costs far more than a case, so a job runs many. A failed assertion aborts it.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support import Fragile, launches, whole_numbers
from threadpoolctl import ThreadpoolController

import hetmm
import hetmm.mpi
from hetmm.mpi import exchange, node, steps
from hetmm.scheduler import session_of

NUMPYS_BLAS = ThreadpoolController().select(user_api="blas")  # numba may load SciPy's later
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST = RANK == SIZE - 1
FOLDER = Path(sys.argv[1])
DEVICES = json.loads(sys.argv[2])


def new_scheduler(kind=hetmm.Scheduler, **options):
    return kind(devices=DEVICES, use_cpu=not DEVICES, **options)


SCHEDULER = new_scheduler()


def cut(length, pieces, index, seed):
    """One of several random slices, which are often empty."""
    inner = np.random.default_rng(seed).integers(-length // 4, length * 5 // 4 + 1, pieces - 1)
    edges = [0, *np.sort(inner).clip(0, length), length]
    return slice(edges[index], edges[index + 1])


def even(length):
    return hetmm.mpi.row_range(length)


def check(c, expected, scheduler=SCHEDULER):
    np.testing.assert_array_equal(c, expected, strict=True)
    if DEVICES and c.dtype.kind in "fc" and c.any():
        assert launches(scheduler) > 0


def multiply_and_check(a, b, a_rows=None, b_rows=None, scheduler=SCHEDULER):
    a_rows, b_rows = a_rows or even(len(a)), b_rows or even(len(b))
    c = hetmm.mpi.matmul(a[a_rows], b[b_rows], scheduler=scheduler)
    check(c, (a @ b)[a_rows], scheduler)


def operands(m, n, k, dtype="float32"):
    return whole_numbers((m, k), dtype, seed=1), whole_numbers((k, n), dtype, seed=2)


def small_blocks(size_bytes):
    return mock.patch.object(steps, "BLOCK_BYTES", size_bytes)


def grids():
    for rows in (rows for rows in range(1, SIZE + 1) if SIZE % rows == 0):
        grid = WORLD.Create_cart((rows, SIZE // rows))
        yield grid
        grid.Free()


def summa_and_check(a, b, grid, seed):
    (m, k), n, (down, across), (i, j) = a.shape, b.shape[1], grid.dims, grid.coords
    rows, columns = cut(m, down, i, seed), cut(n, across, j, seed + 1)
    a_block, b_block = a[rows, cut(k, across, j, seed + 2)], b[cut(k, down, i, seed + 3), columns]
    check(hetmm.mpi.summa(a_block, b_block, grid, SCHEDULER), (a @ b)[rows, columns])


def uneven_rows():
    shapes = [(67, 130, 45), (1, 1, 1), (2, 3, 301), (90, 2, 2), (5, 4, 0), (0, 4, 5), (4, 0, 5)]
    for seed, (m, n, k) in enumerate(shapes):
        multiply_and_check(
            *operands(m, n, k), cut(m, SIZE, RANK, seed), cut(k, SIZE, RANK, seed + 9)
        )
    all_of_a, all_of_b = slice(33 * (RANK == 0)), slice(35 * LAST)
    multiply_and_check(*operands(33, 34, 35), all_of_a, all_of_b)
    with small_blocks(2000):
        multiply_and_check(*operands(20, 23, 150))


def block_grids():
    for grid in grids():
        for seed, (m, n, k) in enumerate([(67, 70, 45), (1, 1, 1), (40, 31, 90), (5, 4, 0)]):
            summa_and_check(*operands(m, n, k), grid, seed)


def types_and_layouts():
    for dtype in ("float64", "complex64", "int8", "bool", ">f4"):
        multiply_and_check(*operands(9, 3, 200, dtype))
    a, b = operands(21, 22, 23)
    multiply_and_check(a.astype("int16"), np.asfortranarray(b)[::-1])
    multiply_and_check(np.array([[2**53 + 1, 2]]), np.array([[1], [1]]))
    # Summed in float16, each panel's ones would be lost beside the first entry.
    halves = np.array([[4096] + [1 / 8] * 32] * SIZE, "float16")
    multiply_and_check(halves, np.ones((33, 1), "float16"))
    # A rank with no rows need not know the type.
    a_rows, b_rows = (a, b) if LAST else (np.empty((0, 23)), np.empty((0, 22)))
    check(hetmm.mpi.matmul(a_rows, b_rows, scheduler=SCHEDULER), (a @ b)[: 21 * LAST])


def messages_past_the_limit():
    sizes = []

    class Watched(MPI.Intracomm):
        def Ibcast(self, buffer, root):
            sizes.append(buffer.nbytes)
            return super().Ibcast(buffer, root)

    a, b = np.ones((37, 41)), np.ones((41, 43))
    with mock.patch.object(exchange, "MESSAGE_BYTES", 500):
        c = hetmm.mpi.matmul(a[even(37)], b[even(41)], Watched(WORLD), SCHEDULER)
        check(c, np.full((37, 43), 41.0)[even(37)])
        assert max(sizes, default=500) == 500
        assert sum(sizes) == b.nbytes * (SIZE > 1)
        for grid in grids():
            summa_and_check(*operands(67, 70, 45), grid, seed=3)


def rows_by_weight():
    shares = WORLD.allgather(hetmm.mpi.row_range(10))
    assert [row for share in shares for row in range(10)[share]] == list(range(10))
    assert {share.stop - share.start for share in shares} <= {10 // SIZE, -(-10 // SIZE)}
    mine = hetmm.mpi.row_range(100 * sum(range(1, SIZE + 1)), weight=RANK + 1)
    assert mine.stop - mine.start == 100 * (RANK + 1)
    mine = hetmm.mpi.row_range(7, weight=0.1 * LAST)
    assert mine == slice(0, 7 * LAST)
    for error, rows, weight in [(ValueError, -1, 1), (TypeError, 2.5, 1), (ValueError, 4, np.nan)]:
        with pytest.raises(error, match="must be"):
            hetmm.mpi.row_range(*((rows, None, weight) if LAST else (4,)))
    with pytest.raises(ValueError, match="above 0"):
        hetmm.mpi.row_range(4, weight=0)


def bad_arguments_on_one_rank():
    a, b = np.ones((2, 3 * SIZE)), np.ones((3, 5))
    wrong = [
        (ValueError, "line up|cannot multiply", (a[:, 1:], b)),
        (ValueError, "cannot multiply", (a, b[1:])),
        (ValueError, "2-D", (a, b[0])),
        (TypeError, "numbers", (a.astype(object), b)),
        (TypeError, "Scheduler", (a, b, None, "gpu")),
    ]
    if SIZE > 1:
        wrong += [(ValueError, "line up", (a, b[:, 1:])), (TypeError, "one type", (a, b + 1j))]
    odd_one = RANK == 1 or SIZE == 1
    for error, cause, arguments in wrong:
        with pytest.raises(error, match=cause):
            hetmm.mpi.matmul(*(arguments if odd_one else (a, b, None, SCHEDULER)))
    with pytest.raises(TypeError, match="Cartcomm"):
        hetmm.mpi.summa(a, b, WORLD)
    with pytest.raises(ValueError, match="2 dimensions"):
        hetmm.mpi.summa(a, b, WORLD.Create_cart((SIZE,)))
    with pytest.raises(ValueError, match="null"):
        hetmm.mpi.matmul(a, b, MPI.Intracomm())
    multiply_and_check(*operands(8, 9, 10))


def failures_on_one_rank():
    a, b = (x[even(40)] for x in operands(40, 40, 40))

    def failing(step, fail):
        class Failing(hetmm.Scheduler):
            calls = 0

            def gemm(self, *arguments, **options):
                self.calls += 1
                if LAST and self.calls == (step if SIZE > 1 else 1):
                    fail()
                return super().gemm(*arguments, **options)

        return new_scheduler(Failing)

    class Unreadable:
        shape, dtype = b.shape, b.dtype

        def __getitem__(self, _):
            raise OSError("the disk is gone")

    for step, error, fail in [
        (1, hetmm.DeviceError, mock.Mock(side_effect=hetmm.DeviceError("lost"))),
        (4, MemoryError, mock.Mock(side_effect=MemoryError)),
        (2, KeyboardInterrupt, lambda: signal.raise_signal(signal.SIGINT)),
    ]:
        with failing(step, fail) as scheduler, pytest.raises(error) as raised:
            hetmm.mpi.matmul(a, b, scheduler=scheduler)
        assert LAST or f"on rank {SIZE - 1}" in str(raised.value)
    with pytest.raises(OSError, match="the disk is gone"):
        hetmm.mpi.matmul(a, Unreadable() if LAST else b, scheduler=SCHEDULER)
    multiply_and_check(*operands(8, 9, 10))


def interrupts_at_every_call_of_mpi():
    """Either all ranks raise, or it came after their last word. They stay in step."""
    a, b = operands(8, 9, 10)
    parts, handler = (a[even(8)], b[even(10)]), signal.getsignal(signal.SIGINT)

    class Interrupting(MPI.Intracomm):
        pass

    def interrupting(name):
        def method(self, *arguments, **options):
            result = getattr(MPI.Intracomm, name)(self, *arguments, **options)
            calls.append(name)
            if LAST and len(calls) == stop:
                signal.raise_signal(signal.SIGINT)
            return result

        return method

    for name in "allgather", "allreduce", "Ibcast", "Iallreduce":
        setattr(Interrupting, name, interrupting(name))
    comm = Interrupting(WORLD)
    for call in (
        lambda: hetmm.mpi.matmul(*parts, comm, SCHEDULER),
        lambda: hetmm.mpi.row_range(8, comm),
    ):
        outcomes = []
        for stop in itertools.count(1):
            calls, raised = [], False
            try:
                with mock.patch.object(MPI, "Query_thread", return_value=MPI.THREAD_FUNNELED):
                    call()
            except KeyboardInterrupt:
                raised = True
            outcomes.append(sum(WORLD.allgather(raised)))
            if len(calls) < stop:
                break
        assert outcomes == [SIZE] * (stop - 2) + [1, 0]
    assert signal.getsignal(signal.SIGINT) is handler
    multiply_and_check(a, b)


def an_interrupt_after_the_last_word():
    """Nothing catches it, and the other ranks go on to wait for this one."""
    counted = itertools.count(1)

    class Interrupting(MPI.Intracomm):
        def allreduce(self, *arguments):
            result = super().allreduce(*arguments)
            if LAST and next(counted) == 2:
                signal.raise_signal(signal.SIGINT)
            return result

    hetmm.mpi.row_range(8, Interrupting(WORLD))


def one_thread_at_a_time_is_in_mpi():
    """At THREAD_SERIALIZED, whether the callers are hetmm's or the program's."""
    inside, clashes, complete = set(), [], exchange.Prefetcher._complete

    def lingering(prefetcher, requests):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        complete(prefetcher, requests)
        inside.clear()

    def call_mpi(*_):
        time.sleep(0.005)
        clashes.extend(inside - {threading.get_ident()})

    class Watched(MPI.Intracomm):
        @property
        def rank(self):
            call_mpi()
            return self.Get_rank()

    class Parallel(Fragile):
        def __getitem__(self, box):
            call_mpi()
            return self.values[box]

    a, b = operands(8, 9, 10)
    a_rows, b_rows = a[even(8)], b[even(10)]
    with (
        mock.patch.object(MPI, "Query_thread", return_value=MPI.THREAD_SERIALIZED),
        mock.patch.object(MPI, "COMM_SELF", Watched(MPI.COMM_SELF)),
        mock.patch.object(exchange.Prefetcher, "_complete", lingering),
    ):
        for left, scheduler in [
            (a_rows, SCHEDULER),
            (Parallel(a_rows), SCHEDULER),
            (a_rows, new_scheduler(progress=call_mpi)),
        ]:
            check(hetmm.mpi.matmul(left, b_rows, Watched(WORLD), scheduler), a_rows @ b, scheduler)
            assert not clashes


def panels_arrive_during_the_multiply():
    """The first multiply does not end until the second panel, a large one, has arrived."""
    arrived, complete = threading.Semaphore(0), exchange.Prefetcher._complete

    def announcing(prefetcher, requests):
        complete(prefetcher, requests)
        arrived.release()

    class Stalling(hetmm.Scheduler):
        stalled = False

        def gemm(self, *arguments, **options):
            if not self.stalled:
                self.stalled = True
                assert all(arrived.acquire(timeout=30) for _ in range(2))
            return super().gemm(*arguments, **options)

    with mock.patch.object(exchange.Prefetcher, "_complete", announcing):
        scheduler = new_scheduler(Stalling)
        multiply_and_check(*operands(8, 1024, 1024), scheduler=scheduler)


def stores_are_read_one_at_a_time():
    """The last rank has arrays, so it packs ahead while the others do not."""
    a, b = operands(8, 1024, 1024)
    parts = a[even(len(a))], b[even(len(b))]
    c = hetmm.mpi.matmul(*(parts if LAST else map(Fragile, parts)), scheduler=SCHEDULER)
    check(c, parts[0] @ b)


def memory_is_a_few_panels():
    for k in (1 << 15, 1 << 18):
        a, b = np.ones((4, k), "float32"), np.ones((k // SIZE + k % SIZE * LAST, 32), "float32")
        with small_blocks(1 << 20):
            tracemalloc.start()
            c = hetmm.mpi.matmul(a, b, scheduler=SCHEDULER)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert (c == k).all()
        assert peak_bytes < 3 << 20


def a_goes_up_once():
    for n in (512, 700):
        a, b = operands(300 * SIZE, n, 256)
        a_rows, b_rows = a[even(len(a))], b[even(len(b))]
        multiply_and_check(a, b)
        [engine] = SCHEDULER.report.engines
        assert engine.bytes_to_device == a_rows.nbytes + b.nbytes
        assert engine.flops == 2 * a_rows.size * n
    with SCHEDULER.keep(a_rows) as kept:
        for _ in range(2):
            check(hetmm.mpi.matmul(kept, b_rows, scheduler=SCHEDULER), a_rows @ b)
        assert SCHEDULER.report.engines[0].bytes_to_device == b.nbytes


def ranks_divide_the_node():
    threads = []

    class Watching(hetmm.Scheduler):
        def gemm(self, *arguments, **options):
            threads.extend(pool["num_threads"] for pool in NUMPYS_BLAS.info())
            return super().gemm(*arguments, **options)

    before, scheduler = NUMPYS_BLAS.info(), new_scheduler(Watching)
    multiply_and_check(*operands(8, 9, 10), scheduler=scheduler)
    machine, cores = (
        session_of(scheduler).inventory.machine,
        max(1, len(os.sched_getaffinity(0)) // SIZE),
    )
    assert max(threads) <= machine.host.cores == cores
    assert NUMPYS_BLAS.info() == before
    if DEVICES:
        mine = [device.index for device in session_of(scheduler).inventory.devices.values()]
        taken = [index for hand in WORLD.allgather(mine) for index in hand]
        assert set(taken) == set(DEVICES)
        assert len(taken) == max(SIZE, len(DEVICES))
        whole_bytes = hetmm.devices()[mine[0]].memory_bytes
        assert machine.accelerators[0].profile.memory_bytes == whole_bytes // taken.count(mine[0])


def allotments():
    """For machines that are not at hand."""

    def allot(*claims):
        shares = (node.allot(claims, rank) for rank in range(len(claims)))
        return [(x.cores, x.devices, [x.engines[index] for index in x.devices]) for x in shares]

    cores, pair = frozenset(range(16)), (0, 1)
    here, there = node.Claim("here", cores, pair), node.Claim("there", cores, pair)
    assert allot(here, there, here) == [(8, (0,), [1]), (16, pair, [1, 1]), (8, (1,), [1])]
    assert allot(here, here, here) == [(5, (0,), [2]), (5, (1,), [1]), (5, (0,), [2])]
    assert allot(here, node.Claim("here", cores, (1,))) == [(8, pair, [1, 2]), (8, (1,), [2])]
    bound = [node.Claim("here", frozenset({i, i + 2}), (0,), (str(i),)) for i in pair]
    assert allot(*bound) == [(2, (0,), [1])] * 2


def a_trace_for_each_rank():
    with new_scheduler(trace=FOLDER / "run.json") as scheduler:
        for _ in range(2):
            multiply_and_check(*operands(40, 40, 40), scheduler=scheduler)
    events = json.loads((FOLDER / f"run.rank{RANK}.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert {"exchange", "wait", "multiply"} <= set(names)
    assert names.count("distributed product") == 2
    assert not (FOLDER / "run.json").exists()


def other_communicators():
    half = WORLD.Split(RANK % 2)
    a, b = operands(10 + RANK % 2, 11, 12)
    a_rows, b_rows = (x[hetmm.mpi.row_range(len(x), half)] for x in (a, b))
    np.testing.assert_array_equal(hetmm.mpi.matmul(a_rows, b_rows, half), a_rows @ b)
    with mock.patch.object(MPI, "Query_thread", return_value=MPI.THREAD_FUNNELED):
        multiply_and_check(a[:10], b)


def the_device_is_a_gpu():
    assert hetmm.devices()[DEVICES[0]].kind == "gpu"


def a_large_product():
    multiply_and_check(*operands(3001, 4100, 2050))
    assert all(WORLD.allgather(launches(SCHEDULER)))


if __name__ == "__main__":
    for case in sys.argv[3:]:
        globals()[case]()
        WORLD.Barrier()
        if RANK == 0:
            print(case, flush=True)
