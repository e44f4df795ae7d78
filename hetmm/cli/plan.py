"""Print how an M×K matrix would be multiplied by a K×N one, without doing it."""

from __future__ import annotations

import argparse

import hetmm
from hetmm.tuning.flags import scheduler_options, whole_number
from hetmm.tuning.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("m", metavar="M", type=whole_number, help="rows of A and of C")
    parser.add_argument("n", metavar="N", type=whole_number, help="columns of B and of C")
    parser.add_argument("k", metavar="K", type=whole_number, help="columns of A, and rows of B")
    parser.add_argument("--dtype", default="float32", help="a NumPy type (default: float32)")


def run(arguments: argparse.Namespace) -> None:
    with hetmm.Scheduler(**scheduler_options(arguments)) as scheduler:
        show(str(scheduler.plan(arguments.m, arguments.n, arguments.k, arguments.dtype)))
