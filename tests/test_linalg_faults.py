"""A factorization survives its device, and leaves its arguments whole when it is cut short."""

import warnings

import numpy as np
import pyopencl as cl
import pytest
import scipy.linalg
from factors import PLACES, USUAL, definite, forced, gaussian, lu_error, ran_on_devices
from faults import STEPS, Saboteur, watch_buffers
from numpy.testing import assert_allclose, assert_array_equal

import hetmm
from hetmm import linalg
from hetmm.engines.opencl.kernels import leaf_trials
from hetmm.errors import EngineFault
from hetmm.runtime.copying import Copying

A = np.asfortranarray(gaussian(420, 420))


@pytest.fixture
def saboteur(monkeypatch):
    return Saboteur(monkeypatch)


def survives(s):
    """Factors A in place, with one warning."""
    a = A.copy("F")
    with pytest.warns(hetmm.DeviceWarning) as caught:
        factors, pivots = linalg.lu_factor(a, overwrite_a=True, scheduler=s)
    assert len(caught) == 1
    assert factors is a
    assert lu_error(A, factors, pivots) < USUAL
    return str(caught[0].message)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("place", PLACES)
def test_a_device_that_dies_at_any_step_costs_one_warning(discrete, saboteur, step, place):
    with hetmm.Scheduler([discrete], k0=0, memory_limit=PLACES[place]) as s:
        linalg.lu_factor(A[:40, :40], scheduler=s)
        saboteur.arm(step, range(1, 10**6))
        assert "failed" in survives(s)
        assert "blas" in [x.kind for x in s.report.engines]


def test_a_fault_at_the_last_download_finds_the_input_whole(each_link, saboteur):
    with hetmm.Scheduler([each_link], k0=0) as s:
        linalg.lu_factor(A, scheduler=s)
        saboteur.arm(None, ())
        linalg.lu_factor(A, scheduler=s)
        saboteur.arm("download", [saboteur.counts["download"] - 1])
        survives(s)


def test_a_second_device_takes_over(pocl_pair, saboteur):
    with hetmm.Scheduler(pocl_pair, use_cpu=False) as s:
        linalg.lu_factor(A, scheduler=s)
        saboteur.arm("launch", [1])
        survives(s)
        assert len(s.report.engines) == 2
        assert ran_on_devices(s)


def test_with_no_device_left_and_no_cpu_the_input_is_whole(device, saboteur):
    with forced(device) as s:
        linalg.lu_factor(a := A.copy("F"), scheduler=s)
        saboteur.arm("download", range(10**6))
        with pytest.raises(hetmm.DeviceError, match="sabotage"):
            linalg.lu_factor(a, overwrite_a=True, scheduler=s)
    assert_array_equal(a, A)


def test_a_device_with_less_memory_than_it_claims_takes_pieces(device, monkeypatch):
    def refuse(alive, size_bytes):
        if sum(alive.values()) + size_bytes > A.nbytes:
            raise cl.MemoryError("sabotage")

    with forced(device) as s:
        linalg.lu_factor(A[:9, :9], scheduler=s)
        watch_buffers(monkeypatch, refuse)
        assert "ran out of memory" in survives(s)
        assert ran_on_devices(s)


def test_buffers_never_pass_the_limit(device, monkeypatch):
    peaks = []
    with forced(device, 1 << 20) as s:
        linalg.inv(A[:9, :9], scheduler=s)
        watch_buffers(monkeypatch, lambda alive, size: peaks.append(sum(alive.values()) + size))
        for n in 200, 300, 150:
            linalg.inv(A[:n, :n], scheduler=s)
    assert 1 << 19 < max(peaks) <= 1 << 20


def test_with_no_room_for_a_working_copy_lapack_works_in_place(device, monkeypatch):
    def no_room(*_):
        raise MemoryError

    monkeypatch.setattr(Copying, "empty", no_room)
    with forced(device) as s:
        factors, _ = linalg.lu_factor(a := A.copy("F"), overwrite_a=True, scheduler=s)
    assert factors is a
    assert_array_equal(a, scipy.linalg.lu_factor(A)[0])


def test_leaves_that_fail_their_check_leave_the_device_its_products(device, monkeypatch):
    def fail(*_):
        raise EngineFault("wrong sums")

    monkeypatch.setattr(leaf_trials, "checked", fail)
    with forced(device) as s:
        assert "wrong sums" in survives(s)
        s.matmul(A, A)
        assert ran_on_devices(s)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("share", [0, 0.5, 0.95])
def test_ctrl_c_leaves_the_input_whole_and_the_device_sound(each_link, place, share):
    def progress(done, total):
        if armed and done > share * total:
            raise armed.pop()

    armed, a, positive = [KeyboardInterrupt], A.copy("F"), definite(300)
    with forced(each_link, PLACES[place], progress=progress) as s, warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(KeyboardInterrupt):
            linalg.lu_factor(a, overwrite_a=True, scheduler=s)
        assert_array_equal(a, A)
        factor = linalg.cholesky(positive, scheduler=s)
        assert ran_on_devices(s)
    assert_allclose(factor @ factor.T, positive, atol=1e-12)
