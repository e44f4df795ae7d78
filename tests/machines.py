"""Machines that exist only as profiles, for tests of planning."""

from hetmm.planning import tasks
from hetmm.planning.machine import Accelerator, Machine
from hetmm.profiles import files
from hetmm.profiles.kernels import KERNELS
from hetmm.profiles.schema import DeviceProfile, HostProfile, KernelProfile, Link, Rate

H200 = files.find("nvidia-h200")


def host(flops_per_second=100e9, packing_bytes_per_second=40e9):
    rates = (Rate(64, flops_per_second / 4), Rate(512, flops_per_second))
    return HostProfile("a host", 8, packing_bytes_per_second, rates, rates)


def gpu(name="gpu", flops_per_second=10e12, memory_bytes=8 << 30, kernels=("portable",), **fields):
    """Each kernel is twice as fast as the next."""
    profiles = tuple(
        KernelProfile(kernel, dtype, (Rate(256, top / 8), Rate(1024, top)))
        for rank, kernel in enumerate(kernels)
        for top in [flops_per_second / 2**rank]
        for dtype in KERNELS[kernel].dtypes
    )
    described = {"kind": "gpu", "memory_bytes": memory_bytes, "shares_host_memory": False}
    described |= {"max_buffer_bytes": memory_bytes // 4, "link": Link(2e10, 2e10, 5e-4, 3e-5, 1.5)}
    return DeviceProfile(name, kernels=profiles, **described | fields)


def machine(*devices, on=None, **rules):
    engines = tuple(Accelerator(device.name, device, device.memory_bytes) for device in devices)
    return Machine("test", on or host(), engines, **rules)


def lanes_of(plan):
    """Of every region in turn."""
    return [lane for region in tasks.regions(plan) for lane in tasks.lanes(plan, region)]
