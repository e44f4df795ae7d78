"""Measure this machine, in about a minute, and save its profile for later runs."""

from __future__ import annotations

import argparse
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import hetmm
from hetmm import units
from hetmm.profiles import files
from hetmm.profiles.schema import Profile
from hetmm.scheduler import session_of
from hetmm.tuning import tune
from hetmm.tuning.flags import positive_number, scheduler_options
from hetmm.tuning.output import show, table

_THRESHOLDS = {"k0": "K0", "k1": "K1", "recursion_point": "Recursion point"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="where to save it (default: your own profile, which hetmm then uses unasked)",
    )
    parser.add_argument(
        "--pin",
        action="store_true",
        help="store K0, K1 and the recursion point, so that they bind for every shape",
    )
    parser.add_argument(
        "--seconds", type=positive_number, default=60, help="roughly how long to take (default: 60)"
    )


def run(arguments: argparse.Namespace) -> None:
    options = scheduler_options(arguments)
    path = arguments.output or files.user_folder() / "default.json"
    _check_writable(path)
    devices = session_of(hetmm.Scheduler(**options)).devices
    profile = _measure(path.stem, devices, arguments.seconds)

    options |= {"devices": [device.index for device in devices], "profile": profile}
    thresholds = session_of(hetmm.Scheduler(**options)).thresholds("float32")
    found = {name: getattr(thresholds, name) for name in _THRESHOLDS}
    undo = "delete that file"
    if arguments.output is None and path.exists():
        undo = f"rename {shutil.copy2(path, f'{path}.old')}, the profile before, to {path.name}"
    files.save(replace(profile, **found) if arguments.pin else profile, path)

    _show(profile)
    for name, label in _THRESHOLDS.items():
        show(f"{label:16}{'never reached' if found[name] is None else found[name]}")
    state = "pinned" if arguments.pin else "not pinned, so the cost model decides for each shape"
    show("", f"Those are for square float32 products, and are {state}.", f"Saved {path}")
    if path.suffix == ".json" and path.parent.resolve() == files.user_folder().resolve():
        show(f"Every later run uses it. To undo that, {undo}.")
    else:
        show(f"It is used only where it is named, as in --profile {path}")


def _check_writable(path: Path) -> None:
    folder = next(each for each in path.absolute().parents if each.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write a profile at {path}")


def _measure(name: str, devices: list[hetmm.Device], seconds: int) -> Profile:
    from rich.console import Console

    console, start = Console(stderr=True, markup=False, highlight=False), time.perf_counter()
    with console.status("Measuring"):

        def announce(step: str) -> None:
            console.print(f"{time.perf_counter() - start:3.0f} s  {step}")

        return tune(name, devices, seconds, announce)


def _show(profile: Profile) -> None:
    rates = table("Engine", "Kernel", "Type", "Rate", text=("Engine", "Kernel", "Type"))
    notes = []
    if host := profile.host:
        for dtype, measured in (("float32", host.float32_blas), ("float64", host.float64_blas)):
            rates.add_row("BLAS", "", dtype, f"{units.flops(measured[-1].flops_per_second)}/s")
        notes.append(f"The host packs {units.format_bytes(host.packing_bytes_per_second)}/s.")
    for device in profile.devices:
        name = device.name + f" at {device.address}" * bool(device.address)
        for kernel in device.kernels:
            rate = f"{units.flops(kernel.rates[-1].flops_per_second)}/s"
            rates.add_row(name, kernel.name, kernel.dtype, rate)
        link = device.link
        way = "shares the host's memory"
        if not device.shares_host_memory:
            way = f"uploads {units.format_bytes(link.upload_bytes_per_second)}/s"
        call, launch = map(units.seconds, (link.call_seconds, link.launch_seconds))
        notes += [
            f"{name} {way} and starts in {units.seconds(link.startup_seconds)}.",
            f"A call to it costs {call}, and each command {launch} more.",
        ]
    show("", rates, "", *notes, "")
