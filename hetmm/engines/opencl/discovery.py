"""Lists the devices of every OpenCL platform, each once, and holds one context for each."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from dataclasses import replace
from typing import Any

import pyopencl as cl

from hetmm.engines.opencl import driver_caches, identity
from hetmm.engines.opencl.kernels.multiply import capability
from hetmm.errors import EngineFault
from hetmm.host import environment, signals
from hetmm.host.threads import Lock
from hetmm.profiles.kernels import USES, candidates
from hetmm.profiles.schema import Device

_lock = Lock()
_contexts: dict[int, cl.Context] = {}


def devices() -> list[Device]:
    with _lock:
        return [device for device, _ in _survey()[0]]


def context(device: Device) -> cl.Context:
    """It lasts as long as the process, and so do the programs built in it."""
    with _lock:
        if device.index not in _contexts:
            if device.index >= len(found := _survey()[0]):
                raise EngineFault("its driver no longer lists it")
            with signals.kept():
                _contexts[device.index] = _new_context(found[device.index][1])
        return _contexts[device.index]


def why_no_devices() -> str:
    """The cause, and how to get a device."""
    from ctypes.util import find_library

    with _lock:
        causes = _survey()[1]
    advice = (
        "Install your GPU vendor's OpenCL driver or, to try the OpenCL path on the CPU, PoCL: "
        "`pip install 'pyopencl[pocl]'` on Linux x86-64, or the system package pocl-opencl-icd."
    )
    if "OCL_ICD_VENDORS" in os.environ:
        advice = (
            f"OCL_ICD_VENDORS={os.environ['OCL_ICD_VENDORS']} replaces the system's list of "
            f"drivers, so check or unset it. {advice}"
        )
    elif find_library("nvidia-opencl"):
        advice = (
            "NVIDIA's driver is present but not registered, as is common in containers: "
            "set OCL_ICD_FILENAMES=libnvidia-opencl.so.1."
        )
    return f"{'; '.join(causes) or 'OpenCL lists no device'}. {advice}"


@functools.cache
@signals.kept()
@driver_caches.starting_drivers()
@environment.for_libraries("PYOPENCL_HOME", os.path.dirname(cl.__file__))  # for the wheel's loader
def _survey() -> tuple[list[tuple[Device, cl.Device]], list[str]]:
    """The devices, GPUs first, and what went wrong on the way."""
    # CUDA's OpenCL loader, which MPI libraries load, cuts the C library's copy to its first entry.
    if drivers := os.environ.get("OCL_ICD_FILENAMES"):
        os.putenv("OCL_ICD_FILENAMES", drivers)
    _start_drivers()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        return [], [f"No OpenCL driver was found ({error})"]
    listed: list[list[tuple[identity.Identity, Device, cl.Device]]] = [[] for _ in platforms]
    causes = []
    for number, platform in enumerate(platforms):
        try:
            for handle in platform.get_devices():
                if handle.available and handle.compiler_available:
                    card = identity.Identity.of(handle, _query)
                    listed[number].append(
                        (card, replace(_describe(handle), address=card.address), handle)
                    )
                else:
                    causes.append(f"{handle.name} is unavailable or has no compiler")
        except cl.Error as error:
            causes.append(f"OpenCL platform {number} failed to list its devices ({error})")
    places = identity.distinct([[card for card, _, _ in each] for each in listed])
    found = [listed[number][i][1:] for number, i in sorted(places)]
    ordered = sorted(found, key=lambda each: (each[0].simulated, each[0].kind == "cpu"))
    numbered = [(replace(device, index=i), handle) for i, (device, handle) in enumerate(ordered)]
    return numbered, causes


def _start_drivers() -> None:
    if not (get_platforms := _without_the_gil("clGetPlatformIDs")):
        return
    platforms, count = (ctypes.c_void_p * 64)(), ctypes.c_uint()
    get_platforms(len(platforms), platforms, ctypes.byref(count))
    get_devices, kinds = _without_the_gil("clGetDeviceIDs"), ctypes.c_uint64(cl.device_type.ALL)
    for platform in filter(None, platforms):
        get_devices(ctypes.c_void_p(platform), kinds, 0, None, ctypes.byref(count))


def _query(handle: cl.Device, name: int, size_bytes: int) -> bytes | None:
    get, value = _without_the_gil("clGetDeviceInfo"), ctypes.create_string_buffer(size_bytes)
    device, size = ctypes.c_void_p(handle.int_ptr), ctypes.c_size_t(size_bytes)
    return value.raw if get and not get(device, name, size, value, None) else None


def _new_context(handle: cl.Device) -> cl.Context:
    if create := _without_the_gil("clCreateContext"):
        create.restype, device = ctypes.c_void_p, ctypes.c_void_p(handle.int_ptr)
        if address := create(None, 1, ctypes.byref(device), None, None, None):
            return cl.Context.from_int_ptr(address, retain=False)
    return cl.Context([handle])  # which names the error, if there is one


def _without_the_gil(name: str) -> Any:
    """A function of the loader that pyopencl links to, or None if the system will not say.

    pyopencl holds the GIL as drivers load and as a context is made. Each takes a third of a second
    on a GPU, for which a start in the background would stop the whole program.
    """
    return getattr(ctypes.CDLL(sys.modules[cl.Context.__module__].__file__), name, None)


def _kind(handle: cl.Device) -> str:
    if handle.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if handle.type & cl.device_type.CPU else "accelerator"


def _describe(handle: cl.Device) -> Device:
    fp64 = "cl_khr_fp64" in handle.extensions
    uses = {use: kind for use, kind in USES.items() if fp64 or use != "float64"}
    return Device(
        index=0,  # until the devices are sorted
        name=handle.name.strip(),
        kind=_kind(handle),
        memory_bytes=handle.global_mem_size,
        max_buffer_bytes=handle.max_mem_alloc_size,
        platform=handle.platform.name.strip(),
        vendor=handle.vendor.strip(),
        driver=handle.driver_version.strip(),
        compute_units=handle.max_compute_units,
        clock_megahertz=handle.max_clock_frequency,
        fp64=fp64,
        shares_host_memory=bool(handle.host_unified_memory),
        flushes_subnormals=not handle.single_fp_config & cl.device_fp_config.DENORM,
        simulated="oclgrind" in handle.platform.name.lower(),
        kernels={use: candidates(capability(handle), *kind) for use, kind in uses.items()},
    )
