"""What the summary says of calls that hetmm missed, of starting, and of a GPU that is not there."""

import os
import re
import sys

import numpy as np
import pytest
import scipy.linalg as sl
from factors import forced
from processes import PYTHONPATH, Script

import hetmm
from hetmm.accel import dispatch, prospects, sites
from hetmm.accel.summary import Summary
from hetmm.planning.factorizations import Workload

LINE = "program.py", 7


@pytest.fixture
def s(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_LONG_SECONDS", 0)
    with forced(device) as scheduler:
        yield scheduler


def product(n, dtype="float64"):
    return sites.Multiplied(((n, n), (n, n)), (np.dtype(dtype),) * 2)


def without_a_device(*calls):
    summary = Summary()
    for number, (called, seconds) in enumerate(calls):
        summary.add((("program.py", number + 1), called), "BLAS", "", seconds)
        summary._start -= seconds
    return summary.text(lambda: True, [])


@pytest.mark.parametrize(
    ("call", "told", "why"),
    [
        (lambda a: np.linalg.eig(a), "eig of 60×60", "hetmm has no eig"),
        (lambda a: sl.schur(a), "schur of 60×60", "hetmm has no schur"),
        (lambda a: sl.solveh_banded(a[:1] ** 2, a), "solveh_banded of 1×60 and 60×60", "has no"),
        (lambda a: sl.qr(a, pivoting=True), "qr of 60×60", "these options"),
        (lambda a: np.einsum("ij,ij->i", a, a), "einsum of 60×60 and 60×60", "no matrix product"),
    ],
)
def test_a_long_call_that_stayed_on_the_cpu_is_told_by_line(s, call, told, why):
    a = np.random.default_rng(0).normal(size=(60, 60))
    with hetmm.accelerate(s) as acceleration:
        call(a)
    _, count, place, work, reason = acceleration.summary().splitlines()[:5]
    assert "could not take 1 long call" in count
    assert place.endswith(f"test_summary.py:{call.__code__.co_firstlineno}")
    assert work.strip() == f"1 call on the CPU: {told}"
    assert why in reason


def test_brief_calls_are_not_told(s, monkeypatch):
    monkeypatch.setattr(dispatch, "_LONG_SECONDS", 1000)
    with hetmm.accelerate(s) as acceleration:
        np.linalg.eig(np.eye(5))
    assert "Small calls" in acceleration.summary()


def test_a_missed_call_is_not_charged_for_the_calls_within_it(s, monkeypatch):
    clock = iter([0.0, 10.0])
    monkeypatch.setattr(dispatch, "perf_counter", lambda: next(clock))
    dispatcher = dispatch.Dispatcher(hetmm.scheduler.session_of(s))
    with dispatcher.missing("expm", (), ""):
        dispatcher.summary.add((LINE, product(9)), "BLAS", "", 7.0)
    assert sorted(row.seconds for row in dispatcher.summary.rows.values()) == [3, 7]


@pytest.mark.parametrize("call", [lambda a: a @ a, np.linalg.cholesky])
def test_starting_is_shown_apart(s, call):
    a = np.eye(60) + 1
    with hetmm.accelerate(s) as first:
        call(a)
    with hetmm.accelerate(s) as second:
        call(a)
    assert "Waiting for the devices to start took" in first.summary()
    assert "Waiting" not in second.summary()


def test_starting_is_no_part_of_a_lines_time():
    summary = Summary()
    summary.add((LINE, product(9)), "GPU", "", 5.0, launches=1, starting_seconds=3.0)
    text = summary.text(bool, [])
    assert re.search(r"start took 3(\.0*)? s", text)
    assert re.search(r" 2(\.0*)? s  program.py:7", text)


def test_with_no_device_it_tells_what_a_gpu_would_take():
    cholesky = sites.Factored("cholesky", Workload("cholesky", "float64", 16384, 16384, 0, 1))
    text = without_a_device((product(16384), 60.0), (cholesky, 20.0), (product(64), 1e-5))
    assert "There is no GPU or accelerator in use" in text
    assert re.search(r"calls that took (80.* s|1.* min.*) would take about \d+ ms", text)
    assert text.count("On an NVIDIA H100") == 2
    assert all("(simulated)" in line for line in text.splitlines() if "H100" in line)


def test_it_promises_nothing_to_a_program_that_cannot_repay_a_start():
    assert "too brief to repay" in without_a_device((product(2048), 0.2))


def test_the_prospect_is_of_the_published_order():
    assert 0.1 < prospects.seconds_on_a_gpu(product(16384), 60.0) < 0.4


def test_asking_for_a_summary_adds_nothing_to_it():
    a = np.ones((300, 300), "int32")
    with hetmm.Scheduler([]) as scheduler, hetmm.accelerate(scheduler) as acceleration:
        a @ a
        prospects._scheduler.cache_clear()
        assert "no GPU" in acceleration.summary()
        assert "saw 1 product" in acceleration.summary()


def test_a_package_with_its_own_blas_is_named(s, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyscf", object())
    with hetmm.accelerate(s) as acceleration:
        assert "in pyscf's own compiled code" in acceleration.summary()


def test_tables_for_a_notebook_are_escaped(s):
    summary = Summary()
    summary.add((("<b>.py", 1), product(9)), "GPU", "a < b", 1.0, launches=1)
    html = summary.text(bool, [])._repr_html_()
    assert "&lt;b&gt;.py:1" in html
    assert "a &lt; b" in html


def test_an_inverse_is_told_with_one_shape():
    workload = Workload("solve", "float64", 9, 9, sides=9)
    assert str(sites.Factored("inv", workload)) == "inv of 9×9, float64"
    assert str(sites.Factored("solve", workload)) == "solve of 9×9 and 9×9, float64"


def test_a_library_that_comes_by_pythonpath_counts_for_its_caller(tmp_path):
    """As a cluster's modules provide them."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text("def square(a): return a @ a")
    script = """
        import library
        with hetmm.accelerate() as acceleration:
            library.square(ONES)
        summary = acceleration.summary()
        assert "<string>:" in summary and "library.py" not in summary, summary
    """
    Script(script, PYTHONPATH=os.pathsep.join([PYTHONPATH, str(folder)])).assert_succeeds()
