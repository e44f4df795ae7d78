"""What hetmm raises, and warns of, beyond NumPy's own errors."""


class DeviceError(RuntimeError):
    """No engine that the options allow is able to do the work."""


class DeviceWarning(RuntimeWarning):
    """Work moved off a device that failed. The result is still right."""


class EngineFault(Exception):
    """One engine broke. The runtime catches this and moves the engine's work."""


class OutOfMemory(EngineFault):
    """An engine could not allocate. It may yet succeed with smaller blocks."""
