"""Finds the best profile for hardware: the user's own, a shipped one, its vendor's, an estimate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hetmm.errors import warn_caller
from hetmm.profiles.architectures import identify
from hetmm.profiles.kernels import KERNELS, PORTABLE, USES, sums_of
from hetmm.profiles.rates import scaled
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

_INTEGER_RATES = {"int32": 1 / 4, "int64": 1 / 16}  # of the portable kernel's rate in float32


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
    single, double = scaled(host.float32_blas, factor), scaled(host.float64_blas, factor)
    return replace(host, float32_blas=single, float64_blas=double)


def device_profile(
    device: Device, trusted: Sequence[Profile], shipped: Sequence[Profile]
) -> tuple[DeviceProfile, str]:
    """The device's profile, and the name of its source. `trusted` are the user's, best first."""
    vendor, source = _vendor_profile(device, shipped)
    link, known = replace(vendor.link, estimated=True), dict[tuple[str, str], KernelProfile]()
    for profile in (*trusted, *shipped):
        if not (twins := [each for each in profile.devices if each.name == device.name]):
            continue
        measured = next((each for each in twins if each.address == device.address), twins[0])
        if measured.driver not in ("", device.driver) and profile in trusted:
            warn_caller(
                f"profile {profile.name!r} measured {device.name} under driver "
                f"{measured.driver}, but it now has {device.driver}: run `hetmm tune` again",
                UserWarning,
            )
        link, source = measured.link, profile.name
        known = {(kernel.name, kernel.dtype): kernel for kernel in measured.kernels}
        break
    # Sizes, and which kernels exist, are always the device's own word.
    described = DeviceProfile(
        device.name,
        device.kind,
        device.memory_bytes,
        device.max_buffer_bytes,
        device.shares_host_memory,
        link,
        _kernels(device, vendor, known),
        device.driver,
        device.address,
    )
    return described, source


def with_measured(profile: DeviceProfile, measured: KernelProfile) -> DeviceProfile:
    """With that entry in place of its namesake, and the estimates that rested on it corrected."""
    key = measured.name, measured.dtype
    old = next(x for x in profile.kernels if (x.name, x.dtype) == key)
    factor = measured.rates[-1].flops_per_second / old.rates[-1].flops_per_second

    def corrected(kernel: KernelProfile) -> KernelProfile:
        basis = _basis(kernel.name, kernel.dtype)
        if kernel is old:
            return measured
        if kernel.estimated and key == (PORTABLE, "float32" if basis in _INTEGER_RATES else basis):
            return replace(kernel, rates=scaled(kernel.rates, factor))
        return kernel

    return replace(profile, kernels=tuple(map(corrected, profile.kernels)))


def taken_as_measured(profile: DeviceProfile) -> DeviceProfile:
    """An engine with this profile chooses its kernels by it alone, alike in every process."""
    kernels = tuple(replace(kernel, estimated=False) for kernel in profile.kernels)
    return replace(profile, link=replace(profile.link, estimated=False), kernels=kernels)


def _basis(name: str, dtype: str) -> str:
    """The type of the portable kernel from whose rate a kernel's is estimated."""
    return dtype if KERNELS[name].format.name == "strips" else "float32"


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


def _kernels(
    device: Device, vendor: VendorProfile, known: Mapping[tuple[str, str], KernelProfile]
) -> tuple[KernelProfile, ...]:
    """Those that were not measured are estimated from the portable kernel's rates."""
    units = max(device.compute_units, 1)
    cycles = units * max(device.clock_megahertz, 500) * 1e6
    full_size = 256 if device.kind == "cpu" else int(256 * units**0.5)

    def portable_rate(dtype: str) -> float:
        if measured := known.get((PORTABLE, dtype)):
            return measured.rates[-1].flops_per_second
        if dtype in _INTEGER_RATES:
            return portable_rate("float32") * _INTEGER_RATES[dtype]
        return cycles * getattr(vendor, f"{dtype}_flops_per_unit_cycle")

    kernels = {}
    for use, (wanted, _) in USES.items():
        for row in (KERNELS[name] for name in reversed(device.kernels.get(use, ()))):
            dtype = wanted if wanted in row.dtypes else sums_of(wanted)
            top = row.gain * portable_rate(_basis(row.name, dtype))
            rates = Rate(full_size // 4, top / 4), Rate(full_size, top)
            estimate = KernelProfile(row.name, dtype, rates, row.precision, estimated=True)
            kernels[row.name, dtype] = known.get((row.name, dtype), estimate)
    return tuple(kernels.values())
