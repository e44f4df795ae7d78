"""By default LAPACK gets what is small, and a device is started for what is not."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from factors import definite, ran_on_devices
from machines import H200
from numpy.testing import assert_allclose, assert_array_equal
from support import launches, wait_until

import hetmm
from hetmm import linalg
from hetmm.engines.precompiling import Compilation
from hetmm.planning import factorizations, planner
from hetmm.planning.factorizations import CHOLESKY, SOLVE, TRIANGLE, Workload
from hetmm.profiles.schema import Rate
from hetmm.runtime import inventory, race, routing, starting
from hetmm.scheduler import session_of

A = definite(620)

pytestmark = pytest.mark.filterwarnings("error::hetmm.DeviceWarning")


@pytest.fixture
def s(device, monkeypatch):
    """By its profile, which nothing corrects, LAPACK takes a second over A."""
    monkeypatch.setattr(inventory, "is_plainly_wrong", lambda _: False)
    monkeypatch.setattr(race.Race, "observe", lambda *_: None)
    monkeypatch.setattr(starting, "has_built_anything", lambda: False)  # or it might wait
    host = dataclasses.replace(H200.host, float64_blas=(Rate(64, 1e8),))
    card = dataclasses.replace(H200.devices[0], name=hetmm.devices()[device].name, driver="")
    profile = dataclasses.replace(H200, host=host, devices=(card,))
    with hetmm.Scheduler([device], profile=profile) as scheduler:
        yield scheduler


def started(s):
    assert_array_equal(linalg.cholesky(A, scheduler=s), np.linalg.cholesky(A))
    assert not launches(s)
    assert "starting" in s.report.reason
    wait_until(lambda: not session_of(s).roster.is_starting, "the start does not end", 120)


def test_lapack_answers_until_the_device_and_its_leaves_are_ready(s, monkeypatch):
    started(s)
    monkeypatch.setattr(Compilation, "begin", lambda _: True)
    assert_array_equal(linalg.cholesky(A, scheduler=s), np.linalg.cholesky(A))
    assert "being compiled" in s.report.reason
    monkeypatch.setattr(Compilation, "begin", lambda _: False)
    assert_allclose(linalg.cholesky(A, scheduler=s), np.linalg.cholesky(A), atol=1e-12)
    assert ran_on_devices(s)
    assert s.report.engines[0].name in s.report.reason

    for small in A[:60, :60], np.broadcast_to(A[:8, :8], (90_000, 8, 8)):
        assert_array_equal(linalg.inv(small, scheduler=s), np.linalg.inv(small))
        assert [x.kind for x in s.report.engines] == ["blas"]


def test_calls_that_lapack_does_briefly_are_soon_passed_unseen(monkeypatch):
    monkeypatch.setattr(routing, "_UNSEEN_SECONDS", 60)
    with hetmm.Scheduler([]) as s:
        reasons = [(linalg.inv(A, scheduler=s), s.report.reason)[1] for _ in range(3)]
        linalg.inv(definite(700), scheduler=s)
        assert ["too brief" in x for x in (*reasons, s.report.reason)] == [
            False,
            False,
            True,
            False,
        ]


def test_small_calls_load_no_driver_and_numpys_need_no_scipy():
    code = (
        "import sys, hetmm, numpy as np; a = np.eye(500)\n"
        "for n in 4, 500: hetmm.linalg.solve(a[:n, :n], a[0, :n])\n"
        "print(*{'pyopencl', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize(
    ("workload", "least_gain", "most_gain"),
    [
        (Workload(CHOLESKY, "float64", 16384, 16384), 20, 300),
        (Workload(SOLVE, "float64", 4096, 4096, 16), 3, 30),
        (Workload(SOLVE, "float64", 450, 450, 1, 100), 0, 1),
        (Workload(TRIANGLE, "float32", 2048, 2048, 1), 0, 1),
    ],
)
def test_the_first_guesses_rank_an_h200_as_measurement_does(workload, least_gain, most_gain):
    session, (m, n, k, count) = session_of(hetmm.Scheduler(profile=H200)), workload.sizes
    problem = dataclasses.replace(session.plan(m, n, k, workload.dtype).problem, count=count)
    card = dataclasses.replace(session.inventory.described, use_cpu=False)
    on_lapack, on_card = (
        factorizations.seconds(workload.operation, planner.plan(machine, problem))
        for machine in (dataclasses.replace(card, accelerators=(), use_cpu=True), card)
    )
    assert least_gain < on_lapack / on_card < most_gain
