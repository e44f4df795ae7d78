"""Helpers that several test modules share."""

import numpy as np


def launches(scheduler):
    """The multiply kernels that ran in the scheduler's last call."""
    return sum(engine.launches for engine in scheduler.report.engines)


def whole_numbers(shape, dtype="float32", seed=0):
    """Entries in -3..3, whose products every engine must get exactly."""
    random = np.random.default_rng(seed)
    values = random.integers(-3, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.integers(-3, 4, shape)
    return values.astype(dtype)
