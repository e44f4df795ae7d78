"""Where a program's products run, as devices start and as times come in. No clock is read."""

import random
from dataclasses import replace

import numpy as np
import pytest
from virtual_program import (
    FIRST_START_SECONDS,
    GPU,
    H100,
    REAL,
    SLOW_GPU,
    START_SECONDS,
    Program,
    Truth,
    believing,
)

from hetmm.planning import planner
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem, Side
from hetmm.runtime import routing

FLOAT32 = np.dtype("float32")


def test_one_modest_product_does_not_even_list_the_devices():
    program = Program()
    program.multiply(2048)
    assert (program.ran_on, program.listed, program.roster.starts) == (BLAS, False, {})
    assert "too brief to be worth starting" in program.reason


def seconds_before_a_start(*sizes):
    program = Program()
    while not program.roster.starts and program.now < 20:
        program.multiply(*sizes, dtype="float64")
    return program.now


def test_time_that_a_device_would_spend_copying_does_not_count_towards_its_start():
    assert 0.3 < seconds_before_a_start(2048) < 0.5
    assert 0.8 < seconds_before_a_start(500_000, 150, 150) < 5
    assert seconds_before_a_start(20_000, 4, 20_000) >= 20


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (Problem(2, 3, 5), 4 * (10 + 15 + 6)),
        (Problem(3, 3, 5, symmetric=True), 4 * (15 + 9)),
        (Problem(2, 3, 5, count=7, right=Side(stacked=False)), 4 * (70 + 15 + 42)),
        (Problem(2, 3, 5, left=Side(narrow="float16")), 2 * 10 + 4 * (15 + 6)),
    ],
)
def test_each_matrix_is_copied_at_least_once(problem, expected):
    assert problem.least_bytes == expected


@pytest.mark.parametrize(
    ("cached", "n", "engine"),
    [(True, 8192, GPU), (True, 5500, BLAS), (False, 8192, BLAS), (False, 32768, GPU)],
)
def test_a_first_product_waits_for_the_gpu_only_if_it_ends_sooner_so(cached, n, engine):
    program = Program(cached=cached)
    seconds = program.multiply(n, dtype="float64")
    assert program.ran_on == engine
    assert seconds <= REAL.seconds(False, n, n, n, "float64")
    assert program.roster.starts  # so the next is served well too


def test_a_wait_for_the_start_is_not_held_against_the_device():
    program = Program()
    program.router.waits, program.router._savable_seconds = True, 1.0
    assert program.times(10, 2048)[0] > START_SECONDS
    assert all(program.sides)


def test_with_no_device_the_reason_says_so_and_brief_products_go_unseen():
    program = Program(replace(H100, accelerators=()))
    program.times(100, 2048)
    assert "no GPU or accelerator" in program.reason
    program.times(3, 1000)
    assert 1000**3 < program.router.brief_volumes[FLOAT32] < 2048**3


@pytest.mark.parametrize(("cached", "start"), [(True, START_SECONDS), (False, FIRST_START_SECONDS)])
def test_a_loop_moves_to_the_gpu_and_never_waits_for_it(cached, start):
    program = Program(cached=cached)
    seconds = program.times(200, 4096)
    assert max(seconds) == pytest.approx(seconds[0])
    assert program.ran_on == GPU
    assert sum(seconds) < 0.6 + start + 200 * program.best_seconds(4096)


def test_products_too_brief_for_any_device_never_pay_for_listing_them():
    program = Program()
    assert sum(program.times(20_000, 256)) > 1
    assert not program.listed
    assert program.router.brief_volumes[FLOAT32] > 256**3


def test_a_started_gpu_gets_no_product_that_is_too_brief_for_it():
    program = Program().warm()
    program.times(1000, 256)
    assert not any(program.sides[5:])


@pytest.mark.parametrize(("true", "most"), [(REAL, 0.5), (SLOW_GPU, 1.02)])
def test_new_shapes_share_their_class_s_times_and_search(true, most, monkeypatch):
    program, sizes, searches, plan = Program(true=true).warm(), random.Random(0), [], planner.plan
    monkeypatch.setattr(planner, "plan", lambda *given: searches.append(given) or plan(*given))
    shapes = [[sizes.randrange(600, 1024) for _ in range(3)] for _ in range(20_000)]
    late = [program.multiply(*shape) for shape in shapes][10_000:]
    assert sum(late) < most * sum(true.seconds(False, *x, "float32") for x in shapes[10_000:])
    assert len(searches) < 12


@pytest.mark.parametrize("options", [{"deterministic": True}, {"use_cpu": False}, {"k0": 1000}])
def test_options_bind_however_badly_the_device_does(options):
    program = Program(true=SLOW_GPU, **options)
    program.times(20, 2048)
    assert all(program.sides)
    assert next(iter(options)) in program.reason


def test_k0_binds_however_badly_blas_does():
    program = Program(true=Truth(blas_flops_per_second=1e10), k0=3000)
    program.times(20, 2048)
    assert (any(program.sides), program.listed) == (False, False)


def test_k1_binds_within_a_class_that_blas_leads():
    program = Program(true=SLOW_GPU, k1=2100).warm()
    program.times(20, 2099)
    assert program.ran_on == BLAS
    program.multiply(2100)
    assert (program.ran_on, "k1=2100" in program.reason) == (GPU, True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [768, 1024, 2048, 8192])
@pytest.mark.parametrize("wrong", [{"blas": 100}, {"blas": 0.01}, {"kernels": 100}], ids=str)
def test_times_overrule_a_wrong_profile_from_the_sixth_call(wrong, n, dtype):
    program = Program(believing(**wrong)).warm()
    seconds = program.times(30, n, dtype=dtype)
    assert max(seconds[5:]) <= 1.15 * program.best_seconds(n, dtype)


@pytest.mark.parametrize("n", [768, 2048, 8192])
@pytest.mark.parametrize(
    "true", [SLOW_GPU, Truth(link_bytes_per_second=1e8), Truth(call_seconds=1.0)]
)
def test_a_device_that_loses_gets_no_work(true, n):
    program = Program(true=true).warm()
    program.times(100, n)
    assert not any(program.sides[3:])


def test_a_device_that_is_known_to_be_slow_is_not_even_tried():
    program = Program(believing(kernels=1e-4), SLOW_GPU).warm()
    program.times(1000, 1536)
    assert not any(program.sides)


def test_a_device_that_slows_is_dropped_and_one_that_recovers_is_taken_back():
    program = Program().warm()
    program.times(10, 4096)
    program.true = Truth(kernel_flops_per_second=4e11)
    program.times(100, 4096)
    assert not any(program.sides[13:])
    program.true = REAL
    program.times(1500, 4096)
    assert sum(program.sides[-100:]) > 95


def test_a_device_that_fails_leaves_every_race():
    program = Program().warm()
    program.times(10, 4096)
    program.roster.note_failed(GPU, "it burned")
    program.multiply(4096)
    assert (program.ran_on, program.reason) == (BLAS, routing.NO_DEVICE)


@pytest.mark.parametrize("n", [1024, 4096])
@pytest.mark.parametrize("odd", [0, 1, 2, 7])
def test_one_odd_timing_changes_nothing(n, odd):
    program = Program().warm()
    for call in range(12):
        program.multiply(n, slowed=15 if call == odd else 1)
    assert all(program.sides)


@pytest.mark.parametrize("blas", [6e11, 1.2e12, 2e12])
@pytest.mark.parametrize("n", [768, 2048, 8192])
def test_noise_and_trials_cost_little(blas, n):
    program = Program(true=Truth(blas), noise=0.3).warm()
    assert sum(program.times(3000, n)) < 1.03 * 1.15 * 3000 * program.best_seconds(n)


def test_a_close_race_goes_to_numpy():
    on_blas = REAL.seconds(False, 768, 768, 768, "float32")
    program = Program(true=Truth(link_bytes_per_second=1e14, call_seconds=0.9 * on_blas)).warm()
    program.times(5000, 768)
    assert sum(program.sides) == 3
    assert program.router.brief_volumes[FLOAT32] > 768**3


def test_a_device_that_the_profile_wrongs_a_little_is_tried_at_once():
    program = Program(believing(kernels=0.012), Truth(6e11)).warm()
    reasons = [program.multiply(1024) and program.reason for _ in range(12)]
    assert program.sides[:2] == [False, False]
    assert reasons[2].startswith(f"It was a trial of {GPU}, against a measured")
    assert all(program.sides[2:])
    assert reasons[-1].count("a measured") == 2


def test_another_operation_has_times_and_first_guesses_of_its_own():
    class Sluggish(routing.Operation):
        def seconds(self, plan):
            return plan.predicted_seconds * (1 if plan.engines == (BLAS,) else 1000)

    program, sizes = Program().warm(), (2048, 2048, 2048, 1)
    program.times(10, 2048)
    assert program.ran_on == GPU
    assert not program.router.choose(Sluggish(routing.product().like), FLOAT32, sizes).on_devices
