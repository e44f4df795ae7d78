"""The engines that a plan may use, and the user's rules for choosing among them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import PORTABLE, sums_of
from hetmm.profiles.schema import DeviceProfile, HostProfile, KernelProfile

BLAS = "BLAS"
"""The name of the host's engine."""

THRESHOLDS = ("k0", "k1", "recursion_point")

SMALLEST_MEMORY_BYTES = 64 << 10
"""The smallest tiles and panels of every type fit in this."""

BLAS_SCRATCH_BYTES = 256 << 20
WINOGRAD_SCRATCH_BYTES = 2 << 30

# A device that shares the host's memory gains little from more, and the host would lose it.
_SHARED_MEMORY_BYTES = 1 << 30


@dataclass(frozen=True)
class Accelerator:
    """One OpenCL engine."""

    name: str
    profile: DeviceProfile
    memory_bytes: int
    """What it may allocate."""
    pinning: str = ""
    """Engines with the same one, if it is not empty, can upload from the same pinned memory."""

    def with_kernels(self, *names: str) -> Accelerator:
        kernels = tuple(kernel for kernel in self.profile.kernels if kernel.name in names)
        return replace(self, profile=replace(self.profile, kernels=kernels))

    def kernels(self, problem: Problem) -> list[KernelProfile]:
        """Those that can do the problem: the portable one last, after any faster, fastest first."""
        dtypes, left = [problem.real_dtype], problem.travels_as(problem.left)
        if left == problem.travels_as(problem.right) and sums_of(left) == problem.dtype:
            dtypes.append(left)
        able = [
            kernel
            for kernel in self.profile.kernels
            if kernel.dtype in dtypes and kernel.precision in ("highest", problem.precision)
        ]
        able.sort(key=lambda kernel: -kernel.rates[-1].flops_per_second)
        names = [kernel.name for kernel in able]
        return able[: names.index(PORTABLE) + 1] if PORTABLE in names else []


def usable_bytes(profile: DeviceProfile, limit: int | None) -> int:
    """The memory that an engine may allocate. A tenth is left to the driver and the display."""
    available = profile.memory_bytes * 9 // 10
    if limit is None and profile.shares_host_memory:
        limit = _SHARED_MEMORY_BYTES
    return max(SMALLEST_MEMORY_BYTES, min(available, limit or available))


@dataclass(frozen=True)
class Machine:
    profile_name: str
    host: HostProfile
    accelerators: tuple[Accelerator, ...] = ()
    blas_memory_bytes: int = BLAS_SCRATCH_BYTES
    use_cpu: bool = True
    k0: int | None = None
    k1: int | None = None
    recursion_point: int | None = None
    winograd: int | str = 0
    blas_accumulates: bool = False
    """BLAS can add a product to C at no cost, so a tile may take k in short steps."""
    needs_device: bool = False
    """BLAS may have a share, but gets the whole product only if no device can do it."""

    @property
    def pinned(self) -> frozenset[str]:
        """The thresholds that were given."""
        return frozenset(name for name in THRESHOLDS if getattr(self, name) is not None)
