"""Fills the caches of numba's loops and of a GPU's driver, from a process of its own.

A first compile takes seconds and cannot be cut short. Done in the program's own process, it would
hold the GIL, delay exit, and be lost by a script that ended sooner. The helper ends when it is
done, whether or not the program has. It leaves an empty file for each kernel that it has built.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hetmm import resources
from hetmm.engines import hardware
from hetmm.errors import EngineFault
from hetmm.host import children, processor
from hetmm.host.copier import Helpers
from hetmm.host.threads import in_background, sleep
from hetmm.profiles.schema import Device, DeviceProfile

_LOOK_SECONDS = 0.05
_HOST_FOLDER = Path(processor.__file__).parent


class Compilation:
    """Of some kernels for one type. Where no helper can run, there is nothing to wait for."""

    def __init__(
        self, device: Device, profile: DeviceProfile, dtype: np.dtype, kernels: Sequence[str]
    ) -> None:
        self._request = device, profile, dtype
        # A CPU's driver is PoCL as a rule, whose cache is off.
        cached = device.kind != "cpu" and not device.simulated
        possible = children.are_possible()
        self._stem = _folder() / f"built-{_key(*self._request)}"
        self._marks = {x: Path(f"{self._stem}-{x}") for x in kernels if cached and possible}
        self._spawned = False

    @property
    def done(self) -> bool:
        return bool(self._marks) and all(mark.exists() for mark in self._marks.values())

    def await_kernel(self, kernel: str) -> bool:
        """Wait a moment. True once the kernel is in the caches, or no helper will put it there."""
        if kernel not in self._marks or self._marks[kernel].exists() or not self.begin():
            return True
        sleep(_LOOK_SECONDS)
        return False

    def begin(self) -> bool:
        """Whether a helper is at work, after starting one if need be. Like devices share one."""
        if self.done or not self._marks:
            return False
        import fcntl

        try:
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(self._stem, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as request:
                fcntl.flock(request, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the helper inherits the lock
                if self._spawned:
                    return False
                self._spawned = True
                request.write(pickle.dumps((*self._request, self._marks)))
                request.seek(0)
                in_background(children.reap, children.spawn(__name__, {0: request.fileno()}))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True


def has_built_anything() -> bool:
    """Whether a helper ever has on this machine, which can be told without listing the devices."""
    return any(_folder().glob("built-*-*"))


def _folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("hetmm")


def _key(device: Device, profile: DeviceProfile, dtype: np.dtype) -> str:
    files = (*resources.folder("opencl_kernels").glob("*.cl"), *_HOST_FOLDER.glob("*.py"))
    sources = hashlib.sha256(b"".join(each.read_bytes() for each in sorted(files))).digest()
    shapes = [sorted(kernel.parameters.items()) for kernel in profile.kernels]
    facts = sources, device.name, device.driver, processor.name(), dtype.name, shapes
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def main() -> None:
    """The helper. Its standard input is the locked file that holds the request."""
    os.closerange(3, 1 << 16)  # whatever the program let its children inherit
    device, profile, dtype, marks = pickle.load(sys.stdin.buffer)
    if (device.index, device.name) not in [(each.index, each.name) for each in hardware.devices()]:
        return
    engine = hardware.open_engine(device.name, device, profile, Helpers(1, 1).channels(0))
    for kernel, mark in marks.items():
        with contextlib.suppress(EngineFault):  # the program will meet it too, and say so
            engine.warm(dtype, kernel, [])
        mark.touch()
