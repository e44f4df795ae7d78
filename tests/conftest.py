"""The devices that tests run on, and an environment that keeps the user's own files out of them."""

import dataclasses
import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest

# Subprocesses inherit these. PoCL's cache is on, because each cold compile takes seconds.
_home = tempfile.TemporaryDirectory(prefix="hetmm-tests-")
os.environ["POCL_DEVICES"] = "pthread pthread"
os.environ["POCL_KERNEL_CACHE"] = "1"
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their controller's
    os.environ["POCL_CACHE_DIR"] = str(Path(_home.name, "pocl"))
os.environ["XDG_CONFIG_HOME"] = str(Path(_home.name, "config"))
os.environ.pop("HETMM_DEVICES", None)
# scikit-learn would export FALSE, with which MKL hangs in the forked child of a subprocess.
os.environ["KMP_INIT_AT_FORK"] = "TRUE"

# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

import hetmm  # noqa: E402
from hetmm.engines import hardware  # noqa: E402
from hetmm.engines.opencl import pinned, timers, transfers  # noqa: E402

# Plans must not vary with the machine's load, so devices keep their estimates unless a test asks.
BRIEF_SECONDS, timers.BRIEF_SECONDS = timers.BRIEF_SECONDS, 0

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def _real_gpus():
    return [d.index for d in hetmm.devices() if d.kind == "gpu" and not d.simulated]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _real_gpus():
        pytest.skip("needs a real GPU")


@pytest.fixture(scope="session")
def pocl_pair():
    """The indices of two PoCL devices. Without them the suite fails."""
    found = [d.index for d in hetmm.devices() if d.platform == "Portable Computing Language"]
    if len(found) < 2:
        pytest.fail(f"the tests need PoCL. {hardware.why_no_devices()}")
    return found[:2]


@pytest.fixture(scope="session")
def device(request):
    """The index of the GPU if there is one, else of a PoCL device."""
    return (_real_gpus() or request.getfixturevalue("pocl_pair"))[0]


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(index, field=value, ...)` changes what a device reports to new schedulers."""

    def change(index, **fields):
        devices = hardware.devices()
        devices[index] = dataclasses.replace(devices[index], **fields)
        monkeypatch.setattr(hardware, "devices", lambda: list(devices))

    return change


@pytest.fixture
def timed_start(monkeypatch):
    """Devices are timed as they start, as in a new process."""
    monkeypatch.setattr(timers, "BRIEF_SECONDS", BRIEF_SECONDS)
    monkeypatch.setattr(timers, "_found", {})


@pytest.fixture
def chunks_of(monkeypatch):
    """`chunks_of(size_bytes)` makes transfers that small, and their rings only a few of them."""

    def change(size_bytes):
        monkeypatch.setattr("hetmm.planning.cost.CHUNK_BYTES", size_bytes)
        monkeypatch.setattr(pinned, "_LEAST_RING_BYTES", size_bytes)
        monkeypatch.setattr("hetmm.planning.cost.UPLOAD_RING_BYTES", 4 * size_bytes)
        monkeypatch.setattr("hetmm.planning.cost.DOWNLOAD_RING_BYTES", 3 * size_bytes)
        transfers.chunks.cache_clear()

    yield change
    transfers.chunks.cache_clear()


@pytest.fixture
def discrete(device, pretend, chunks_of):
    """`device`, driven as a card with its own memory is, through a ring of small pinned chunks."""
    pretend(device, shares_host_memory=False)
    chunks_of(128 << 10)
    return device


@pytest.fixture(autouse=True)
def _fresh_default_scheduler():
    yield
    if scheduler := hetmm.scheduler._default.pop(None, None):
        scheduler.close()


@pytest.fixture(params=["mapped", "staged"])
def each_link(request):
    """A device that is written through mapped buffers, then one behind the pinned ring."""
    if request.param == "staged":
        return request.getfixturevalue("discrete")
    return request.getfixturevalue("pocl_pair")[0]
