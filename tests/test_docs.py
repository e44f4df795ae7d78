"""The examples in the manual and in docstrings run, and the manual's links lead somewhere."""

import doctest
import importlib
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import launches, needed, whole_numbers

import hetmm
from experiments.scaling.launcher import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CLUSTERS = ROOT / "docs" / "clusters.md"


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [x for x in PAGES if examples(x) and x != CLUSTERS], ids=lambda x: x.name
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), names)
    assert names.keys() & {"hetmm", "local_multiply"}


def test_the_mpi_examples(tmp_path):
    a, b = whole_numbers((30, 20)), whole_numbers((20, 25), seed=1)
    np.save(tmp_path / "A.npy", a)
    np.save(tmp_path / "B.npy", b)
    code = "\n".join(x for x in examples(CLUSTERS) if "dask" not in x)
    check = "assert (c_block == block(a @ b)).all() and (c_rows == a_rows @ b).all()"
    (tmp_path / "page.py").write_text(f"import os; os.chdir({str(tmp_path)!r})\n{code}\n{check}")
    job = run_python(2, ("-m", "mpi4py", tmp_path / "page.py"), 100)
    assert job.returncode == 0, job.stderr


def test_the_dask_example(tmp_path, monkeypatch):
    zarr, _ = needed("zarr"), needed("dask")
    monkeypatch.chdir(tmp_path)
    a = whole_numbers((30, 30))
    zarr.save_array("A.zarr", a)
    zarr.save_array("B.zarr", -a)
    (code,) = (x for x in examples(CLUSTERS) if "dask" in x)
    exec(code, {})
    np.testing.assert_array_equal(zarr.load("C.zarr"), a @ -a)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("name", ["scheduler", "linalg", "batch", "accel", "profiles.kernels"])
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"hetmm.{name}"))
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("name", ["gram_from_disk", "nearest_neighbours", "shared_weights"])
def test_the_worked_examples_agree_with_numpy(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](300, 64)
    assert re.search(r"hetmm .* s on .+; NumPy .* s", capsys.readouterr().out)


def test_the_covariance_example_survives_a_large_mean():
    covariance = runpy.run_path(str(ROOT / "examples" / "gram_from_disk.py"))["covariance"]
    table = np.random.default_rng(0).normal(3000, 1, (5000, 16)).astype(np.float32)
    with hetmm.Scheduler(devices=[]) as scheduler:
        np.testing.assert_allclose(covariance(table, scheduler), np.cov(table.T), atol=1e-5)


def test_the_covariance_example_does_half_the_product(device):
    covariance = runpy.run_path(str(ROOT / "examples" / "gram_from_disk.py"))["covariance"]
    with hetmm.Scheduler([device], use_cpu=False, recursion_point=64) as scheduler:
        covariance(np.random.default_rng(0).random((64, 512), np.float32), scheduler)
        assert 0 < scheduler.report.engines[0].flops < 0.6 * 2 * 64 * 512**2


def test_the_neighbours_example_reduces_many_tiles_from_a_device(device):
    nearest = runpy.run_path(str(ROOT / "examples" / "nearest_neighbours.py"))["nearest"]
    points = np.random.default_rng(0).standard_normal((900, 32), np.float32)
    with hetmm.Scheduler([device], use_cpu=False, recursion_point=200) as scheduler:
        assert np.array_equal(nearest(points[::3] + 0.01, points, scheduler), range(0, 900, 3))
        assert launches(scheduler) > 1
