"""Sends OpenBLAS's idle threads to sleep while devices work.

After each call they spin on every core for a tenth of a second, which is where the copying threads
want to be. OpenBLAS reads that time from the environment only as it loads, and ending its threads
is safe only if no other thread is calling it. So this writes the private variable with which each
spinning thread compares its clock. Any value there is valid, at any moment. A BLAS that lacks the
variable, or whose symbols are stripped, is left to spin.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys

from hetmm.host import elf, processor

_KNOWN_SERIES = "0.3."
_EXPORTS = [f"{x}openblas_get_config{y}" for x in ("", "scipy_") for y in ("", "64_", "_64")]
"""One public function, as builds rename it. NumPy's wheels export no private one."""
_VALID_CYCLES = frozenset(1 << power for power in range(4, 31))  # as OPENBLAS_THREAD_TIMEOUT allows

_timeouts: dict[str, tuple[ctypes.c_uint32, int]] = {}
"""By library: its variable, and the value that it had."""


def find() -> None:
    """SciPy's wheels bring a second OpenBLAS, at any time. A new search takes about 10 ms."""
    _find("scipy.linalg" in sys.modules)


def stop() -> None:
    """Until `allow`, a thread of BLAS's sleeps as soon as it has no work."""
    find()
    for variable, _ in _timeouts.values():
        variable.value = 0


def allow() -> None:
    for variable, cycles in _timeouts.values():
        variable.value = cycles


@functools.cache
def _find(_with_scipy: bool) -> None:
    global _timeouts
    for pool in processor.thread_pools().select(internal_api="openblas").info():
        path, version = pool["filepath"], pool["version"] or ""
        if path not in _timeouts and version.startswith(_KNOWN_SERIES):
            with contextlib.suppress(elf.Unrecognised, OSError):
                address = elf.Library(path, *_EXPORTS).variable("thread_timeout", 4)
                variable = ctypes.c_uint32.from_address(address)
                if (cycles := variable.value) in _VALID_CYCLES:
                    _timeouts = {**_timeouts, path: (variable, cycles)}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=allow)
