"""Scheduler options as flags of the same name, and the parsers of their values."""

from __future__ import annotations

import argparse
import re
from typing import Any

_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive_number(text: str) -> int:
    if whole_number(text) == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def levels(text: str) -> int | str:
    return text if text == "auto" else whole_number(text)


def byte_count(text: str) -> int:
    """Bytes from text such as `4096`, `500MB` or `1.5GiB`."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def memory_limit(text: str) -> int | dict[int, int]:
    """One size for every engine, or a size per device, as in `0=2GiB,1=512MiB`."""
    if "=" not in text:
        return byte_count(text)
    pairs = (pair.partition("=") for pair in text.split(","))
    return {whole_number(index.strip()): byte_count(size) for index, _, size in pairs}


def device_indices(text: str) -> list[int]:
    if text in ("", "none"):
        return []
    return [whole_number(index.strip()) for index in text.split(",")]


# By Scheduler option: its flag, and what argparse needs to know of it.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "devices": (
        "--devices",
        {
            "type": device_indices,
            "metavar": "0,1",
            "help": "indices from `hetmm probe`, or `none` (default: all GPUs and accelerators)",
        },
    ),
    "use_cpu": (
        "--no-cpu",
        {"action": "store_false", "help": "give BLAS nothing that a chosen device can compute"},
    ),
    "memory_limit": (
        "--memory-limit",
        {
            "type": memory_limit,
            "metavar": "SIZE",
            "help": "memory per engine, as 2GiB, or per device, as 0=2GiB,1=512MiB",
        },
    ),
    "k0": (
        "--k0",
        {"type": whole_number, "metavar": "N", "help": "leaves below this size go to BLAS"},
    ),
    "k1": (
        "--k1",
        {"type": whole_number, "metavar": "N", "help": "leaves from this size use several devices"},
    ),
    "recursion_point": (
        "--recursion-point",
        {"type": positive_number, "metavar": "N", "help": "split into quadrants down to this size"},
    ),
    "precision": (
        "--precision",
        {
            "choices": ("highest", "high"),
            "help": "`high` is faster on tensor cores, with a normwise bound (default: highest)",
        },
    ),
    "tensor_cores": (
        "--no-tensor-cores",
        {"action": "store_false", "help": "use only the portable kernel"},
    ),
    "winograd": (
        "--winograd",
        {
            "type": levels,
            "metavar": "LEVELS",
            "help": "levels of Winograd's recursion, or `auto`; the bound is then normwise",
        },
    ),
    "deterministic": (
        "--deterministic",
        {"action": "store_true", "help": "the same inputs, devices and profile give the same bits"},
    ),
    "profile": ("--profile", {"metavar": "NAME", "help": "name or path of a machine profile"}),
    "trace": ("--trace", {"metavar": "FILE", "help": "write a Chrome/Perfetto trace"}),
}


def add_scheduler_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scheduler options")
    for option, (flag, settings) in _FLAGS.items():
        group.add_argument(flag, dest=option, default=argparse.SUPPRESS, **settings)


def scheduler_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, so that the Scheduler's own defaults hold for the rest."""
    return {option: value for option, value in vars(arguments).items() if option in _FLAGS}
