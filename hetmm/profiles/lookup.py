"""Finds the best profile for hardware: the user's own, a shipped one, its vendor's, an estimate."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

from hetmm.profiles.architectures import identify
from hetmm.profiles.kernels import PORTABLE
from hetmm.profiles.schema import (
    Device,
    DeviceProfile,
    HostProfile,
    KernelProfile,
    Link,
    Profile,
    Rate,
    VendorProfile,
)

ESTIMATE = "estimate"

# Cautious guesses: a card on PCIe 3 whose compute units have 32 lanes, half used; and a CPU
# driver that reaches a small part of what BLAS does on the same cores.
_ANY_GPU = VendorProfile("", 32, 1, Link(10e9, 10e9, 1e-3, 5e-5, 1.5))
_ANY_CPU = VendorProfile("", 4, 2, Link(10e9, 10e9, 1e-3, 5e-5, 3.0))

# A tensor-core kernel against the portable one, for ordering them: the engine times both.
_TENSOR_CORE_GAIN = 1.5


def host_profile(
    profiles: Sequence[Profile], name: str, cores: int, blas_threads: int, vector_bytes: int
) -> tuple[HostProfile, str]:
    """The host's profile, and the name of the first of `profiles` that describes it."""
    for profile in profiles:
        if profile.host and (profile.host.name, profile.host.cores) == (name, cores):
            return _scaled(profile.host, blas_threads / cores), profile.name
    peak = blas_threads * vector_bytes * 1e9  # two multiply-add units at 2 GHz, half used

    def rates(top: float) -> tuple[Rate, ...]:
        return Rate(64, top / blas_threads / 2), Rate(512, top * 0.7), Rate(2048, top)

    return HostProfile(name, cores, min(4e9 * cores, 50e9), rates(peak), rates(peak / 2)), ESTIMATE


def _scaled(host: HostProfile, factor: float) -> HostProfile:
    def scale(rates: tuple[Rate, ...]) -> tuple[Rate, ...]:
        return tuple(Rate(rate.size, rate.flops_per_second * factor) for rate in rates)

    single, double = scale(host.float32_blas), scale(host.float64_blas)
    return replace(host, float32_blas=single, float64_blas=double)


def device_profile(
    device: Device, trusted: Sequence[Profile], shipped: Sequence[Profile]
) -> tuple[DeviceProfile, str]:
    """The device's profile, and the name of its source. `trusted` are the user's, best first."""
    estimated, source = _estimate(device, shipped)
    for profile in (*trusted, *shipped):
        for measured in profile.devices:
            if measured.name != device.name:
                continue
            if measured.driver not in ("", device.driver) and profile in trusted:
                warnings.warn(
                    f"profile {profile.name!r} measured {device.name} under driver "
                    f"{measured.driver}, but it now has {device.driver}: run `hetmm tune` again",
                    stacklevel=2,
                )
            # Sizes, and which kernels exist, are always the device's own word.
            known = {(kernel.name, kernel.dtype): kernel for kernel in measured.kernels}
            kernels = tuple(known.get((each.name, each.dtype), each) for each in estimated.kernels)
            return replace(estimated, link=measured.link, kernels=kernels), profile.name
    return estimated, source


def _vendor_profile(device: Device, shipped: Sequence[Profile]) -> tuple[VendorProfile, str]:
    """That of the device's architecture, or else of its vendor, or else a cautious one."""
    if device.kind == "cpu":
        return _ANY_CPU, ESTIMATE
    maker, architecture = identify(device.vendor, device.name)
    for wanted in architecture, "":
        for profile in shipped:
            for each in profile.vendors:
                named = each.vendor == maker or each.vendor.lower() in device.vendor.lower()
                if named and each.architecture == wanted:
                    return each, f"{profile.name} ({f'{each.vendor} {wanted}'.strip()})"
    return _ANY_GPU, ESTIMATE


def _estimate(device: Device, shipped: Sequence[Profile]) -> tuple[DeviceProfile, str]:
    vendor, source = _vendor_profile(device, shipped)
    cycles = max(device.compute_units, 1) * max(device.clock_megahertz, 500) * 1e6
    full_size = 256 if device.kind == "cpu" else int(256 * max(device.compute_units, 1) ** 0.5)
    kernels: dict[tuple[str, str], KernelProfile] = {}
    for use in ("float32", "float64", "float32-high"):
        dtype, _, precision = use.partition("-")
        peak = cycles * getattr(vendor, f"{dtype}_flops_per_unit_cycle")
        for rank, name in enumerate(reversed(device.kernels.get(use, ()))):
            top = peak if name == PORTABLE else peak * _TENSOR_CORE_GAIN**rank
            rates = Rate(full_size // 4, top / 4), Rate(full_size, top)
            kernel = KernelProfile(name, dtype, rates, precision or "highest")
            kernels.setdefault((name, dtype), kernel)
    estimated = DeviceProfile(
        device.name,
        device.kind,
        device.memory_bytes,
        device.max_buffer_bytes,
        device.shares_host_memory,
        vendor.link,
        tuple(kernels.values()),
        device.driver,
    )
    return estimated, source
