"""What hetmm raises, and warns of, beyond NumPy's own errors."""

import sys
import warnings
from collections.abc import Iterable

_OUR_MODULES = ("hetmm.", "contextlib")


class DeviceError(RuntimeError):
    """No engine that the options allow is able to do the work."""


class DeviceWarning(RuntimeWarning):
    """Work moved off a device that failed. The result is still right."""


class EngineFault(Exception):
    """One engine broke. The runtime catches this and moves the engine's work."""


class OutOfMemory(EngineFault):
    """An engine could not allocate. It may yet succeed with smaller blocks."""


def warn_caller(messages: Iterable[str]) -> None:
    """Issue each as a `DeviceWarning` from the user's line, however deep in hetmm this is."""
    for message in messages:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OUR_MODULES):
            level, frame = level + 1, frame.f_back
        warnings.warn(message, DeviceWarning, stacklevel=level)
