"""When a program's products move from BLAS to a GPU that has yet to start. No clock is read."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from machines import H200, machine
from support import launches, whole_numbers

import hetmm
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.runtime.routing import Router
from hetmm.scheduler import session_of

START_SECONDS = H200.devices[0].link.startup_seconds


class Program:
    """Routes products on the H200's machine, and adds up their predicted times."""

    def __init__(self, **options):
        self.host_only = machine(on=H200.host)
        self.listed, self.seconds = False, 0.0
        self.engines = SimpleNamespace(started=False, dismissed=set())
        self.router = Router(session_of(hetmm.Scheduler(**options)).options, self, self.engines)

    @property
    def machine(self):
        self.listed = True
        return machine(*H200.devices, on=H200.host)

    def multiplies_on_blas(self, m, n, k):
        plan = self.router.route(Problem(m, n, k)).plan
        self.seconds += plan.tiling.seconds
        if plan.engines == (BLAS,):
            self.router.spent_on_blas(plan.tiling.seconds, plan.problem.flops)
            return True
        self.seconds += 0 if self.engines.started else START_SECONDS
        self.engines.started = True
        return False


def test_one_modest_product_does_not_even_list_the_devices():
    program = Program()
    assert program.multiplies_on_blas(2048, 2048, 2048)
    assert not program.listed


def test_a_product_that_pays_for_the_start_goes_to_the_gpu_at_once():
    assert not Program().multiplies_on_blas(16384, 16384, 16384)


def test_a_loop_moves_to_the_gpu_and_stays_there():
    program = Program()
    assert program.multiplies_on_blas(4096, 4096, 4096)
    fifty_on_blas = 50 * program.seconds
    on_blas = [program.multiplies_on_blas(4096, 4096, 4096) for _ in range(49)]
    assert on_blas == sorted(on_blas, reverse=True)
    assert program.seconds < fifty_on_blas / 2


def test_products_too_brief_for_any_device_never_pay_for_listing_them():
    program = Program()
    assert all(program.multiplies_on_blas(256, 256, 256) for _ in range(20_000))
    assert program.seconds > 1
    assert not program.listed
    assert program.router.leaves_to_numpy(256, 256, 256, np.dtype("float32"))


@pytest.mark.parametrize("sizes", [(4096, 16, 4096), (8192, 1, 8192)])
def test_what_blas_does_best_never_starts_the_gpu_and_ends_up_unplanned(sizes):
    program = Program()
    assert all(program.multiplies_on_blas(*sizes) for _ in range(10_000))
    assert program.listed
    assert program.router.leaves_to_numpy(*sizes, np.dtype("float32"))


def test_a_deterministic_scheduler_does_not_wait():
    assert not Program(deterministic=True).multiplies_on_blas(2048, 2048, 2048)


def test_a_real_loop_moves_to_the_device(device, tmp_path):
    """The profile has a host so slow that a few small products pay for the start."""
    slow = tuple(dataclasses.replace(x, flops_per_second=1e9) for x in H200.host.float32_blas)
    profile = dataclasses.replace(
        H200,
        host=dataclasses.replace(H200.host, float32_blas=slow, float64_blas=slow),
        devices=(
            dataclasses.replace(H200.devices[0], name=hetmm.devices()[device].name, driver=""),
        ),
    )
    a, b = whole_numbers((300, 300)), whole_numbers((300, 300), seed=1)
    with hetmm.Scheduler([device], profile=profile) as scheduler:
        scheduler.plan(300, 300, 300)  # once the devices are listed, predictions alone decide
        on_device = []
        for _ in range(6):
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            on_device.append(launches(scheduler) > 0)
    assert on_device == [False] * 2 + [True] * 4
