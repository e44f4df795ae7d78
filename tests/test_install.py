"""The package as a user gets it: built from a copy of the sources, and run outside the checkout.

Dependencies and build tools come from the running environment, so no network is needed.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
FOLDERS_IN_WHEEL = {
    "hetmm": "hetmm",
    "opencl_kernels": "hetmm/opencl_kernels",
    "device_profiles": "hetmm/device_profiles",
}
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-build-isolation", "--no-deps", "--no-index")
PROGRAM = 'import numpy as np\nnp.save("d.npy", np.load("a.npy") @ np.load("b.npy"))'


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name in FOLDERS_IN_WHEEL:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "setup.cfg", ROOT / "pyproject.toml", *ROOT.glob("README.md")):
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, shutil.copytree(sources, folder / "build"))
    return next(folder.glob("hetmm-*.whl"))


@pytest.fixture(scope="module")
def git_url(sources, tmp_path_factory):
    folder = shutil.copytree(sources, tmp_path_factory.mktemp("git") / "hetmm")
    shutil.copy(ROOT / ".gitignore", folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org")
    for step in ("init", "add --all", "commit --no-gpg-sign --message sources"):
        run(*git, *step.split(), cwd=folder)
    return f"git+{folder.as_uri()}"


def test_wheel_holds_every_source_and_data_file(sources, wheel):
    expected = {
        f"{inside}/{path.relative_to(sources / name).as_posix()}"
        for name, inside in FOLDERS_IN_WHEEL.items()
        for path in (sources / name).rglob("*.*")
        if path.suffix != ".md"
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == expected, "see `packages` and `package_data` in setup.cfg"
    assert "hetmm/py.typed" in packed


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_installed_command_multiplies_on_a_device(origin, request, device, tmp_path):
    site = tmp_path / "site"
    run(
        *PIP, "install", *OFFLINE, "--no-compile", "--target", site, request.getfixturevalue(origin)
    )
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [str(site), *(path for path in inherited if Path(path).resolve() != ROOT)]
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(paths)}}
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 150, 150)).astype(np.float32)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)

    location = run(sys.executable, "-c", "import hetmm; print(hetmm.__file__)", **outside)
    arguments = f"multiply a.npy b.npy -o c.npy --devices {device} --no-cpu".split()
    summary = run(site / "bin" / "hetmm", *arguments, **outside)

    assert Path(location.splitlines()[0]).is_relative_to(site)
    assert "ran on" in summary
    assert "BLAS" not in summary
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), a @ b)

    (tmp_path / "program.py").write_text(PROGRAM)
    arguments = f"run --summary --devices {device} --no-cpu program.py".split()
    summary = run(site / "bin" / "hetmm", *arguments, **outside)

    assert re.search(r"Devices ran [1-9].*  program.py:2\n", summary, re.DOTALL)
    np.testing.assert_array_equal(np.load(tmp_path / "d.npy"), a @ b)
