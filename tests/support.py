"""Helpers that several test modules share."""

import importlib
import os
import shutil
import threading
import time

import numpy as np
import pytest
import threadpoolctl

import hetmm

PATIENCE_SECONDS = 60

with_one_blas_limit = pytest.mark.skipif(
    any(pool["internal_api"] == "mkl" for pool in threadpoolctl.threadpool_info()),
    reason="MKL has a limit for each thread, and not one for the process",
)


def needed(name):
    """A library that `make test` installs. Only a GPU machine, perhaps offline, may lack it."""
    if any(device.kind == "gpu" and not device.simulated for device in hetmm.devices()):
        return pytest.importorskip(name)
    return importlib.import_module(name)


def program(name):
    """The path of a system program. `make test` may lack it, but `.ci/run` may not."""
    if path := shutil.which(name):
        return path
    lack = pytest.fail if os.environ.get("HETMM_TEST_EVERYTHING") else pytest.skip
    return lack(f"needs the program {name}, which .ci/run installs")


def launches(scheduler):
    """The multiply kernels that ran in the scheduler's last call."""
    return sum(engine.launches for engine in scheduler.report.engines)


def wait_until(holds, failure, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, failure
        time.sleep(0.01)


def assert_all_end(threads):
    """`join` will not do: a thread is listed before it runs, and cannot be joined until then."""
    for thread in threads:
        wait_until(lambda x=thread: x not in threading.enumerate(), f"{thread.name} does not end")


def whole_numbers(shape, dtype="float32", seed=0):
    """Entries in -3..3, whose products every engine must get exactly."""
    random = np.random.default_rng(seed)
    values = random.integers(-3, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.integers(-3, 4, shape)
    return values.astype(dtype)


class Fragile:
    """A store whose library, like netCDF, bears no two threads at once."""

    _busy = threading.Lock()

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, box):
        assert self._busy.acquire(blocking=False), "two threads were reading"
        time.sleep(0.02)
        self._busy.release()
        return self.values[box]
