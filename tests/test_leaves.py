"""The kernels for a matrix that stays on a device: their two forms of LU, and Oclgrind's view."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
import scipy.linalg
from factors import USUAL, definite, forced, gaussian, lu_error, ran_on_devices
from numpy.testing import assert_allclose, assert_array_equal
from support import program

import hetmm
from hetmm import linalg
from hetmm.engines.opencl import resident
from hetmm.engines.opencl.kernels import leaf_trials, leaves, trials
from hetmm.engines.opencl.kernels.building import build
from hetmm.engines.opencl.kernels.leaves import Leaves
from hetmm.engines.opencl.kernels.multiply import Layout, Panel, Target
from hetmm.errors import EngineFault


def change_leaves(monkeypatch, **fields):
    checked = leaf_trials.checked

    def changed(*arguments):
        vars(built := checked(*arguments)).update(fields)
        made.append(built)
        return built

    made = []
    monkeypatch.setattr(leaf_trials, "checked", changed)
    return made


def test_the_search_for_a_pivot_passes_65536_rows(device):
    a = gaussian(70_001, 35, dtype="float32")
    a[70_000, 0] = a[66_000, 1] = a[69_000, 34] = 100
    with forced(device) as s:
        factors, pivots = linalg.lu_factor(a, scheduler=s)
        assert ran_on_devices(s)
    assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1])
    assert lu_error(a, factors, pivots) < USUAL


def test_a_wait_that_expires_is_found_and_the_portable_form_redoes_the_work(device, monkeypatch):
    """A CPU runs few work-groups at once, and on a GPU some must be later than others."""
    made, a = change_leaves(monkeypatch, groups_together=256, patience=0), gaussian(65_000, 6)
    with forced(device) as s:
        with pytest.warns(hetmm.DeviceWarning, match="did not run its work-groups together"):
            factors, pivots = linalg.lu_factor(a, scheduler=s)
        assert ran_on_devices(s)
    assert made[0].groups_together == 0
    assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1])
    assert lu_error(a, factors, pivots) < USUAL


def test_a_wait_of_qrs_that_expires_is_found_too(device, monkeypatch):
    change_leaves(monkeypatch, groups_together=128, patience=0)
    a = gaussian(65_000, 6)
    with forced(device) as s, pytest.warns(hetmm.DeviceWarning, match="work-groups together"):
        r = linalg.qr(a, "r", scheduler=s)
    assert_allclose(r, np.linalg.qr(a, "r"), atol=1e-11)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("together", [0, 1])
def test_both_forms_of_qr_are_lapacks(device, monkeypatch, together, dtype):
    change_leaves(monkeypatch, groups_together=together)
    a, scales = gaussian(500, 70, dtype=dtype), np.geomspace(1e-200, 1e200, 70)
    a[1:, 0] = a[:, 40] = 0
    with forced(device) as s:
        (q, r), expected = linalg.qr(a * scales, scheduler=s), np.linalg.qr(a)
        assert ran_on_devices(s)
    assert_allclose(q, expected[0], atol=1e-13)
    assert_allclose(r / scales, expected[1], atol=1e-12)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
def test_both_forms_of_lu_choose_the_same_pivots(device, monkeypatch):
    a, found = gaussian(5000, 100), []
    for fields in {}, {"groups_together": 0}:
        change_leaves(monkeypatch, **fields)
        with forced(device) as s:
            found.append(linalg.lu_factor(a, scheduler=s))
    assert_array_equal(found[0][1], found[1][1])
    assert_allclose(found[0][0], found[1][0], atol=1e-12)


def test_a_device_that_allows_only_small_groups_gets_them(device, monkeypatch):
    self_check, a = leaf_trials.self_check, definite(200)

    def only_small(queue, built):
        if built.group_size > 64:
            raise EngineFault("too many registers")
        self_check(queue, built)

    monkeypatch.setattr(leaf_trials, "self_check", only_small)
    with forced(device) as s:
        assert_allclose(linalg.inv(a[::-1], scheduler=s), np.linalg.inv(a[::-1]), atol=1e-14)
        assert_allclose(linalg.cholesky(a, scheduler=s), np.linalg.cholesky(a), atol=1e-13)
        assert ran_on_devices(s)


def test_the_self_check_finds_a_wrong_kernel(device, monkeypatch):
    monkeypatch.setattr(Leaves, "subtract", lambda self, c, a, b: self.assign(c, None, shift=1))
    with forced(device) as s, pytest.warns(hetmm.DeviceWarning, match="failed their self-check"):
        linalg.inv(definite(9), scheduler=s)


def test_updates_longer_than_a_launch_are_cut(device, monkeypatch):
    monkeypatch.setattr("hetmm.planning.residence._EDGES", [96])
    monkeypatch.setattr(resident, "_COMMANDS_AHEAD", 3)
    a = definite(300, "complex128")
    with forced(device) as s:
        assert_allclose(linalg.cholesky(a, scheduler=s), np.linalg.cholesky(a), atol=1e-13)
        assert_allclose(linalg.inv(a[::-1], scheduler=s), np.linalg.inv(a[::-1]), atol=1e-14)


# Oclgrind


def simulate():
    """Runs inside Oclgrind. The self-check launches every kernel, on buffers of the exact size."""
    [device] = cl.get_platforms()[0].get_devices()
    assert "Oclgrind" in device.name
    queue = cl.CommandQueue(context := cl.Context([device]))

    def buffer(array):
        return cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    built = Leaves(context, np.dtype("complex128"), leaves.GROUP_SIZES[-1])
    leaf_trials.self_check(queue, built)

    # The leaf in one launch, with one work-group: several would race through their posts by design.
    built.groups_together, given = 1, gaussian(50, 5, dtype="complex128")
    notes = leaves.Notes(*(buffer(np.zeros(x, np.uint8)) for x in leaves.Notes.sizes_bytes(50)))
    view = leaves.View(matrix := buffer(given), 0, 5, 1, 50, 5)
    trials.run(queue, [*built.lu(view, 0, notes), built.interchange(view, range(5), False, notes)])
    cl.enqueue_copy(queue, factors := np.empty_like(given), matrix)
    assert_allclose(factors, scipy.linalg.lu_factor(given)[0], atol=1e-13)
    r, triangle = (leaves.View(buffer(np.zeros((5, 5), given.dtype)), 0, 5, 1, 5, 5) for _ in "rn")
    trials.run(queue, built.qr(view._replace(buffer=buffer(given)), r, triangle, 100, notes))
    cl.enqueue_copy(queue, factors[:5], r.buffer)
    assert_allclose(factors[:5], np.linalg.qr(given, "r"), atol=1e-13)

    # A complex view that ends where its buffer does, as both factors and as the tile.
    kernel = build(context, "portable", np.dtype("float32"))
    matrix = buffer(gaussian(7, 7, dtype="complex64"))
    layouts = (Layout(1, 5 * x, 10, x == 1, x, 0, 32, 14, True, 1) for x in (1, 2))
    panels = [Panel(cl.Buffer(context, 0, kernel.panel_bytes(x)), x) for x in layouts]
    trials.run(queue, [launch for x in panels for launch in kernel.prepare(matrix, x)])
    trials.run(queue, kernel.multiply(*panels, Target(matrix, True, origin=32, pitch=14)))


def test_oclgrind_finds_no_overrun_or_race(tmp_path):
    log, tests = tmp_path / "oclgrind.log", Path(__file__).parent
    script = (
        f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\n"
        "import test_leaves; test_leaves.simulate()"
    )
    command = [program("oclgrind"), "--data-races", "--uniform-writes", "--log", log]
    subprocess.run([*command, sys.executable, "-c", script], check=True)
    assert log.read_text() == ""
