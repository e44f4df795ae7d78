"""A device that breaks in mid-run costs one warning, and never the right answer."""

import gc
import random
import warnings
from dataclasses import dataclass

import numpy as np
import pyopencl as cl
import pytest
from faults import DEATH, NO_MEMORY, STEPS, Saboteur, watch_buffers
from support import launches, whole_numbers

import hetmm

ALWAYS = range(1 << 62)

pytestmark = pytest.mark.filterwarnings("error::hetmm.DeviceWarning")


@pytest.fixture
def saboteur(monkeypatch):
    return Saboteur(monkeypatch)


def in_tiles(*devices, **options):
    """The devices get all the work, in many tiles, and BLAS stands by."""
    return hetmm.Scheduler(devices, k0=0, k1=0, **{"recursion_point": 128, **options})


def ones_plus_ones(scheduler):
    a, b, c = (np.ones((512, 512), "float32") for _ in range(3))
    return scheduler.gemm(a, b, c, beta=1)


def kinds(scheduler):
    return {engine.kind for engine in scheduler.report.engines if engine.flops}


@dataclass
class Case:
    a: tuple
    b: tuple | None
    """None for the transpose of `a`."""
    engines: int = 1
    memory_limit: int | None = None
    dtype: str = "float32"


CASES = {
    "plain": Case((200, 90), (90, 170)),
    "two engines": Case((200, 90), (90, 170), engines=2),
    "symmetric": Case((210, 70), None),
    "symmetric, short of memory": Case((150, 70), None, engines=2, memory_limit=96 << 10),
    "k split": Case((70, 1500), (1500, 80), engines=2),
    "stacked": Case((5, 80, 30), (5, 30, 70)),
    "broadcast": Case((3, 1, 20, 30), (7, 30, 25), engines=2),
    "short of memory": Case((150, 130), (130, 140), memory_limit=96 << 10),
    "complex": Case((90, 40), (40, 70), dtype="complex64"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_fault_at_a_random_step(each_link, saboteur, chunks_of, name):
    chunks_of(8 << 10)  # several to a tile
    case, dice = CASES[name], random.Random(name)
    a = whole_numbers(case.a, case.dtype, seed=1)
    b = whole_numbers(case.b, case.dtype, seed=2) if case.b else a.T
    c = whole_numbers((a @ b).shape, case.dtype, seed=3)

    strikes = 0
    for step in STEPS:
        status, fixed = dice.choice((DEATH, NO_MEMORY)), dice.random() < 0.5
        alpha, beta = dice.choice(((1, 0), (1, 1), (2, -3)))
        options = {"memory_limit": case.memory_limit, "deterministic": fixed}
        with hetmm.Scheduler([each_link] * case.engines, k0=0, k1=0, **options) as scheduler:
            saboteur.arm(None, ())
            scheduler.gemm(a, b, c.copy(), alpha=alpha, beta=beta)
            assert launches(scheduler)
            turn = dice.randrange(saboteur.counts[step])

            if step == "allocate":  # or the buffers would be there already
                scheduler.close()
            saboteur.arm(step, [turn], status)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = scheduler.gemm(a, b, c.copy(), alpha=alpha, beta=beta)

        story = f"status {status} at {step} {turn}"
        np.testing.assert_array_equal(result, alpha * (a @ b) + beta * c, story)
        strikes += saboteur.strikes
        expected = [hetmm.DeviceWarning] * saboteur.strikes if status == DEATH else []
        # Recalled work is thrown away unchecked, so a kernel of it may fail unseen.
        recallable = case.engines > 1 and case.memory_limit and not fixed
        if caught or not (recallable and step == "status"):
            assert [warning.category for warning in caught] == expected, story
    assert strikes > len(STEPS) // 2  # a late turn may not come, since timing changes the steps


@pytest.mark.parametrize("step", ["launch", "status", "download"])
def test_blas_finishes_for_a_dead_device(each_link, saboteur, step):
    with in_tiles(each_link) as scheduler:
        saboteur.arm(step, ALWAYS[10:])
        with pytest.warns(hetmm.DeviceWarning, match="moves to other engines") as caught:
            assert (ones_plus_ones(scheduler) == 513).all()
        assert len(caught) == 1
        assert caught[0].filename == __file__
        assert kinds(scheduler) == {"opencl", "blas"}

        assert (ones_plus_ones(scheduler) == 513).all()  # with no second warning
        assert kinds(scheduler) == {"blas"}


def test_finished_tiles_are_not_done_again(each_link, saboteur):
    with in_tiles(each_link) as scheduler:
        saboteur.arm("launch", [32])  # half of them
        with pytest.warns(hetmm.DeviceWarning):
            ones_plus_ones(scheduler)
        assert [engine.flops for engine in scheduler.report.engines] == [512**3, 512**3]


def test_the_other_device_finishes_for_a_dead_one(each_link, saboteur):
    with in_tiles(each_link, each_link, use_cpu=False) as scheduler:
        saboteur.arm("download", [2])
        with pytest.warns(hetmm.DeviceWarning) as caught:
            assert (ones_plus_ones(scheduler) == 513).all()
        assert len(caught) == 1
        assert kinds(scheduler) == {"opencl"}


def test_with_no_engine_left_it_is_an_error(each_link, saboteur):
    with in_tiles(each_link, each_link, use_cpu=False) as scheduler:
        saboteur.arm("upload", ALWAYS)
        with pytest.raises(hetmm.DeviceError, match="sabotage"):
            ones_plus_ones(scheduler)
        with pytest.raises(hetmm.DeviceError, match="failed"):
            ones_plus_ones(scheduler)


def test_a_warning_turned_into_an_error_comes_after_the_result(each_link, saboteur):
    a, b, c = (np.ones((256, 256), "float32") for _ in range(3))
    with in_tiles(each_link) as scheduler:
        saboteur.arm("launch", [3])
        with pytest.raises(hetmm.DeviceWarning):
            scheduler.gemm(a, b, c, beta=1)
        assert (c == 257).all()
        assert (scheduler.matmul(a, b) == 256).all()


@pytest.mark.parametrize("free_bytes", [100 << 10, 400 << 10, 2 << 20])
def test_a_device_with_less_memory_than_it_claims_gets_smaller_blocks(
    each_link, monkeypatch, free_bytes
):
    """The card is full when too many buffers are alive, whichever attempt made them."""
    refusals = []

    def refuse_if_full(alive, size_bytes):
        if sum(alive.values()) + size_bytes > free_bytes:
            refusals.append(size_bytes)
            raise cl.MemoryError("the card is full")

    # The self-check is outside the limit.
    monkeypatch.setattr("hetmm.engines.opencl.kernels.trials.self_check", lambda *_: None)
    watch_buffers(monkeypatch, refuse_if_full)
    gc.disable()
    try:
        with hetmm.Scheduler([each_link], use_cpu=False) as scheduler:
            assert (ones_plus_ones(scheduler) == 513).all()
    finally:
        gc.enable()
    assert refusals
    assert kinds(scheduler) == {"opencl"}


def test_a_device_with_no_memory_at_all_is_given_up(each_link, saboteur):
    with in_tiles(each_link) as scheduler:
        saboteur.arm("allocate", ALWAYS, NO_MEMORY)
        with pytest.warns(hetmm.DeviceWarning) as caught:
            assert (ones_plus_ones(scheduler) == 513).all()
    assert len(caught) == 1
    assert saboteur.strikes > 1


@pytest.mark.parametrize("status", [DEATH, NO_MEMORY])
def test_a_fault_spares_kept_operands(each_link, saboteur, status):
    a, b = whole_numbers((200, 150)), whole_numbers((150, 140), seed=1)
    with in_tiles(each_link) as scheduler, scheduler.keep(a) as kept, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saboteur.arm("prepare", [2], status)
        for _ in range(2):
            np.testing.assert_array_equal(scheduler.matmul(kept, b), a @ b)
    assert saboteur.strikes


class FailingStore:
    """Ones, on a disk that gives out after a few reads or writes."""

    shape, dtype = (512, 512), np.dtype("float32")

    def __init__(self):
        self._ones, self._uses = np.ones(self.shape, self.dtype), iter(range(3))

    def __getitem__(self, index):
        if next(self._uses, None) is None:
            raise OSError("the disk is gone")
        return self._ones[index]

    def __setitem__(self, index, block):
        self[index][...] = block


@pytest.mark.parametrize("engines", [0, 1, 2])
@pytest.mark.parametrize("role", ["a", "b", "out"])
def test_an_operands_error_is_the_callers(each_link, engines, role):
    arrays = {name: np.ones((512, 512), "float32") for name in ("a", "b", "out")}
    with in_tiles(*[each_link] * engines) as scheduler:
        with pytest.raises(OSError, match="the disk is gone"):
            scheduler.matmul(**{**arrays, role: FailingStore()})
        assert (ones_plus_ones(scheduler) == 513).all()
        assert kinds(scheduler) == {"opencl" if engines else "blas"}


@pytest.mark.parametrize("engines", [0, 1, 2])
def test_a_progress_callbacks_error_is_the_callers(each_link, engines):
    errors = [LookupError("enough")]

    def progress(done, total):
        if done > total / 4 and errors:
            raise errors.pop()

    with in_tiles(*[each_link] * engines, progress=progress) as scheduler:
        with pytest.raises(LookupError, match="enough"):
            ones_plus_ones(scheduler)
        assert (ones_plus_ones(scheduler) == 513).all()
        assert kinds(scheduler) == {"opencl" if engines else "blas"}
