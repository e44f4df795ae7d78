"""An OpenCL device, as its driver describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from hetmm.planning.profiles import square_capacity


@dataclass(frozen=True)
class Device:
    index: int
    """Its place in `hetmm.devices()`, by which `Scheduler(devices=...)` names it."""
    name: str
    kind: str
    """`"gpu"`, `"cpu"` or `"accelerator"`."""
    memory_bytes: int
    max_buffer_bytes: int = field(repr=False)
    platform: str = field(repr=False)
    vendor: str = field(repr=False)
    driver: str = field(repr=False)
    compute_units: int = field(repr=False)
    clock_megahertz: int = field(repr=False)
    fp64: bool = field(repr=False)
    shares_host_memory: bool = field(repr=False)
    flushes_subnormals: bool = field(repr=False)
    simulated: bool = field(repr=False)
    kernels: Mapping[str, tuple[str, ...]] = field(repr=False, hash=False)
    """For `"float32"`, `"float64"` and `"float32-high"`, the kernels it might run, best first."""

    def capacity(self, dtype: npt.DTypeLike = "float32") -> int:
        """The largest n for which three n × n matrices fit, in total and buffer by buffer."""
        return square_capacity(self.memory_bytes, self.max_buffer_bytes, np.dtype(dtype).itemsize)
