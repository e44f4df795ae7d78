"""Print how an M×K matrix would be multiplied by a K×N one, without doing it."""

from __future__ import annotations

import argparse

import hetmm
from hetmm.tuning.flags import scheduler_options, whole_number
from hetmm.tuning.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (M N K | MxNxK | N) [options]"
    parser.add_argument("m", metavar="M", type=_lengths, help="rows of A and of C")
    n = parser.add_argument("n", metavar="N", type=_lengths, help="columns of B and of C")
    k = parser.add_argument("k", metavar="K", type=_lengths, help="columns of A, and rows of B")
    n.required = k.required = False  # with nargs="?", no flag could stand between the sizes
    parser.add_argument("--dtype", default="float32", help="a NumPy type (default: float32)")


def run(arguments: argparse.Namespace) -> None:
    lengths = [*arguments.m, *(arguments.n or ()), *(arguments.k or ())]
    if len(lengths) not in (1, 3):
        raise argparse.ArgumentError(None, "give the size as M N K, MxNxK or N")
    m, n, k = lengths if len(lengths) == 3 else lengths * 3
    with hetmm.Scheduler(**scheduler_options(arguments)) as scheduler:
        show(str(scheduler.plan(m, n, k, arguments.dtype)))


def _lengths(text: str) -> list[int]:
    return [whole_number(part) for part in text.replace("×", "x").split("x")]
