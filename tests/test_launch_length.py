"""No launch is planned that could trip a display's watchdog."""

import dataclasses

import pytest
from machines import gpu, machine

from hetmm.planning import planner
from hetmm.planning.shapes import Problem, Side
from hetmm.profiles.schema import KernelProfile, Rate


def longest_launch(device, problem):
    """Its kernel and its flops."""
    (blocking,) = planner.plan(machine(device, use_cpu=False), problem).tiling.blockings.values()
    return blocking.kernel, 2 * blocking.shape.entries * blocking.depth


@pytest.mark.parametrize("speed", [1e8, 1e9, 1e10, 1e12])
@pytest.mark.parametrize("n", [1536, 4096, 16384])
def test_on_a_slow_device(speed, n):
    _, flops = longest_launch(gpu(flops_per_second=speed), Problem(n, n, n))
    assert flops / speed <= 0.5


def test_a_kept_operand_keeps_its_tiles_and_takes_short_steps():
    problem = Problem(4096, 4096, 4096, left=Side(kept=True))
    assert longest_launch(gpu(flops_per_second=2e9), problem)[1] / 2e9 <= 0.5


def test_if_the_guard_sends_it_to_a_far_slower_kernel():
    speeds = {"portable": 5e10, "mma-i8x15": 1.5e13}
    kernels = tuple(KernelProfile(x, "float64", (Rate(1024, top),)) for x, top in speeds.items())
    card = dataclasses.replace(gpu(memory_bytes=24 << 30), kernels=kernels)
    kernel, flops = longest_launch(card, Problem(16384, 16384, 16384, "float64", 8))
    assert kernel == "mma-i8x15"
    assert flops / speeds["portable"] <= 0.5
