"""Time hetmm beside NumPy on Gaussian matrices, and check both against float64."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from rich.live import Live

import hetmm
from hetmm.tuning.benchmark import CheckedProduct, Shape, let_blas_rest
from hetmm.tuning.flags import positive_number, scheduler_options
from hetmm.tuning.output import console, format_engines, show, table
from hetmm.units import format_teraflops

# Round and awkward sizes in turn, as (m, n, k), in order of work.
_LADDER = (
    (512, 512, 512),
    (1023, 1023, 1023),
    (3001, 509, 2050),
    (2048, 2048, 2048),
    (4097, 4097, 4097),
    (8192, 8192, 8192),
    (16384, 16384, 16384),
)
_LONGEST_RUN_SECONDS = 5.0  # the ladder ends before a size that is expected to take longer
_ENOUGH_SECONDS = 2.0  # a size is not repeated once its timed runs add up to this
_REPEATS = 5


@dataclass(frozen=True)
class _Score:
    flops: int
    seconds: float
    error: float

    def cells(self) -> tuple[str, str]:
        return format_teraflops(self.flops, self.seconds), f"{self.error:.1e}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sizes",
        nargs="*",
        metavar="SIZE",
        type=_size,
        help="N or MxNxK (default: growing sizes, until a product takes seconds)",
    )
    parser.add_argument(
        "--dtype", choices=("float32", "float64"), default="float32", help="(default: float32)"
    )


def run(arguments: argparse.Namespace) -> None:
    headings = ("m×n×k", "hetmm\nTFLOP/s", "error", "NumPy\nTFLOP/s", "error", "ratio", "ran on")
    results = table(*headings, text=("ran on",))
    seconds_per_flop = 0.0
    with hetmm.Scheduler(**scheduler_options(arguments)) as scheduler:
        scheduler.warm()
        show(f"{arguments.dtype}, host to host, warm. Errors are relative to float64.", "")
        with Live(results, console=console(), auto_refresh=False, transient=True) as live:
            for m, n, k in arguments.sizes or _LADDER:
                shape = Shape(m, n, k, arguments.dtype)
                if not arguments.sizes and shape.flops * seconds_per_flop > _LONGEST_RUN_SECONDS:
                    break
                ours, numpys = _race(CheckedProduct.gaussian(shape), scheduler)
                ratio = f"{numpys.seconds / ours.seconds:.2f}"
                engines = format_engines(scheduler.report)
                results.add_row(str(shape), *ours.cells(), *numpys.cells(), ratio, engines)
                live.refresh()
                seconds_per_flop = max(ours.seconds, numpys.seconds) / shape.flops
    show(results)


def _size(text: str) -> tuple[int, int, int]:
    match [positive_number(part) for part in text.replace("×", "x").split("x")]:
        case [n]:
            return n, n, n
        case [m, n, k]:
            return m, n, k
    raise argparse.ArgumentTypeError(f"{text!r} is neither N nor MxNxK")


def _race(problem: CheckedProduct, scheduler: hetmm.Scheduler) -> tuple[_Score, _Score]:
    ours = _score(problem, scheduler.matmul)
    if ours.error > problem.shape.tolerance:
        raise hetmm.DeviceError(
            f"wrong answer at {problem.shape} from {format_engines(scheduler.report)}: "
            f"the error is {ours.error:.1e}, and {problem.shape.tolerance:.1e} is allowed"
        )
    numpys = _score(problem, np.matmul)
    let_blas_rest()
    return ours, numpys


def _score(problem: CheckedProduct, matmul: Callable[..., np.ndarray]) -> _Score:
    """The median time after a warm-up, and the largest error of any run."""

    def multiply() -> np.ndarray:
        return matmul(problem.a, problem.b, out=problem.out)

    _, worst = problem.attempt(multiply)
    runs: list[float] = []
    while len(runs) < _REPEATS and sum(runs) < _ENOUGH_SECONDS:
        seconds, error = problem.attempt(multiply)
        runs.append(seconds)
        worst = max(worst, error)
    return _Score(problem.shape.flops, statistics.median(runs), worst)
