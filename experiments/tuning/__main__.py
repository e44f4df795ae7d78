"""Sweep the scheduler's thresholds and check its cost model. Each writes data and a plot.

  recursion  one product at each recursion point
  limited    the same, with too little memory on the device
  k0         BLAS against one device, over n
  k1         one device against all, over n
  engines    each alone, on a product each and all on one, beside the paper's policy
  model      predicted against measured, automatic against hand-set, with and without the CPU
  scaling    simulated: 1 to 8 GPUs, and GPU + APU + CPU

The first four are runs of `hetmm sweep`, to which --rounds does not apply.
With only one device, k1 and engines name it twice, and their plots say so.

    python -m experiments.tuning
    python -m experiments.tuning recursion limited k0 k1 --publish
    python -m experiments.tuning k0 k1 --no-plot --results elsewhere
    python -m experiments.tuning --replot --publish
    python -m experiments.tuning --devices 0 --scale 0.05
"""

from __future__ import annotations

import argparse
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from experiments.command import Parser
from experiments.records import IMAGES, RESULTS, Record, Row
from experiments.stopwatch import Missing
from experiments.tuning import engines, model, scaling, thresholds
from experiments.tuning.bench import Bench
from hetmm.tuning import plots
from hetmm.tuning.flags import device_indices, positive_number


@dataclass(frozen=True)
class Experiment:
    measure: Callable[[Bench], Iterator[Row]]
    draw: Callable[[Record], Any]
    tabulate: Callable[[Record], str] | None = None


EXPERIMENTS = {
    "recursion": Experiment(thresholds.measure_recursion, thresholds.draw),
    "limited": Experiment(thresholds.measure_limited_recursion, thresholds.draw),
    "k0": Experiment(thresholds.measure_k0, thresholds.draw),
    "k1": Experiment(thresholds.measure_k1, thresholds.draw),
    "engines": Experiment(engines.measure, engines.draw),
    "model": Experiment(model.measure, model.draw, model.tabulate),
    "scaling": Experiment(scaling.measure, scaling.draw),
}


def main(argv: Sequence[str]) -> int:
    """Returns 1 if an experiment failed or an answer was wrong."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.names) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {min(unknown)!r}: try {', '.join(EXPERIMENTS)}")
    command, all_right = parser.command(argv), True
    with Bench(arguments.devices, arguments.scale, arguments.rounds, arguments.profile) as bench:
        for name in arguments.names or EXPERIMENTS:
            print(name, flush=True)
            start = time.perf_counter()
            try:
                all_right &= _perform(name, bench, arguments, command)
            except Missing as reason:
                print(f"  skipped: {reason}")
            except Exception:  # the other experiments are still worth having
                traceback.print_exc()
                all_right = False
            print(f"  {name} took {time.perf_counter() - start:.1f} s\n", flush=True)
    return 0 if all_right else 1


def _perform(name: str, bench: Bench, arguments: argparse.Namespace, command: str) -> bool:
    experiment, path = EXPERIMENTS[name], arguments.results / f"{name}.json"
    if not arguments.replot:
        record = Record.collect(path, command, experiment.measure(bench))
    elif path.exists():
        record = Record.read(path)
    else:
        raise Missing(f"there is no {path}")
    if experiment.tabulate:
        print(f"\n{experiment.tabulate(record)}\n")
    if arguments.plot:
        plots.save(experiment.draw(record), arguments.images / f"tuning-{name}.png")
    return record.all_right


def _parser() -> Parser:
    parser = Parser("experiments.tuning", __doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="experiments to run (default: all)")
    add("--devices", type=device_indices, metavar="0,1", help="default: all GPUs and accelerators")
    add("--scale", type=float, default=1.0, help="multiply every measured size by this")
    add("--rounds", type=positive_number, default=3, help="the fewest timed runs (default: 3)")
    add("--profile", default="nvidia-h200", help="whose GPU is simulated (default: %(default)s)")
    parser.add_output("--results", RESULTS / "tuning", "DIR", "for the JSON")
    parser.add_output("--images", IMAGES, "DIR", "for the plots")
    add("--no-plot", dest="plot", action="store_false", help="only measure")
    add("--replot", action="store_true", help="measure nothing: read the JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
