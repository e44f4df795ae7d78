"""Time hetmm beside a pinned PyTorch pipeline, cuBLASXt, CuPy and PyTorch round trips, and NumPy.

Time is wall clock from host arrays in to a host array out. All share the same arrays in one
process. Each is warmed up, the median run counts, and each run's answer is checked on a sample:
integers exactly, and floating-point numbers against a more precise product. The column "link" is
the time that the operands and the result alone take to cross to and from the first device, and
"copying" the time that the host alone takes to copy them.

    python -m experiments.peers --json peers.json
    python -m experiments.peers --cases 'square-*' gram --no-peers
    python -m experiments.peers --cases 'float64-*' --peers 'PyTorch pinned' NumPy
    python -m experiments.peers --scale 0.03 --devices 0 --no-cpu
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import hetmm
from experiments.command import Parser
from experiments.peers.cases import RESIDENT, Case, all_cases, select
from experiments.peers.libraries import PEERS, time_resident
from experiments.peers.ours import time_hetmm
from experiments.peers.products import product_of
from experiments.peers.results import Results
from experiments.stopwatch import Stopwatch, outcome
from hetmm.tuning.benchmark import CheckedProduct
from hetmm.tuning.flags import add_scheduler_flags, positive_number, scheduler_options
from hetmm.tuning.output import show

_BURST_SECONDS = 0.05
_HOPELESS = 1.5  # a peer this many times slower than the best so far is dropped early


def main(argv: Sequence[str]) -> int:
    """Returns 1 if hetmm failed or was wrong in any case."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        cases = select(all_cases(arguments.scale), arguments.cases)
    except ValueError as error:
        parser.error(str(error))

    results = Results(cases, parser.command(argv), arguments.json)
    stopwatch = Stopwatch(arguments.repeats, burst_seconds=_BURST_SECONDS * min(arguments.scale, 1))
    options = scheduler_options(arguments)
    with hetmm.Scheduler(**options) as scheduler:
        for shape in dict.fromkeys(case.shape for case in cases):
            print(f"{shape} {shape.dtype}", flush=True)
            product = product_of(shape)
            group = [case for case in cases if case.shape == shape]
            for case in group:
                timing = outcome(shape, time_hetmm, case, product, stopwatch, scheduler, options)
                results.add_case(case.name, timing)
            _time_peers(group, arguments.peers, product, stopwatch, results)
            del product  # before the next one is allocated
    show("", results.table())
    return 0 if results.hetmm_was_right() else 1


def _time_peers(
    cases: Sequence[Case],
    chosen: Sequence[str],
    product: CheckedProduct,
    stopwatch: Stopwatch,
    results: Results,
) -> None:
    for name, time_peer in {**PEERS, RESIDENT: time_resident}.items():
        compared = [case for case in cases if case.is_compared_with(name)]
        if name in chosen and compared:
            bests = map(results.best_peer, compared)
            to_beat = max(best[1].seconds if best else math.inf for best in bests)
            impatient = replace(stopwatch, hopeless_seconds=_HOPELESS * to_beat)
            results.add_peer(name, outcome(product.shape, time_peer, product, impatient))


def _parser() -> Parser:
    parser = Parser("experiments.peers", __doc__)
    names = ", ".join(case.name for case in all_cases(scale=1))
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help=f"names or shell patterns (default: all) among {names}",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size by this")
    parser.add_argument(
        "--repeats",
        type=positive_number,
        default=5,
        help="timed runs (default: 5); brief calls get more, each timed as a burst",
    )
    peers = [*PEERS, RESIDENT]
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=peers,
        default=peers,
        metavar="NAME",
        help=f"time only these (default: all) among {', '.join(map(repr, peers))}",
    )
    parser.add_argument(
        "--no-peers", dest="peers", action="store_const", const=[], help="time hetmm alone"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    add_scheduler_flags(parser)
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
