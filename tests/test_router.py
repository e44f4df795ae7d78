"""Where a program's products run, as devices start and as times come in. No clock is read."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from virtual_program import GPU, H100, START_SECONDS, Program, cube, faster

from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem, Side
from hetmm.profiles.schema import Rate
from hetmm.runtime.comparison import Comparison
from hetmm.runtime.job import Prepared
from hetmm.runtime.plans import ON_HOST

(_CARD,) = H100.accelerators
_CRAWLING = tuple(
    replace(x, rates=(Rate(64, x.rates[-1].flops_per_second / 1e5),)) for x in _CARD.profile.kernels
)
SLOW_GPU = replace(
    H100, accelerators=(replace(_CARD, profile=replace(_CARD.profile, kernels=_CRAWLING)),)
)


def times(program, problem, count):
    return [program.multiply(problem) for _ in range(count)]


def test_one_modest_product_does_not_even_list_the_devices():
    program = Program()
    program.multiply(cube(2048))
    assert program.ran_on == (BLAS,)
    assert not program.listed
    assert not program.engines.starter.busy
    assert "too brief to be worth starting" in program.reason


def blas_seconds_before_a_start(problem):
    program = Program()
    while not program.engines.starter.busy and program.now < 20:
        program.multiply(problem)
    return program.now


def test_time_that_a_device_would_spend_copying_does_not_count_towards_its_start():
    assert blas_seconds_before_a_start(cube(2048, "float64")) < 0.5
    assert 0.5 < blas_seconds_before_a_start(Problem(500_000, 112, 112, "float64", 8)) < 5
    assert blas_seconds_before_a_start(Problem(20_000, 1, 20_000, "float64", 8)) >= 20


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


def test_a_long_product_begins_on_blas_in_tiles_that_a_device_can_take_over():
    program = Program()
    route = program.router.route(cube(16384, "float64"))
    blocking = route.prepared.plan.tiling.blockings[BLAS]
    assert program.engines.starter.busy
    assert route.version == program.engines.version
    assert blocking.depth == 16384
    assert 32 <= 16384**2 / blocking.shape.entries <= 72


def test_a_product_that_a_first_compile_would_outlast_is_not_cut_up_for_a_device():
    program = Program()
    route = program.router.route(cube(8192, "float64"))
    assert program.engines.starter.busy
    assert route.prepared.plan.tiling.blockings[BLAS].shape.entries == 8192**2


@pytest.mark.parametrize("cached", [False, True])
def test_with_no_device_a_long_product_is_not_cut_up_for_one(cached):
    alone = replace(H100, accelerators=())
    router, problem = Program(alone, alone, cached=cached).router, cube(16384, "float64")
    assert router.route(problem).prepared is router.plans.get(problem, ON_HOST)


def test_with_warm_caches_a_long_product_waits_for_a_measured_gpu():
    program = Program(cached=True)
    seconds = program.multiply(cube(8192, "float64"))
    assert program.ran_on == (GPU,)
    assert seconds < START_SECONDS + 0.2

    program = Program(cached=True)
    program.multiply(cube(5000, "float64"))
    assert program.ran_on == (BLAS,)


def test_the_briefest_product_that_starts_a_gpu_waits_for_one_that_starts_sooner():
    link = replace(_CARD.profile.link, startup_seconds=0.3)
    card = replace(_CARD, profile=replace(_CARD.profile, link=link))
    program, problem = (
        Program(replace(H100, accelerators=(card,)), cached=True),
        cube(5400, "float64"),
    )
    assert 0.4 < program.router.plans.get(problem, ON_HOST).plan.predicted_seconds < 0.5
    program.multiply(problem)
    assert program.ran_on == (GPU,)


def test_a_loop_moves_to_the_gpu_and_never_waits_for_it():
    program = Program()
    seconds = times(program, cube(4096), 50)
    assert max(seconds) < 1.25 * seconds[0] < START_SECONDS
    assert program.ran_on == (GPU,)
    assert sum(seconds) < 50 * seconds[0] / 3


def test_blas_is_not_probed_once_real_products_have_timed_it():
    program = Program()
    while not program.engines.starter.busy:
        program.multiply(cube(2048))
    assert len(program.plans) > 3
    assert not program.probe_seconds


@pytest.mark.parametrize(("believed", "probed"), [(H100, False), (faster(H100, blas=0.01), True)])
def test_a_long_product_waits_for_a_probe_only_if_the_profile_is_hard_to_believe(believed, probed):
    program = Program(believed)
    program.router.route(cube(8192, "float64"))
    assert program.engines.starter.busy
    assert bool(program.probe_seconds) == probed


def test_a_dear_first_probe_puts_off_the_next():
    program = Program(true=SLOW_GPU)
    while not program.probe_seconds:
        program.multiply(cube(2048))
    first, then = program.probe_seconds, program.now
    while program.probe_seconds == first:
        program.multiply(cube(2048))
    assert program.now - then > 40 * first


def test_products_too_brief_for_any_device_never_pay_for_listing_them():
    program = Program()
    assert sum(times(program, cube(256), 6000)) > 0.5
    assert not program.listed
    assert not program.engines.starter.busy
    assert program.router.leaves_to_numpy(256, 256, 256, np.dtype("float32"))


@pytest.mark.parametrize("sizes", [(4096, 16, 4096), (8192, 1, 8192)])
def test_what_blas_does_best_never_starts_the_gpu_and_ends_up_unplanned(sizes):
    program = Program()
    times(program, Problem(*sizes), 2000)
    assert not program.engines.started
    assert not program.engines.starter.busy
    assert program.router.leaves_to_numpy(*sizes, np.dtype("float32"))


@pytest.mark.parametrize("options", [{"deterministic": True}, {"use_cpu": False}, {"k0": 1000}])
def test_options_bind_however_badly_the_device_does(options):
    program = Program(true=SLOW_GPU, **options)
    for _ in range(20):
        program.multiply(cube(2048))
        assert program.ran_on == (GPU,)
        assert next(iter(options)) in program.reason
    assert len(set(program.plans)) == 1
    assert not program.probe_seconds


def test_k0_binds_however_badly_blas_does():
    program = Program(true=faster(H100, blas=0.01), k0=3000)
    times(program, cube(2048), 20)
    assert program.ran_on == (BLAS,)
    assert not program.listed


WRONGS = [
    dict.fromkeys(parts, factor)
    for parts in (["blas"], ["kernels"], ["link"], ["kernels", "link"])
    for factor in (0.01, 100)
]


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(512, "float32"), (512, "float64"), (1024, "float32"), (2048, "float32"), (8192, "float64")],
)
@pytest.mark.parametrize("wrong", WRONGS, ids=str)
def test_a_profile_that_is_wrong_a_hundredfold(wrong, n, dtype):
    program, problem = Program(believed=faster(H100, **wrong)).warm(), cube(n, dtype)
    assert max(times(program, problem, 30)[5:]) <= 1.1 * program.best_seconds(problem)


@pytest.mark.parametrize("n", [512, 2048, 8192])
@pytest.mark.parametrize("truth", [{"kernels": 1e-3}, {"link": 0.01}, {"blas": 100}], ids=str)
def test_a_device_that_loses_gets_no_work(truth, n):
    program = Program(true=faster(H100, **truth)).warm()
    assert sum(times(program, cube(n), 30)[5:]) <= 1.1 * 25 * program.best_seconds(cube(n))


def test_a_device_that_the_profile_wrongs_is_started_all_the_same():
    program = Program(believed=faster(H100, kernels=0.01, link=0.01))
    assert times(program, cube(4096), 20)[-1] <= 1.1 * program.best_seconds(cube(4096))


def test_beside_a_very_slow_gpu_no_call_is_lost_to_it():
    program, problem = Program(true=faster(SLOW_GPU, blas=0.1)), cube(1536)
    seconds, numpy_seconds = times(program, problem, 500), program.best_seconds(problem)
    assert program.engines.started
    assert max(seconds) < 3 * numpy_seconds
    assert max(sum(seconds[i : i + 20]) for i in range(100)) < 1.1 * 20 * numpy_seconds
    assert sum(seconds) < 1.02 * 500 * numpy_seconds


def test_a_device_that_slows_is_dropped_and_one_that_recovers_is_taken_back():
    program, problem = Program().warm(), cube(4096)
    times(program, problem, 10)
    program.true = SLOW_GPU
    assert max(times(program, problem, 100)[5:]) < 3 * program.best_seconds(problem)
    assert program.ran_on == (BLAS,)
    program.true = H100
    times(program, problem, 400)
    assert program.ran_on == (GPU,)


def test_of_two_devices_the_one_that_loses_is_left_out_and_tried_again():
    (first,) = H100.accelerators
    pair = faster(replace(H100, accelerators=(first, replace(first, name="second"))), kernels=0.02)
    program = Program(pair, faster(pair, kernels=0.01, only="second"), use_cpu=False)
    times(program, cube(8192), 6)
    assert program.ran_on == (GPU,)
    program.true = pair
    times(program, cube(8192), 100)
    assert set(program.ran_on) == {GPU, "second"}


@pytest.mark.parametrize("n", [512, 1024, 4096])
@pytest.mark.parametrize("odd", [0, 1, 2, 7])
def test_one_odd_timing_changes_nothing(n, odd):
    steady, shaken = Program().warm(), Program().warm()
    for call in range(12):
        steady.multiply(cube(n))
        shaken.multiply(cube(n), slowed=1000 if call == odd else 1)
        assert shaken.ran_on == steady.ran_on
    assert len(set(shaken.plans)) == len(set(steady.plans))


@pytest.mark.parametrize("host", [0.5, 1, 1.5])
@pytest.mark.parametrize("n", [512, 2048, 8192])
def test_noise_and_an_unlike_host_cause_no_new_plan(host, n):
    program = Program(true=faster(H100, blas=host), noise=0.3).warm()
    times(program, cube(n), 1)
    version = program.engines.version
    seconds = times(program, cube(n), 1000)
    assert program.engines.version == version
    assert program.plans.count(program.plans[0]) > 0.99 * len(program.plans)
    assert sum(seconds) < 1.2 * 1000 * program.best_seconds(cube(n))


@pytest.mark.parametrize(("host", "winner"), [(2.9, BLAS), (1, GPU)])
def test_a_close_call_is_settled_by_a_trial(host, winner):
    program, reasons = Program(true=faster(H100, blas=host, link=0.45)).warm(), []
    while program.now < 1.5:
        program.multiply(cube(768))
        reasons.append(program.reason)
    assert not any("trial" in reason for reason in reasons[:100])  # it would slow the next calls
    assert program.ran_on == (winner,)
    assert [reason.startswith("It was a trial of BLAS") for reason in reasons].count(True) == 2
    assert reasons[-1].count("a measured") == 2


def test_a_device_that_lost_to_blass_spinning_threads_gets_a_longer_trial():
    program, last_on_blas = Program(true=faster(H100, blas=1.5)).warm(), 0.0
    while program.now < 20:
        router, problem = program.router, cube(640)
        on_numpy = router.leaves_to_numpy(640, 640, 640, np.dtype("float32"))
        on_gpu = not on_numpy and router.route(problem).prepared.plan.engines == (GPU,)
        program.multiply(problem, slowed=3 if on_gpu and program.now < last_on_blas + 0.1 else 1)
        last_on_blas = last_on_blas if on_gpu else program.now
        if program.now > 3 and program.now > last_on_blas + 1:
            break
    assert program.ran_on == (GPU,)
    assert program.now < 20


def test_devices_that_won_by_a_lucky_trial_soon_give_the_work_back():
    plans = [Prepared(SimpleNamespace(predicted_seconds=x)) for x in (4e-4, 5e-4)]
    comparison, on_devices, sides = Comparison(*plans, favourite=False), [3e-4] * 3, []
    for _ in range(100):
        sides.append(side := comparison.on_devices)
        comparison.took(side, (on_devices or [6e-4]).pop() if side else 4.7e-4)
    assert 3 < sum(sides) < 12
    assert not sides[-1]


@pytest.mark.parametrize("favourite", [False, True])
@pytest.mark.parametrize(("settled", "winner"), [(2.7e-4, True), (5.8e-4, False)])
def test_devices_are_not_judged_by_their_first_direct_call(favourite, settled, winner):
    plans = [Prepared(SimpleNamespace(predicted_seconds=x)) for x in (4e-4, 4e-4)]
    comparison, first, sides = Comparison(*plans, favourite), [5.8e-4, 2e-3, 3e-3], []
    for _ in range(30):
        sides.append(side := comparison.on_devices)
        comparison.took(side, (first or [settled]).pop() if side else 5.2e-4)
    assert set(sides[6 - winner :]) == {winner}


def test_small_calls_that_wait_for_a_busy_host_do_not_condemn_large_ones():
    program = Program(believed=replace(H100, accelerators=()))
    before = program.router.route(cube(4096)).prepared
    for _ in range(5):
        program.multiply(cube(256), slowed=200)
    assert program.router.route(cube(4096)).prepared is before


def test_the_plan_follows_a_profile_that_the_engine_has_measured():
    program = Program(use_cpu=False).warm()
    guess = program.router.route(cube(4096)).prepared.plan.predicted_seconds
    engine = program.engines.started[GPU]
    engine.profile = SLOW_GPU.accelerators[0].profile
    program.engines.note_ready(engine, "float32", "portable")
    assert program.router.route(cube(4096)).prepared.plan.predicted_seconds > 100 * guess
