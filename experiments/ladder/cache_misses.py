"""Count the cache misses of the serial CPU rungs, on the caches that cachegrind simulates.

It needs valgrind, and takes about ten minutes.

    python -m experiments.ladder.cache_misses
"""

from __future__ import annotations

import argparse
import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from experiments.command import Parser
from experiments.ladder.rungs import LADDER, Settings
from experiments.records import RESULTS, Record, Row, markdown
from hetmm.tuning.benchmark import CheckedProduct, Shape
from hetmm.tuning.flags import positive_number

_MODULE = "experiments.ladder.cache_misses"
_ROOT = Path(__file__).resolve().parents[2]

# Bytes, ways and line size: a recent Xeon core's first level, and about its second. Cachegrind
# has only two, and matrices of this size would never leave a third.
_CACHES = {"D1": "49152,12,64", "LL": "1048576,16,64"}
_COUNTS = {
    "instructions": ("Ir",),
    "48 KiB misses": ("D1mr", "D1mw"),
    "1 MiB misses": ("DLmr", "DLmw"),
}


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.inside:
        _fork_for_each_rung(arguments.size, arguments.block_size)
        return 0
    if not shutil.which("valgrind"):
        parser.error("valgrind is not installed")
    command = parser.command(argv)
    record = Record.collect(arguments.json, command, _rows(argv))
    lines = [
        (row["rung"], *(f"{row[name] / 1e6:,.1f}" for name in _COUNTS)) for row in record.where()
    ]
    print(f"Millions, in one float32 product at n = {arguments.size}, on simulated caches:\n")
    print(markdown(("rung", *_COUNTS), lines))
    return 0 if record.all_right else 1


def _rows(argv: Sequence[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=yes", f"--log-file={folder}/log"]
        valgrind += [f"--{cache}={geometry}" for cache, geometry in _CACHES.items()]
        valgrind += [f"--cachegrind-out-file={folder}/%p"]
        output = subprocess.check_output(
            [*valgrind, sys.executable, "-m", _MODULE, "--inside", *argv],
            cwd=_ROOT,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
        )
        for row in map(json.loads, output.splitlines()):
            before, after = (_totals(Path(folder, str(pid))) for pid in row.pop("pids"))
            counts = {
                name: sum(after[event] - before[event] for event in events)
                for name, events in _COUNTS.items()
            }
            yield {**row, "simulated_caches": _CACHES, **counts}


def _totals(path: Path) -> dict[str, int]:
    lines = {line.split()[0]: line.split()[1:] for line in path.read_text().splitlines() if line}
    return dict(zip(lines["events:"], map(int, lines["summary:"]), strict=True))


def _fork_for_each_rung(n: int, block_sizes: Sequence[int]) -> None:
    """Runs under valgrind. A child inherits the counts so far, and writes its own as it exits.

    So a child that multiplies, less one that does nothing, is the product without the
    interpreter's start or the compiler.
    """
    routines = {
        **{name: LADDER[name].build(Settings()) for name in ("ijk", "ikj")},
        **{f"tiled, block {x}": LADDER["tiled"].build(Settings(block_size=x)) for x in block_sizes},
        "blas, one thread": LADDER["blas"].build(Settings()),
    }
    tiny, product = (CheckedProduct.gaussian(Shape(size, size, size)) for size in (8, n))
    out = np.frombuffer(mmap.mmap(-1, product.out.nbytes), product.out.dtype).reshape(n, n)
    for name, routine in routines.items():
        routine(tiny.a, tiny.b, tiny.out)
        out[:] = np.nan
        pids = _in_child(lambda: None), _in_child(partial(routine, product.a, product.b, out))
        status = "ok" if product.error(out) <= product.shape.tolerance else "wrong"
        print(json.dumps({"rung": name, "n": n, "status": status, "pids": pids}), flush=True)


def _in_child(work: Callable[[], object]) -> int:
    if not (pid := os.fork()):
        try:
            work()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    return pid


def _parser() -> Parser:
    parser = Parser(_MODULE, __doc__)
    add = partial(parser.add_argument, type=positive_number)
    add("--size", default=1000, metavar="N", help="default: %(default)s")
    add("--block-size", nargs="+", default=[64, 256], metavar="EDGE", help="default: 64 256")
    parser.add_output("--json", RESULTS / "cache_misses.json", "FILE", "the data")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
