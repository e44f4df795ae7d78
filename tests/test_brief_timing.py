"""A device with no profile of its own is timed as it starts, and its profile corrected."""

import dataclasses

import numpy as np
import pyopencl as cl
import pytest
import stand_ins
from support import launches, whole_numbers

import hetmm
from hetmm.engines import hardware
from hetmm.engines.opencl import timers
from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.kernels.parameters import candidate_shapes
from hetmm.engines.opencl.methods import Methods
from hetmm.errors import OutOfMemory
from hetmm.planning.machine import Accelerator
from hetmm.planning.shapes import Problem
from hetmm.profiles import files, lookup
from hetmm.profiles.kernels import KERNELS, PORTABLE
from hetmm.profiles.rates import scaled
from hetmm.profiles.schema import Profile, Rate, rate_at
from hetmm.scheduler import session_of

FAST, GUARDED, FLOAT32 = "mma-bf16x6", "mma-f16x3-guarded", np.dtype("float32")
A, B = whole_numbers((150, 130)), whole_numbers((130, 140), seed=1)

pytestmark = [
    pytest.mark.usefixtures("timed_start"),
    pytest.mark.filterwarnings("error::hetmm.DeviceWarning"),
]


class Bench:
    """Every kernel is the default portable one in disguise, as fast as `speeds` says.

    A kernel is known by its name, or a portable one by its place among the candidate shapes.
    """

    def __init__(self, index, monkeypatch):
        self.device = hardware.devices()[index]
        self.speeds, self.unlaunchable, self.built, self.timed = {0: 1e12}, set(), [], []
        self.shapes = candidate_shapes(timers.DeviceTimers(self.device).queue.device, FLOAT32)
        build = trials.build

        def in_disguise(context, name, real, shape, *_):
            kernel = build(context, PORTABLE, real)
            kernel.name, kernel.row = name, KERNELS[name]
            kernel.key = self.shapes.index(shape) if name == PORTABLE else name
            self.built.append(kernel.key)
            return kernel

        def self_check(queue, kernel):
            if kernel.key in self.unlaunchable:
                raise cl.LogicError("INVALID_WORK_GROUP_SIZE")

        def measure(queue, kernel, n):
            seconds = 2 * n * n * (n + kernel.row.launch_terms) / self.speeds[kernel.key]
            self.timed.append((kernel.key, n, seconds))
            return seconds

        monkeypatch.setattr(trials, "build", in_disguise)
        monkeypatch.setattr(trials, "self_check", self_check)
        monkeypatch.setattr(trials, "measure", measure)

    def describe(self, *kernels, **fields):
        kernels = {"float32": (*kernels, PORTABLE)}
        self.device = dataclasses.replace(self.device, kernels=kernels, **fields)
        return lookup.device_profile(self.device, (), ())[0]

    def start(self, profile, name=PORTABLE):
        """The kernel that runs, the profile afterwards, and the warnings."""
        methods, warnings = Methods(self.device, profile), []
        return methods.get("float32", name, 0, warnings).kernel.key, methods.profile, warnings


@pytest.fixture
def bench(pocl_pair, monkeypatch):
    return Bench(pocl_pair[0], monkeypatch)


def ranking(profile):
    return [kernel.name for kernel in Accelerator("", profile, 0).kernels(Problem(9, 9, 9))]


def engine_of(scheduler):
    (engine,) = session_of(scheduler).engines.started.values()
    return engine


def test_a_real_device_is_timed_once_in_a_process(each_link, monkeypatch):
    monkeypatch.setattr(timers, "_BRIEF_SIZES", (64, 128))
    profiles = []
    for _ in range(2):
        with hetmm.Scheduler([each_link], use_cpu=False, tensor_cores=False) as scheduler:
            np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
            assert launches(scheduler)
            profiles.append(engine_of(scheduler).profile)
        monkeypatch.setattr(trials, "measure", lambda *_: pytest.fail("it was timed again"))
    assert profiles[0] == profiles[1]
    assert not profiles[0].link.estimated
    assert not profiles[0].kernels[0].estimated
    assert not files.user_folder().exists()


@pytest.mark.parametrize("speed", [1e7, 1e9, 3e10, 2e11, 1e14])
def test_timing_is_brief_however_slow_the_device(bench, speed):
    bench.speeds[0] = speed
    _, profile, _ = bench.start(bench.describe())
    seconds = [each[2] for each in bench.timed]
    assert max(seconds) <= timers.BRIEF_SECONDS
    assert sum(seconds) < 1.5 * timers.BRIEF_SECONDS
    assert profile.kernels[0].rates[-1].flops_per_second == speed


def test_timing_takes_little_of_a_small_memory(bench):
    bench.start(bench.describe(memory_bytes=64 << 20))
    assert bench.timed[-1][1] == 512  # a tile and a panel of 1 MiB each


def test_with_no_memory_for_a_timing_the_estimate_stands(bench, monkeypatch):
    def refuse(*_):
        raise OutOfMemory

    monkeypatch.setattr(trials, "measure", refuse)
    given = bench.describe(FAST)
    kernel, profile, warnings = bench.start(given, FAST)
    assert (kernel, profile.kernels, warnings) == (FAST, given.kernels, [])


@pytest.mark.parametrize(("speed", "order"), [(2e12, [FAST, PORTABLE]), (5e11, [PORTABLE])])
def test_a_kernel_runs_and_is_planned_only_if_it_is_faster(bench, speed, order):
    bench.speeds[FAST] = speed
    kernel, profile, _ = bench.start(bench.describe(FAST), FAST)
    assert (kernel or PORTABLE, ranking(profile)) == (order[0], order)


def test_a_kernel_that_fails_is_not_planned_again(bench):
    bench.unlaunchable = {FAST}
    kernel, profile, warnings = bench.start(bench.describe(FAST), FAST)
    assert (kernel, ranking(profile), len(warnings)) == (0, [PORTABLE], 1)


def test_a_kernel_that_wins_only_at_depth_wins(bench):
    bench.speeds |= {FAST: 2e12, GUARDED: 2.07e12}  # at 2048 the second is 1% slower
    kernel, profile, _ = bench.start(bench.describe(GUARDED, FAST), GUARDED)
    assert (kernel, ranking(profile)) == (GUARDED, [GUARDED, FAST, PORTABLE])


def test_each_kernel_of_a_chain_starts_alone_and_corrects_the_estimates(bench):
    bench.speeds |= {FAST: 2e12}
    methods = Methods(bench.device, bench.describe(GUARDED, FAST))
    methods.get("float32", PORTABLE, 0, [])
    assert bench.built == [0]
    tops = [kernel.rates[-1].flops_per_second for kernel in methods.profile.kernels]
    assert tops == pytest.approx([1e12 * KERNELS[x].gain for x in (PORTABLE, FAST, GUARDED)])
    methods.get("float32", FAST, 0, [])
    assert bench.built == [0, FAST]


def test_measured_rates_need_no_timing(bench):
    given = lookup.taken_as_measured(bench.describe(FAST))
    kernel, profile, _ = bench.start(given, FAST)
    assert (kernel, bench.timed) == (FAST, [])
    assert profile is given
    slow = dataclasses.replace(given.kernels[1], rates=(Rate(64, 1.0),))
    assert bench.start(lookup.with_measured(given, slow), FAST)[0] == 0
    assert bench.built == [0, FAST, 0]


@pytest.mark.parametrize("error", [0.01, 0.3, 3, 100])
def test_measured_rates_are_corrected_only_if_they_are_plainly_wrong(bench, error):
    bench.speeds[FAST] = 2e12
    _, true, _ = bench.start(bench.describe(FAST), FAST)
    kernels = tuple(dataclasses.replace(x, rates=scaled(x.rates, error)) for x in true.kernels)
    link = dataclasses.replace(true.link, call_seconds=true.link.call_seconds / error)
    link = dataclasses.replace(link, upload_bytes_per_second=link.upload_bytes_per_second * error)
    methods = Methods(bench.device, dataclasses.replace(true, kernels=kernels, link=link))
    methods.verify("float32")
    left = error if 0.1 < error < 10 else 1
    tops = [x.rates[-1].flops_per_second for x in methods.profile.kernels]
    assert tops == pytest.approx([1e12 * left, 2e12 * left])
    assert methods.profile.link.call_seconds == pytest.approx(true.link.call_seconds / left)


@pytest.mark.parametrize("error", [1e-4, 1e4])
def test_a_scheduler_plans_by_what_it_finds_of_a_wrong_profile(device, monkeypatch, error):
    monkeypatch.setattr(timers, "_BRIEF_SIZES", (64, 128))
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        scheduler.matmul(A, B)
        true = session_of(scheduler).plans.machine()
    (card,), host = true.accelerators, true.host
    kernels = tuple(
        dataclasses.replace(x, rates=scaled(x.rates, error)) for x in card.profile.kernels
    )
    host = dataclasses.replace(host, float32_blas=scaled(host.float32_blas, error))
    wrong = Profile("wrong", "", host, (dataclasses.replace(card.profile, kernels=kernels),))
    monkeypatch.setattr("timeit.repeat", lambda *_, **__: [2 * 512**3 / blas_rate(true)])
    with hetmm.Scheduler([device], use_cpu=False, profile=wrong) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert launches(scheduler)
        found = session_of(scheduler).plans.machine()
    assert blas_rate(found) == pytest.approx(blas_rate(true))
    ours, theirs = (
        x.accelerators[0].kernels(Problem(9, 9, 9))[-1].rates[-1] for x in (found, true)
    )
    assert 0.1 < ours.flops_per_second / theirs.flops_per_second < 10


def blas_rate(machine):
    return rate_at(machine.host.float32_blas, 512)


@pytest.mark.parametrize(
    ("kind", "kernels", "speed", "built", "chosen"),
    [
        ("gpu", (), 2e12, {0, 1}, 1),
        ("gpu", (), 1.05e12, {0, 1}, 0),
        ("gpu", (FAST,), 2e12, {0}, 0),
        ("cpu", (), 2e12, {0}, 0),
    ],
)
def test_shapes_compete_where_that_may_gain(bench, kind, kernels, speed, built, chosen):
    bench.speeds[1] = speed
    given = bench.describe(*kernels, kind=kind)
    kernel, profile, _ = bench.start(given)
    assert (kernel, set(bench.built)) == (chosen, built)
    assert profile.kernels[0].parameters == bench.shapes[chosen]
    assert profile.kernels[0].rates[-1].flops_per_second == bench.speeds[chosen]
    bench.timed.clear()
    assert (bench.start(given)[0], bench.timed) == (chosen, [])


@pytest.mark.parametrize("failures", [1, 2])
def test_a_shape_that_cannot_launch_leads_to_a_smaller_one(bench, failures):
    bench.unlaunchable, bench.speeds = set(range(failures)), {failures: 1e9}
    kernel, profile, warnings = bench.start(bench.describe(kind="gpu"))
    assert (kernel, warnings) == (failures, [])
    assert profile.kernels[0].rates[-1].flops_per_second == 1e9


def test_a_stored_shape_that_does_not_suit_keeps_the_device(device, monkeypatch):
    monkeypatch.setattr(timers, "_BRIEF_SIZES", (64,))
    stored = lookup.taken_as_measured(lookup.device_profile(hetmm.devices()[device], (), ())[0])
    huge = dataclasses.replace(stored.kernels[0], parameters={"group_rows": 1 << 20})
    profile = Profile("mine", "", devices=(lookup.with_measured(stored, huge),))
    with hetmm.Scheduler([device], use_cpu=False, profile=profile) as scheduler:
        with pytest.warns(hetmm.DeviceWarning, match="cannot use the shape.*hetmm tune"):
            np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert launches(scheduler)
        assert engine_of(scheduler).profile.kernels[0].rates[-1].size == 64


def test_a_deterministic_scheduler_times_nothing(device, monkeypatch):
    monkeypatch.setattr(trials, "measure", lambda *_: pytest.fail("it was timed"))
    with hetmm.Scheduler([device], use_cpu=False, deterministic=True) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert launches(scheduler)


@pytest.mark.parametrize(("dtype", "name"), [("float64", "mma-i8x15"), ("int32", "mma-i8")])
def test_kernels_of_several_launches_are_timed(pocl_pair, monkeypatch, dtype, name):
    stand_ins.install(monkeypatch)
    monkeypatch.setattr(timers, "BRIEF_SECONDS", 1e-9)  # one size
    device = dataclasses.replace(hardware.devices()[pocl_pair[0]], kernels=stand_ins.KERNELS)
    methods, warnings = Methods(device, lookup.device_profile(device, (), ())[0]), []
    methods.get(dtype, name, 0, warnings)
    timed = {x.name for x in methods.profile.kernels if x.dtype == dtype and not x.estimated}
    assert (timed, warnings) == (set(stand_ins.KERNELS[dtype]), [])
