"""What is known of a machine: what its drivers say, and what was measured.

`Profile` and the classes within it are also the schema of profile files.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Device:
    """An OpenCL device, as its driver describes it."""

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
    """For each type, such as `"float64"`, and for `"float32-high"`: its kernels, best first."""
    address: str = field(default="", repr=False)
    """On the PCI bus, as `lspci -D` writes it, if the driver tells."""

    def capacity(self, dtype: npt.DTypeLike = "float32") -> int:
        """The largest n for which three n × n matrices fit, in total and buffer by buffer."""
        matrix_bytes = min(self.memory_bytes // 3, self.max_buffer_bytes)
        return math.isqrt(matrix_bytes // np.dtype(dtype).itemsize)


@dataclass(frozen=True)
class Rate:
    """The speed of a size³ product whose operands are already where they are needed."""

    size: int
    flops_per_second: float


def rate_at(rates: Sequence[Rate], size: float) -> float:
    """Interpolate, on logarithmic axes, in rates of rising size.

    Below the first size, time is taken to fall with the area rather than with the volume.
    """
    index = bisect.bisect([rate.size for rate in rates], size)
    if index == len(rates):
        return rates[-1].flops_per_second
    above = rates[index]
    if index == 0:
        return above.flops_per_second * size / above.size
    below = rates[index - 1]
    weight = math.log(size / below.size) / math.log(above.size / below.size)
    return float(below.flops_per_second ** (1 - weight) * above.flops_per_second**weight)


@dataclass(frozen=True)
class HostProfile:
    name: str
    cores: int
    packing_bytes_per_second: float
    """The rate at which all cores together copy blocks. The devices share it."""
    float32_blas: tuple[Rate, ...]
    float64_blas: tuple[Rate, ...]


@dataclass(frozen=True)
class KernelProfile:
    name: str
    dtype: str
    rates: tuple[Rate, ...]
    precision: str = "highest"
    parameters: Mapping[str, int] = field(default_factory=dict)
    estimated: bool = False
    """Nobody has timed it on this device, so its engine will. Files do not hold this."""


@dataclass(frozen=True)
class Link:
    """The costs of driving a device, apart from its arithmetic."""

    upload_bytes_per_second: float
    download_bytes_per_second: float
    call_seconds: float
    """The fixed time of a product, besides that of its commands."""
    launch_seconds: float
    """The host's time for each launch or transfer."""
    startup_seconds: float
    """Paid once a process: imports, the context, builds from warm caches and self-checks."""
    estimated: bool = False
    """As for a kernel, of the two rates."""


@dataclass(frozen=True)
class DeviceProfile:
    name: str
    kind: str
    memory_bytes: int
    max_buffer_bytes: int
    shares_host_memory: bool
    link: Link
    kernels: tuple[KernelProfile, ...]
    driver: str = ""
    address: str = ""
    """Of the card that was measured. Its twin in another slot may have another link."""


@dataclass(frozen=True)
class VendorProfile:
    """Stands in for a vendor's GPUs that nobody has measured."""

    vendor: str
    """Matches the vendor of that short name, and any vendor string that contains it."""
    float32_flops_per_unit_cycle: float
    """What the portable kernel achieves in each clock cycle of each compute unit."""
    float64_flops_per_unit_cycle: float
    link: Link
    architecture: str = ""
    """One that `architectures.identify` gives, or "" for the rest of the vendor's GPUs."""


@dataclass(frozen=True)
class Profile:
    name: str
    provenance: str
    """Where the figures came from."""
    host: HostProfile | None = None
    devices: tuple[DeviceProfile, ...] = ()
    vendors: tuple[VendorProfile, ...] = ()
    k0: int | None = None
    k1: int | None = None
    recursion_point: int | None = None
