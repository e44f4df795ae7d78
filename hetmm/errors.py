"""What hetmm raises, and warns of, beyond NumPy's own errors."""

import sys
import warnings

_OURS = "hetmm.", "functools", "contextlib"  # the last two put frames between ours

HOOK_FILE = "<hetmm's hook, which warnings skip as they do importlib._bootstrap>"
"""The file name of code that stands between a program and a function that it called.

Python does not count a frame towards `stacklevel` if its file has those last two words in its name.
"""


class DeviceError(RuntimeError):
    """No engine that the options allow is able to do the work."""


class DeviceWarning(RuntimeWarning):
    """Work moved off a device that failed. The result is still right."""


class EngineFault(Exception):
    """One engine broke. The runtime catches this and moves the engine's work."""


class OutOfMemory(EngineFault):
    """An engine could not allocate. It may yet succeed with smaller blocks."""


def warn_caller(message: str, category: type[Warning] = DeviceWarning) -> None:
    """Warn from the user's line, however deep in hetmm this is."""
    level, frame = 1, sys._getframe()
    while frame.f_back:
        is_hook = frame.f_code.co_filename == HOOK_FILE
        if not (is_hook or frame.f_globals.get("__name__", "").startswith(_OURS)):
            break
        level, frame = level + (not is_hook), frame.f_back
    warnings.warn(message, category, stacklevel=level)
