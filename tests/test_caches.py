"""No state of any cache changes an answer, or keeps a device from running."""

import shutil

from processes import ROOT, Script

MULTIPLY = "assert launches(hetmm.Scheduler([pocl()], use_cpu=False))"
WITHOUT_NUMBA = f"{MULTIPLY}; assert 'numba' not in sys.modules"

USERS_DEFAULTS = dict.fromkeys(
    ("POCL_KERNEL_CACHE", "POCL_CACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")
)


def test_four_processes_fill_the_cache_of_loops_and_spare_the_next_numba(tmp_path, pocl_pair):
    for script in [Script(MULTIPLY, XDG_CACHE_HOME=tmp_path) for _ in range(4)]:
        script.assert_succeeds()
    Script(WITHOUT_NUMBA, XDG_CACHE_HOME=tmp_path).assert_succeeds()

    [file] = (tmp_path / "hetmm").iterdir()
    file.write_bytes(file.read_bytes()[:-1000] + bytes(1000))
    for code in (MULTIPLY, WITHOUT_NUMBA):
        Script(code, XDG_CACHE_HOME=tmp_path).assert_succeeds()


def test_cold_then_truncated_and_unwritable(tmp_path, pocl_pair):
    """One test, because every process compiles for several seconds."""
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    shared = {**USERS_DEFAULTS, "HOME": home}
    # One of them fills the caches that hetmm leaves off, as another program might have.
    careless = {**shared, "POCL_KERNEL_CACHE": "1"}
    for script in [Script(MULTIPLY, **shared), Script("import pyopencl\n" + MULTIPLY, **careless)]:
        script.assert_succeeds()

    files = [path for path in home.rglob("*") if path.is_file()]
    assert {".bc", ".so"} <= {path.suffix for path in files}
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    scratch.mkdir()
    nowhere = {**USERS_DEFAULTS, "HOME": files[0] / "home", "TMPDIR": scratch}
    for script in [
        Script(MULTIPLY, **shared),
        Script(MULTIPLY, root=unwritable_copy(tmp_path / "installed"), **nowhere),
    ]:
        script.assert_succeeds()
    assert not list(scratch.iterdir())


def unwritable_copy(root):
    """A file stands where each cache folder would go. Unlike permissions, that stops root too."""
    for name in ("hetmm", "opencl_kernels", "device_profiles"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(root.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    return root
