"""Scheduler options as flags of the same name, and the parsers of their values.

Parsing imports no NumPy, since `hetmm run` leaves that to the program.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from hetmm.units import spelled_limit

OPERATIONS = "matmul", "cholesky", "solve", "inv", "qr", "lstsq", "eigh", "eigvalsh", "svd"


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive_number(text: str) -> int:
    if whole_number(text) == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def size(text: str) -> tuple[int, ...]:
    return tuple(positive_number(part) for part in text.replace("×", "x").split("x"))


def add_operation_flag(parser: argparse.ArgumentParser) -> None:
    text = "a function of numpy.linalg, in place of the product"
    parser.add_argument("--operation", choices=OPERATIONS, default="matmul", help=text)


def sizes_given(arguments: argparse.Namespace) -> list[tuple[int, int, int]]:
    """As (m, n, k). An operation on one matrix has k = n."""
    count, form = (3, "MxNxK") if arguments.operation == "matmul" else (2, "MxN")
    for given in arguments.sizes:
        if len(given) not in (1, count):
            text = "x".join(map(str, given))
            raise argparse.ArgumentError(None, f"{text!r} is neither N nor {form}")
    return [(*x, *x[-1:] * 2)[:3] for x in arguments.sizes]


def levels(text: str) -> int | str:
    return text if text == "auto" else whole_number(text)


def memory_limit(text: str) -> int | dict[int, int]:
    try:
        return spelled_limit(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def device_indices(text: str) -> list[int]:
    if text in ("", "none"):
        return []
    return [whole_number(index.strip()) for index in text.split(",")]


def add_scheduler_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scheduler options", argument_default=argparse.SUPPRESS)

    def valued(flag: str, metavar: str, parse: Callable[[str], Any], text: str) -> None:
        group.add_argument(flag, metavar=metavar, type=parse, help=text)

    def turns_off(flag: str, option: str, text: str) -> None:
        group.add_argument(flag, dest=option, action="store_false", help=text)

    valued(
        "--devices",
        "0,1",
        device_indices,
        "indices from `hetmm probe`, or `none` (default: all GPUs and accelerators)",
    )
    turns_off("--no-cpu", "use_cpu", "give BLAS nothing that a chosen device can compute")
    valued(
        "--memory-limit",
        "SIZE",
        memory_limit,
        "memory per engine, as 2GiB, or per device, as 0=2GiB,1=512MiB",
    )
    valued("--k0", "N", whole_number, "leaves below this size go to BLAS")
    valued("--k1", "N", whole_number, "leaves from this size use several devices")
    valued("--recursion-point", "N", positive_number, "split into quadrants down to this size")
    group.add_argument(
        "--precision",
        choices=("highest", "high"),
        help="`high` is faster on tensor cores, with a normwise bound (default: highest)",
    )
    turns_off("--no-tensor-cores", "tensor_cores", "use only the portable kernel")
    valued(
        "--winograd",
        "LEVELS",
        levels,
        "levels of Winograd's recursion, or `auto`; the bound is then normwise",
    )
    group.add_argument(
        "--deterministic",
        action="store_true",
        help="the same inputs, devices and profile give the same bits",
    )
    valued("--profile", "NAME", str, "name or path of a machine profile")
    valued("--trace", "FILE", str, "write a Chrome/Perfetto trace")


def scheduler_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, so that the Scheduler's own defaults hold for the rest."""
    from hetmm.runtime.options import Options

    names = set(Options.__annotations__) - {"progress"}  # a command's own flag
    return {option: value for option, value in vars(arguments).items() if option in names}
