"""The architecture's rules on who may import what."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import hetmm

PACKAGE = Path(hetmm.__file__).parent

LAYERS = (
    ("cli", "tuning"),
    ("batch", "mpi", "dask", "accel", "linalg"),
    ("scheduler",),
    ("runtime",),
    ("engines",),
    ("operands",),
    ("planning",),
    ("profiles", "host"),
    ("errors", "resources", "tables", "units"),
)
"""From the top down."""


@functools.cache
def imports_of(path):
    return list(_imports_of(path))


def _imports_of(path):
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
        ("llvmlite", ("host/", "accel/gates.py")),
        ("mpi4py", ("mpi/", "cli/multiply_mpi.py")),
        ("dask", ("dask/",)),
        ("hetmm.tuning", ("tuning/", "cli/")),
    ],
)
def test_each_dependency_has_one_home(name, allowed):
    found = importers(name)
    assert found
    assert [path for path in found if not path.startswith(allowed)] == []


@pytest.mark.parametrize("part", [part for layer in LAYERS for part in layer])
def test_a_part_imports_only_from_its_own_layer_and_those_below(part):
    rank = next(index for index, layer in enumerate(LAYERS) if part in layer)
    found = {path.partition("/")[0].removesuffix(".py") for path in importers(f"hetmm.{part}")}
    allowed = {"__init__", "__main__"}.union(*LAYERS[: rank + 1])
    assert found <= allowed


def test_every_part_has_a_layer():
    parts = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))}
    assert parts - {"opencl_kernels", "device_profiles"} == set().union(*LAYERS)


@pytest.mark.parametrize(
    ("part", "barred"),
    [
        ("planning/", ("numpy", "os", "pathlib", "hetmm.host", "hetmm.profiles.files")),
        ("runtime/", ("hetmm.engines.opencl",)),
        ("", ("experiments", "tests", "cupy", "torch")),
    ],
)
def test_what_a_part_does_without(part, barred):
    assert [path for name in barred for path in importers(name) if path.startswith(part)] == []


def test_only_the_top_layer_imports_the_public_package_itself():
    users = [path for path in PACKAGE.rglob("*.py") if "hetmm" in set(imports_of(path))]
    assert {path.relative_to(PACKAGE).parts[0] for path in users} <= set(LAYERS[0])


def test_experiments_import_nothing_of_the_commands():
    paths = list((PACKAGE.parent / "experiments").rglob("*.py"))
    assert paths
    assert [x for x in paths if any(name.startswith("hetmm.cli") for name in imports_of(x))] == []


@pytest.mark.parametrize("part", [*LAYERS[0], *LAYERS[1]])
def test_no_front_end_touches_a_private_member(part):
    def is_private(name):
        documented = ("_replace", "_asdict", "_getframe")
        return name.startswith("_") and not name.endswith("__") and name not in documented

    touched = []
    for path in (PACKAGE / part).rglob("*.py"):
        ours = (name for name in imports_of(path) if name.startswith("hetmm."))
        touched += [name for name in ours if any(map(is_private, name.split(".")))]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                touched += [ast.unparse(node)] * (ast.unparse(node.value) != "self")
    assert touched == []


@pytest.mark.parametrize("part", [*LAYERS[0], *LAYERS[1], *LAYERS[2]])
def test_no_front_end_reaches_through_a_session(part):
    parts, reached = {"router", "inventory", "recorder", "roster", "plans", "starter", "runner"}, []
    for path in [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):  # plans and reports have `engines` too
                of_session = "session" in ast.unparse(node.value).rpartition(".")[2]
                if node.attr in parts or (node.attr == "engines" and of_session):
                    reached.append(f"{path.name}: {ast.unparse(node)}")
    assert reached == []


def test_the_runtime_has_no_circle_of_imports():
    paths = {f"hetmm.runtime.{x.stem}": x for x in (PACKAGE / "runtime").glob("*.py")}
    needs = {
        name: {x for x in paths if any(f"{y}.".startswith(f"{x}.") for y in imports_of(path))}
        for name, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("hetmm.runtime.engines") < order.index("hetmm.runtime.job")


def test_importing_hetmm_loads_nothing_heavy():
    heavy = {"pyopencl", "numba", "llvmlite", "rich", "mpi4py", "dask"}
    code = f"import sys, hetmm; print(*{heavy} & set(sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert loaded.split() == []
