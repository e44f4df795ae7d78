"""What hetmm raises, and warns of, beyond NumPy's own errors."""

import sys
import warnings

_OURS = "hetmm.", "functools"  # a cached property puts a frame of the latter between ours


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
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
