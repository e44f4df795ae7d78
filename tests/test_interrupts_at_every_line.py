"""Ctrl-C at each line that the caller's thread runs, in turn, with four threads copying."""

import dis
import gc
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from support import PATIENCE_SECONDS, assert_all_end, launches, whole_numbers

import hetmm
from hetmm.batch import Batch
from hetmm.engines.opencl.kernels import trials
from hetmm.host import copier, processor
from hetmm.host.threads import Workers

VISITS = (1, 4)
"""A line is struck the first time that a call runs it, and again with more work under way."""
PURE = ("hetmm.planning", "hetmm.profiles")
"""These make values, and share nothing that an interrupt could leave half changed."""

ENGINES = tuple(f"hetmm.runtime.{x}" for x in ("engines", "turns", "copying", "roster", "starting"))

WATCHED = {"progress": lambda done, total: None}
"""It keeps a product off the direct path."""

pytestmark = pytest.mark.filterwarnings("error::hetmm.DeviceWarning")


@pytest.fixture(autouse=True)
def _five_cores(monkeypatch):
    monkeypatch.setattr(processor, "cores", lambda: 5)
    monkeypatch.setattr(copier, "_POLLS_BEFORE_SLEEP", 0)  # there may be fewer cores than that


@pytest.fixture
def elsewhere():
    """Calls on another thread, which would wait for ever on a lock that this one has kept."""
    workers = Workers(1, "another caller")

    def call(function):
        pending = workers.submit(function)
        assert pending.wait(PATIENCE_SECONDS), "the next call hangs"
        return pending.result()

    return call


class Sweep:
    """Interrupts each call at the first line that it has yet to strike."""

    def __init__(self, modules, visits=VISITS):
        self.struck, self._modules, self._wanted = set(), modules, visits

    def interrupts(self, function, *arguments):
        """False once a call runs to its end."""
        count, tracer, self._visits = len(self.struck), sys.gettrace(), Counter()
        sys.settrace(self._trace)
        try:
            function(*arguments)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        assert len(self.struck) == count, "the interrupt was lost"
        return False

    def reached(self, module):
        return any(name == f"hetmm.{module}" for name, *_ in self.struck)

    def _trace(self, frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(self._modules) or module.startswith(PURE):
            return None
        if event == "line" and not skips_handlers(frame):
            self._visits[line := (module, frame.f_lineno)] += 1
            if (visit := self._visits[line]) in self._wanted and (*line, visit) not in self.struck:
                self.struck.add((*line, visit))
                print("interrupting", *line)
                raise KeyboardInterrupt
        return self._trace


def skips_handlers(frame):
    """From Python 3.12, a tracer's error can escape `try` as a comprehension goes round.

    A signal's does not. The lines inside the loop are struck all the same.
    """
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return sys.version_info >= (3, 12) and operation in ("FOR_ITER", "JUMP_BACKWARD")


def threads(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


def sweep_products(scheduler, elsewhere, shape, out_dtype, modules="hetmm", calls_before=1):
    """Of calls alike, the first opens the direct path, and the second writes its commands."""
    m, n, k = shape
    a, b, sweep = whole_numbers((m, k), seed=1), whole_numbers((k, n), seed=2), Sweep(modules)
    expected, out = a @ b, np.empty((m, n), out_dtype)

    def multiply():
        assert np.array_equal(scheduler.matmul(a, b), expected)
        assert launches(scheduler)

    while True:
        for _ in range(calls_before):
            elsewhere(multiply)
        assert not sweep.struck or (out == -1).all()
        if not sweep.interrupts(scheduler.matmul, -a, b.copy(), out if out_dtype else None):
            break
        out[...] = -1
    assert len(threads("hetmm-copy")) == 4  # so no call needed spare engines
    return sweep


@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_the_direct_path(each_link, elsewhere, out_dtype):
    with hetmm.Scheduler([each_link], use_cpu=False) as scheduler:
        sweep = sweep_products(scheduler, elsewhere, (200, 200, 8), out_dtype, calls_before=2)
    assert sweep.reached("engines.opencl.direct")
    assert not sweep.reached("engines.opencl.pipeline")


def test_writing_a_shape_s_direct_commands(discrete, elsewhere):
    modules = "hetmm.engines.opencl.direct", "hetmm.engines.opencl.kernels.programs"
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        sweep = sweep_products(scheduler, elsewhere, (200, 200, 8), "float32", modules)
    assert sweep.reached("engines.opencl.direct")


@pytest.mark.parametrize(
    ("each_link", "modules"),
    [("staged", "hetmm"), ("mapped", "hetmm.engines.opencl.transfers")],
    indirect=["each_link"],
)
def test_the_pipeline(each_link, elsewhere, modules):
    with hetmm.Scheduler([each_link], use_cpu=False, recursion_point=200, **WATCHED) as scheduler:
        sweep = sweep_products(scheduler, elsewhere, (400, 200, 8), "float32", modules)
    assert sweep.reached("engines.opencl.transfers")


def test_two_engines(discrete, elsewhere):
    with hetmm.Scheduler([discrete] * 2, use_cpu=False, k1=0) as scheduler:
        modules = "hetmm.runtime", "hetmm.host"
        sweep = sweep_products(scheduler, elsewhere, (400, 200, 8), "float32", modules)
    assert sweep.reached("runtime.balancing")


def test_a_new_result_whose_pages_are_being_mapped(discrete, elsewhere):
    with hetmm.Scheduler([discrete], use_cpu=False, **WATCHED) as scheduler:
        modules = *ENGINES, "hetmm.runtime.progress"
        sweep = sweep_products(scheduler, elsewhere, (1024, 1024, 1), None, modules)
    assert sweep.reached("runtime.progress")


def test_a_result_that_other_threads_convert(pocl_pair, elsewhere):
    with hetmm.Scheduler(pocl_pair[:1], use_cpu=False) as scheduler:
        sweep = sweep_products(scheduler, elsewhere, (800, 800, 1), "float64", "hetmm.host")
    assert sweep.reached("host.threads")


def test_a_batch_is_finished_by_executing_it_again(discrete, elsewhere):
    x, shift = whole_numbers((40, 40)), np.roll(np.eye(40, dtype="float32"), 1, axis=0)
    sweep, refusals = (
        Sweep(
            ("hetmm.batch", "hetmm.runtime.session", "hetmm.runtime.running", "hetmm.operands.call")
        ),
        0,
    )
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        while True:
            batch, y = Batch(scheduler), x.copy()
            first, second = batch.add(y, shift), batch.add(shift, y[:, :30])
            batch.add(y, shift, out=y)
            batch.add(y, shift, out=y[::-1])
            last = batch.add(first, y)
            if not sweep.interrupts(batch.execute):
                break
            try:
                elsewhere(batch.execute)
            except RuntimeError as error:
                refusals += 1
                assert "product 0 of" in str(error)  # noqa: PT017
                continue
            assert np.array_equal(second, shift @ x[:, :30])
            assert np.array_equal(last, x @ shift @ (x @ shift @ shift)[::-1])
        assert launches(scheduler)
    assert sweep.reached("batch.grouping")
    assert 0 < refusals < len(sweep.struck) / 10


def test_starting_and_closing(discrete, elsewhere, monkeypatch):
    monkeypatch.setattr(trials, "self_check", lambda *_: None)  # the caller only waits for it
    modules = *ENGINES, "hetmm.runtime.inventory", "hetmm.host"
    modules += tuple(
        f"hetmm.engines.{x}" for x in ("hardware", "opencl.engine", "opencl.discovery")
    )
    ones, sweep = np.ones((40, 40), "float32"), Sweep(modules, visits=(1,))
    before = set(threading.enumerate())

    def multiply_and_close():
        assert (scheduler.matmul(ones, 2 * ones) == 80).all()
        assert launches(scheduler)
        scheduler.close()

    interrupted = True
    while interrupted:
        scheduler = hetmm.Scheduler([discrete], use_cpu=False)
        interrupted = sweep.interrupts(multiply_and_close)
        elsewhere(multiply_and_close)
    assert sweep.reached("host.threads")
    assert_all_end_once_collected(set(threading.enumerate()) - before)


def test_blas_with_threads_for_winograds_sums(elsewhere):
    a, sweep = whole_numbers((64, 64)), Sweep(("hetmm.engines", "hetmm.host"))
    with hetmm.Scheduler([], winograd=1) as scheduler:
        while sweep.interrupts(scheduler.matmul, a, -a):
            assert np.array_equal(elsewhere(lambda: scheduler.matmul(a, a)), a @ a)
    assert sweep.reached("engines.blas.winograd")
    assert_all_end_once_collected(threads("hetmm-sum"))


def assert_all_end_once_collected(started):
    gc.collect()  # an ExitStack that is interrupted as it unwinds holds its callbacks in a cycle
    assert_all_end(started)
