"""No state of any cache changes an answer, or keeps a device from running."""

import shutil
from types import SimpleNamespace

import pyopencl as cl
import pytest
from processes import ROOT, Script

import hetmm
from hetmm.engines.opencl import discovery, driver_caches
from hetmm.engines.opencl.kernels import programs

MULTIPLY = "assert launches(hetmm.Scheduler([pocl()], use_cpu=False))"
WITHOUT_NUMBA = f"{MULTIPLY}; assert 'numba' not in sys.modules"

USERS_DEFAULTS = dict.fromkeys(
    ("POCL_KERNEL_CACHE", "POCL_CACHE_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")
)


@pytest.mark.slow
def test_four_processes_fill_the_cache_of_loops_and_spare_the_next_numba(tmp_path, pocl_pair):
    for script in [Script(MULTIPLY, XDG_CACHE_HOME=tmp_path) for _ in range(4)]:
        script.assert_succeeds()
    Script(WITHOUT_NUMBA, XDG_CACHE_HOME=tmp_path).assert_succeeds()

    [file] = (tmp_path / "hetmm").glob("loops-*")
    file.write_bytes(file.read_bytes()[:-1000] + bytes(1000))
    for code in (MULTIPLY, WITHOUT_NUMBA):
        Script(code, XDG_CACHE_HOME=tmp_path).assert_succeeds()


@pytest.mark.slow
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


def test_a_gpus_kernels_are_compiled_once_where_its_driver_may_keep_none(tmp_path, monkeypatch):
    """The driver is a mock, whose binary is its version and the source."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)

    def compiles(source="a", driver="1", platform="AMD APP", refuses=False):
        def build(binary):
            if binary and refuses:
                raise cl.RuntimeError("invalid binary")
            assert binary in (None, expected)
            return SimpleNamespace(binaries=[expected], compiled=binary is None)

        device = SimpleNamespace(type=cl.device_type.GPU, name="gfx1030", driver_version=driver)
        device.platform = SimpleNamespace(name=platform, version="2.1")
        expected = (driver + source).encode()
        return driver_caches.built(SimpleNamespace(devices=[device]), source, build).compiled

    assert [compiles(), compiles()] == [True, False]
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert [compiles(), compiles()] == [True, False]
    assert compiles(source="b")
    assert compiles(driver="2")
    assert compiles(refuses=True)
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-g")
    assert compiles()
    assert [compiles(platform="NVIDIA CUDA") for _ in range(2)] == [True, True]


def test_a_program_is_built_from_its_cached_binary(tmp_path, monkeypatch, pocl_pair):
    """PoCL builds both, while the cache takes it for a GPU."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(driver_caches, "cl", SimpleNamespace(**vars(cl)))
    driver_caches.cl.device_type = SimpleNamespace(CPU=0)
    monkeypatch.setattr(programs, "source_of", lambda *_: "__kernel void nothing() {}")
    handle = discovery.context(hetmm.devices()[pocl_pair[0]]).devices[0]
    first, second = (programs.load_program(cl.Context([handle]), [], {}) for _ in range(2))
    assert first.source
    assert not second.source
    assert second.kernel_names == "nothing"
