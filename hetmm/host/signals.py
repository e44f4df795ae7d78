"""Takes back the signals that a driver takes.

LLVM, which many drivers compile with, sets handlers for fifteen signals, and PoCL adds its own. No
setting stops that, and each does it once in a process. `signal.getsignal` does not see the change.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import sys
from collections.abc import Iterator

from hetmm.host import threads

_LOOK_SECONDS = 0.004
_DRIVERS_LIBRARY = re.compile(
    "llvm|clang|opencl|pocl|intelocl|amdocl|comgr|libigc|libigdfcl|rusticl|oclgrind", re.IGNORECASE
)

# Room for any system's `struct sigaction`. The handler comes first.
_Action = ctypes.c_size_t * 32


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Wraps a call into a driver, which may take long. The program may set handlers meanwhile."""
    if sys.platform == "win32":
        yield
        return
    handlers, running = _Handlers(), threads.Lock()

    def watch() -> None:
        while not running.acquire(timeout=_LOOK_SECONDS):
            handlers.take_back()

    try:
        with running:
            threads.in_background(watch)
            yield
    finally:
        handlers.take_back()


class _Handlers:
    """The program's, as last seen: each signal's action, and what Python held for it."""

    def __init__(self) -> None:
        # The first keeps the GIL. The second must not, since it waits while a library is loading.
        self._sigaction, self._dladdr = ctypes.PyDLL(None).sigaction, ctypes.CDLL(None).dladdr
        self._seen = {x: (self._action(x), signal.getsignal(x)) for x in signal.valid_signals()}

    def take_back(self) -> None:
        for number, (action, held) in self._seen.items():
            now, holds = self._action(number), signal.getsignal(number)
            if now[0] == action[0] or not self._is_a_drivers(now[0]):
                self._seen[number] = now, holds
                continue
            if holds is not held:  # the program set one too, just before the driver did
                alike = (x for x, y in self._seen.values() if callable(y))
                action = _Action(holds) if isinstance(holds, int) else next(alike, action)
            self._sigaction(number, action, None)

    def _action(self, number: int) -> ctypes.Array[ctypes.c_size_t]:
        self._sigaction(number, None, action := _Action())
        return action

    def _is_a_drivers(self, handler: int) -> bool:
        """Another thread may be loading a library that needs its handlers, such as MPI or a JVM."""
        place = (ctypes.c_char_p * 4)()  # a `Dl_info`, which begins with the library's path
        if not self._dladdr(ctypes.c_void_p(handler), place):
            return False
        path = os.fsdecode(place[0] or b"")
        try:
            library = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
        except OSError:  # it is the interpreter
            return False
        is_driver = hasattr(library, "clGetExtensionFunctionAddress")
        return is_driver or bool(_DRIVERS_LIBRARY.search(os.path.basename(path)))
