"""Print how an M×K matrix would be multiplied by a K×N one, without doing it."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from typing import Any

import hetmm
from hetmm.planning.plan import idle
from hetmm.profiles import files
from hetmm.tuning.flags import scheduler_options, whole_number
from hetmm.tuning.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (M N K | MxNxK | N) [options]"
    parser.add_argument("m", metavar="M", type=_lengths, help="rows of A and of C")
    n = parser.add_argument("n", metavar="N", type=_lengths, help="columns of B and of C")
    k = parser.add_argument("k", metavar="K", type=_lengths, help="columns of A, and rows of B")
    n.required = k.required = False  # with nargs="?", no flag could stand between the sizes
    parser.add_argument("--dtype", default="float32", help="a NumPy type (default: float32)")
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")


def run(arguments: argparse.Namespace) -> None:
    lengths = [*arguments.m, *(arguments.n or ()), *(arguments.k or ())]
    if len(lengths) not in (1, 3):
        raise argparse.ArgumentError(None, "give the size as M N K, MxNxK or N")
    m, n, k = lengths if len(lengths) == 3 else lengths * 3
    with hetmm.Scheduler(**_with_cards(scheduler_options(arguments))) as scheduler:
        plan = scheduler.plan(m, n, k, arguments.dtype)
    show(json.dumps(_record(plan), indent=2) if arguments.json else str(plan))


def _with_cards(options: dict[str, Any]) -> dict[str, Any]:
    """With a profile, `devices` names its cards. If it has only one, each index is one of those."""
    if not (options.get("profile") and (indices := options.get("devices"))):
        return options
    known = (profile := files.find(options["profile"])).devices
    if not known or any(device.kind == "cpu" for device in known):  # which only `devices` chooses
        return options
    if max(indices) >= len(known) > 1:
        raise ValueError(f"the profile {profile.name} has only cards 0 to {len(known) - 1}")
    cards = tuple(known[index % len(known)] for index in indices)
    return options | {"profile": replace(profile, devices=cards), "devices": None}


def _record(plan: hetmm.Plan) -> dict[str, Any]:
    problem, tiling = plan.problem, plan.tiling
    engines = [
        {
            "name": name,
            "share": tiling.speeds[name] / sum(tiling.speeds.values()),
            "kernel": blocking.kernel,
            "winograd_levels": blocking.levels,
        }
        for name, blocking in tiling.blockings.items()
    ]
    return {
        "version": hetmm.__version__,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "dtype": problem.result_dtype,
        "profile": plan.machine.profile_name,
        "predicted_seconds": plan.predicted_seconds,
        "leaves": plan.cuts[-1].count,
        "engines": engines,
        "idle": idle(plan),
    }


def _lengths(text: str) -> list[int]:
    return [whole_number(part) for part in text.replace("×", "x").split("x")]
