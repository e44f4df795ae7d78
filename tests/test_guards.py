"""Blocks that a guard refuses go to the fallback, a pair at a time, with a stand-in kernel."""

import copy

import numpy as np
import pytest
from routes import total
from support import whole_numbers

import hetmm
from hetmm.engines.opencl.kernels import trials
from hetmm.profiles.kernels import KERNELS

FAST = "mma-bf16x6"


@pytest.fixture
def guarded(each_link, pretend, monkeypatch):
    """A device whose best kernel is the portable one, under that name and with its guard."""
    build = trials.build

    def in_disguise(context, name, real, *_):
        kernel = copy.copy(build(context, "portable", real))
        kernel.name, kernel.guard = name, KERNELS[name].guard
        return kernel

    monkeypatch.setattr(trials, "build", in_disguise)
    pretend(each_link, kernels={"float32": (FAST, "portable")})
    return each_link


@pytest.mark.parametrize("options", [{}, {"memory_limit": 2 << 20}, {"winograd": 1}])
@pytest.mark.parametrize("seed", range(3))
def test_only_the_pairs_with_a_refused_block_change_kernel(guarded, seed, options):
    a, b = whole_numbers((400, 400), seed=seed), whole_numbers((400, 400), seed=9)
    random = np.random.default_rng(seed)
    with hetmm.Scheduler([guarded], use_cpu=False, recursion_point=100, **options) as scheduler:
        scheduler.matmul(a, b)
        assert scheduler.report.engines[0].kernel == FAST
        launches = total(scheduler, "launches")
        for operand in a, b:
            operand[tuple(random.integers(400, size=2))] = np.nan
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            assert set(scheduler.report.engines[0].kernel.split("+")) == {FAST, "portable"}
            assert total(scheduler, "launches") == launches


def test_a_kept_block_changes_kernel_and_changes_back(guarded):
    a, b = whole_numbers((90, 80)), whole_numbers((80, 70), seed=1)
    with hetmm.Scheduler([guarded], use_cpu=False) as scheduler, scheduler.keep(a) as kept:
        for other, kernel in (b, FAST), (b * np.nan, "portable"), (b, FAST):
            np.testing.assert_array_equal(scheduler.matmul(kept, other), a @ other)
            assert scheduler.report.engines[0].kernel == kernel


def test_a_direct_call_gives_way_to_the_fallback(guarded):
    a, b = whole_numbers((64, 64)), whole_numbers((64, 64), seed=1)
    with hetmm.Scheduler([guarded], use_cpu=False) as scheduler:
        for left, kernel in [(a, FAST)] * 4 + [(a * np.nan, "portable")] * 2 + [(a, FAST)] * 3:
            np.testing.assert_array_equal(scheduler.matmul(left, b), left @ b)
            assert scheduler.report.engines[0].kernel == kernel
