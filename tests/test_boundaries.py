"""The architecture's rules on who may import what."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import hetmm

PACKAGE = Path(hetmm.__file__).parent


def imports_of(path):
    """Every dotted name that a module imports, at any depth."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers(name):
    """The modules, by their paths in the package, that import `name` or anything in it."""
    return {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(f"{each}.".startswith(f"{name}.") for each in imports_of(path))
    }


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("pyopencl", ("engines/opencl/",)),
        ("numba", ("host/",)),
        ("llvmlite", ("host/",)),
        ("mpi4py", ("mpi/", "cli/multiply_mpi.py")),
        ("dask", ("dask/",)),
        ("hetmm.tuning", ("tuning/", "cli/")),
    ],
)
def test_each_dependency_has_one_home(name, allowed):
    found = importers(name)
    assert found
    assert [path for path in found if not path.startswith(allowed)] == []


@pytest.mark.parametrize(
    ("part", "barred"),
    [
        ("planning/", ("numpy", "hetmm.engines", "hetmm.runtime", "hetmm.operands", "hetmm.host")),
        ("operands/", ("hetmm.engines", "hetmm.runtime")),
        ("engines/", ("hetmm.runtime", "hetmm.scheduler")),
        ("runtime/", ("hetmm.engines.opencl", "hetmm.scheduler")),
        ("", ("experiments", "tests", "cupy", "torch")),
    ],
)
def test_imports_go_one_way(part, barred):
    assert [path for name in barred for path in importers(name) if path.startswith(part)] == []


def test_importing_hetmm_loads_nothing_heavy():
    heavy = {"pyopencl", "numba", "llvmlite", "rich", "mpi4py", "dask"}
    code = f"import sys, hetmm; print(*{heavy} & set(sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert loaded.split() == []
