"""Show every OpenCL device, what fits on it, its kernel, and the thresholds in force."""

from __future__ import annotations

import argparse
import json
import textwrap
from dataclasses import asdict, replace
from typing import Any

from rich.padding import Padding
from rich.table import Table

import hetmm
from hetmm.engines import hardware
from hetmm.scheduler import session_of
from hetmm.tuning.flags import scheduler_options
from hetmm.tuning.output import show, table
from hetmm.units import format_bytes

_DTYPES = ("float32", "float64")
_THRESHOLDS = {"k0": "K0", "k1": "K1", "recursion_point": "recursion point"}

Record = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")


def run(arguments: argparse.Namespace) -> None:
    findings = _probe(scheduler_options(arguments))
    if arguments.json:
        show(json.dumps(findings, indent=2))
        return
    for device in findings["devices"]:
        show(f"Device {device['index']}: {device['name']}", *_device_lines(device), "")
    show(f"Thresholds, from the profile {findings['profile']}")
    show(Padding.indent(_thresholds_table(findings["thresholds"]), 2))
    if findings["advice"]:
        show("", textwrap.fill(findings["advice"], width=79, break_on_hyphens=False))


def _probe(options: dict[str, Any]) -> Record:
    with hetmm.Scheduler(**options) as scheduler:
        session = session_of(scheduler)
        thresholds = {dtype: session.thresholds(dtype) for dtype in _DTYPES}
        chosen = {device.index for device in session.devices}
    limit_for = session.options.limit_for
    devices = [_probe_device(x, options, limit_for(x.index)) for x in hetmm.devices()]
    return {
        "version": hetmm.__version__,
        "devices": devices,
        "profile": thresholds["float32"].profile,
        "thresholds": {
            dtype: {name: getattr(found, name) for name in _THRESHOLDS}
            | {"pinned": sorted(found.pinned)}
            for dtype, found in thresholds.items()
        },
        "advice": _advice(devices, chosen, session.options.use_cpu),
    }


def _probe_device(device: hetmm.Device, options: dict[str, Any], limit: int | None) -> Record:
    """Starts the device, so the kernels named are ones that passed their self-check on it."""
    dtypes = _DTYPES if device.fp64 else _DTYPES[:1]
    choice = {name: options[name] for name in ("precision", "tensor_cores") if name in options}
    with hetmm.Scheduler(devices=[device.index], use_cpu=False, **choice) as scheduler:
        kernels = {dtype: session_of(scheduler).start(dtype).get(device.name) for dtype in dtypes}
    limited = replace(device, memory_bytes=min(device.memory_bytes, limit or device.memory_bytes))
    return asdict(device) | {
        "capacity": {dtype: limited.capacity(dtype) for dtype in dtypes},
        "kernel": kernels,
        "usable": any(kernels.values()),
    }


def _advice(devices: list[Record], chosen: set[int], use_cpu: bool) -> str | None:
    """Why no device gets work under the flags given, and what to do about it."""
    if not devices:
        return f"BLAS will do all the work. {hardware.why_no_devices()}"
    usable = [device for device in devices if device["usable"]]
    if not usable:
        return (
            "BLAS will do all the work, since no device could build and run a kernel; the "
            "warnings say why. Update the GPU's driver or, for a CPU device, install the system's "
            "PoCL (pocl-opencl-icd on Debian and Ubuntu)."
        )
    cards = [x["index"] for x in usable if x["kind"] != "cpu" and not x["simulated"]]
    working = chosen & {device["index"] for device in usable}
    if working & set(cards) or (working and not use_cpu):
        return None
    if cards:
        listed = ",".join(map(str, cards))
        return f"No working GPU is among the chosen devices. To use one, pass --devices {listed}."
    if working:
        return (
            "BLAS is faster than OpenCL on the CPU, and will do the work unless you pass --no-cpu."
        )
    return (
        "There is no usable GPU or accelerator, so BLAS will do all the work. If the machine "
        "has one, install its vendor's OpenCL driver. To run the OpenCL path on the CPU, "
        f"pass --devices {usable[0]['index']} --no-cpu."
    )


def _device_lines(device: Record) -> list[str]:
    def by_dtype(values: Record) -> str:
        return ", ".join(f"{value or 'none works'} ({dtype})" for dtype, value in values.items())

    def yes_or_no(name: str) -> str:
        return "yes" if device[name] else "no"

    flushing = "flushed to zero; blocks that hold any run elsewhere"
    rows = {
        "kind": device["kind"] + (", simulated" if device["simulated"] else ""),
        "platform": f"{device['platform']}, driver {device['driver']}",
        "PCI address": device["address"],
        "memory": format_bytes(device["memory_bytes"]),
        "per-buffer limit": format_bytes(device["max_buffer_bytes"]),
        "largest square": by_dtype(device["capacity"]),
        "fp64": yes_or_no("fp64"),
        "shares host memory": yes_or_no("shares_host_memory"),
        "subnormals": flushing if device["flushes_subnormals"] else "kept",
        "kernel": by_dtype(device["kernel"]),
    }
    return [f"  {label:<20}{value}" for label, value in rows.items() if value]


def _thresholds_table(thresholds: Record) -> Table:
    def cell(found: Record, name: str) -> str:
        value = "never" if found[name] is None else found[name]
        return f"{value} (pinned)" if name in found["pinned"] else str(value)

    result = table("", *thresholds, text=("",))
    for name, label in _THRESHOLDS.items():
        result.add_row(label, *(cell(found, name) for found in thresholds.values()))
    return result
