"""Time NumPy's and SciPy's factorizations under `hetmm.accelerate`, beside cuSOLVER and LAPACK.

The peer is PyTorch on cuSOLVER, from host arrays to host arrays, through pinned buffers that are
made beforehand. LAPACK is the same call without hetmm. Times are warm medians, but a call of LAPACK
that takes seconds runs once. Every answer's residual is recorded, and hetmm's is checked.

    python -m experiments.peers.linalg
    python -m experiments.peers.linalg --cases 'cholesky-*' --without LAPACK
    python -m experiments.peers.linalg --scale 0.02 --devices 0 --no-cpu
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

import hetmm
from experiments.command import Parser
from experiments.peers import cusolver
from experiments.records import RESULTS, Record, Row, markdown
from hetmm import units
from hetmm.host import blocks
from hetmm.tuning.benchmark import Shape, gaussian, let_blas_rest
from hetmm.tuning.flags import add_scheduler_flags, scheduler_options
from hetmm.tuning.operations import CheckedOperation
from hetmm.tuning.output import format_engines

PEER, LAPACK = RIVALS = "cuSOLVER", "LAPACK"

_TURNS, _TURN_SECONDS, _TURN_CALLS = 5, 0.01, 5

Prepared = tuple[CheckedOperation, Callable[..., Any]]


def _numpys(given: CheckedOperation) -> Prepared:
    return given, given.function_of(np.linalg)


def _scipys_cholesky(given: CheckedOperation) -> Prepared:
    return given, lambda a: scipy.linalg.cholesky(a).T


def _inverse_by_factor(given: CheckedOperation) -> Prepared:
    factor, identity = hetmm.linalg.cholesky(*given.arguments), np.eye(len(given.arguments[0]))
    inverse = CheckedOperation(replace(given.shape, operation="inv"), given.arguments)
    return inverse, lambda _: scipy.linalg.cho_solve((factor, True), identity)


def _of_kernel(given: CheckedOperation) -> Prepared:
    """A Gaussian process's, on points in a square, with noise of 1e-6 on the diagonal."""
    a = np.empty_like(given.arguments[0])
    x, y = np.random.default_rng(0).uniform(0, 10, (2, len(a)))

    def fill(rows: slice) -> None:
        a[rows] = np.exp(-((x[rows, None] - x) ** 2 + (y[rows, None] - y) ** 2) / 2)

    blocks.in_threads(fill, blocks.bands_of(a))
    np.fill_diagonal(a, 1 + 1e-6)
    return _numpys(CheckedOperation(given.shape, (a,)))


def _of_product(share: float, given: CheckedOperation) -> Prepared:
    """The covariance of so many samples, as a share of the size."""
    n = given.shape.n
    samples = gaussian(max(1, round(share * n)), n, given.shape.dtype, seed=3)
    a = hetmm.matmul(samples.T, samples) / len(samples)
    return _numpys(CheckedOperation(given.shape, (a,)))


def _of_clusters(given: CheckedOperation) -> Prepared:
    """Eight eigenvalues, each repeated to within 1e-10."""
    q, n = hetmm.linalg.qr(given.arguments[0])[0], given.shape.n
    a = hetmm.matmul(q * (np.arange(n) % 8 + np.linspace(1, 1 + 1e-10, n)), q.T)
    return _numpys(CheckedOperation(given.shape, (a,)))


@dataclass(frozen=True)
class Case:
    operation: str
    n: int
    rivals: tuple[str, ...] = ()
    variant: str = ""
    dtype: str = "float64"
    prepare: Callable[[CheckedOperation], Prepared] = _numpys
    options: dict[str, Any] = field(default_factory=dict)
    memory_share: float = 0.0
    """Of the matrix, as the `memory_limit`."""
    rows: int = 0
    """If it is not square."""

    @property
    def name(self) -> str:
        size = f"{self.rows}x" * bool(self.rows) + str(self.n)
        return "-".join(filter(None, (self.operation, size, self.variant)))


def _cases() -> Iterator[Case]:
    for name in "cholesky", "solve", "qr", "eigh", "svd":
        yield from (Case(name, n, (), "small") for n in (4, 64, 256, 512))
    for name in "cholesky", "solve":
        yield from (Case(name, n, RIVALS) for n in (1024, 2048, 4096))
        yield from (Case(name, 8192, (PEER,)), Case(name, 16384, RIVALS))
        yield Case(name, 16384, (), "portable", options={"tensor_cores": False})
        if name == "cholesky":
            yield Case(name, 16384, (), "kernel", prepare=_of_kernel)
        yield from (Case(name, 32768, (PEER,)), Case(name, 32768, (), "limited", memory_share=0.25))
    yield Case("cholesky", 32768, (PEER,), "scipy-float32", "float32", _scipys_cholesky)
    yield Case("cholesky", 8192, (LAPACK,), "cho_solve", prepare=_inverse_by_factor)
    yield Case("solve", 8192, (LAPACK,), "complex", "complex128")
    yield Case("inv", 16384, (PEER,))
    yield from (Case("qr", 2048, (PEER,), rows=65536), Case("qr", 8192, (PEER,)))
    yield Case("qr", 2048, (), "limited", memory_share=0.25, rows=65536)
    yield from (Case("svd", 1024, RIVALS, rows=65536), Case("lstsq", 1024, (LAPACK,), rows=65536))
    yield Case("svd", 4096, (PEER,))
    for n in 1024, 4096, 8192:
        yield Case("eigh", n, RIVALS)
        if n > 1024:
            yield Case("eigh", n, (LAPACK,), "covariance", prepare=partial(_of_product, 2))
    yield Case("eigh", 8192, (LAPACK,), "low-rank", prepare=partial(_of_product, 1 / 64))
    yield Case("eigh", 8192, (LAPACK,), "clustered", prepare=_of_clusters)
    yield Case("eigh", 8192, (LAPACK,), "kernel", prepare=_of_kernel)
    yield Case("eigh", 4096, (LAPACK,), "complex", "complex128")
    yield Case("eigh", 8192, (), "complex", "complex128")  # LAPACK takes minutes


def _rows(cases: Sequence[Case], arguments: argparse.Namespace) -> Iterator[Row]:
    options, made = scheduler_options(arguments), dict[Shape, CheckedOperation]()
    peer = None if PEER in arguments.without else cusolver.find()
    with hetmm.Scheduler(**options) as usual:
        for case in cases:
            m, n = (math.ceil(x * arguments.scale) for x in (case.rows or case.n, case.n))
            if (key := Shape(m, n, n, case.dtype, operation=case.operation)) not in made:
                made.clear()
                made[key] = CheckedOperation.gaussian(key)
            operation, function = case.prepare(made[key])
            limit = int(case.memory_share * operation.arguments[0].nbytes)
            changes: dict[str, Any] = case.options | ({"memory_limit": limit} if limit else {})
            scheduler = hetmm.Scheduler(**options | changes) if changes else usual
            scheduler.warm()
            with hetmm.accelerate(scheduler):
                row = {
                    "case": case.name,
                    "m": m,
                    "n": n,
                    "hetmm": _ours(operation, function, scheduler),
                }
            if case.variant == "small":
                _in_turns(row, operation, function, scheduler)
            if changes:
                scheduler.close()
            if peer and PEER in case.rivals:
                let_blas_rest()
                row[PEER] = operation.score(peer.function_for(operation))
            if LAPACK in case.rivals and LAPACK not in arguments.without:
                row[LAPACK] = operation.score(function, warm_up=False)
                let_blas_rest()
            print(*_cells(row), flush=True)
            yield row | {
                "status": "ok" if row["hetmm"]["error"] <= operation.tolerance else "wrong"
            }


def _ours(
    operation: CheckedOperation, function: Callable[..., Any], scheduler: hetmm.Scheduler
) -> Row:
    before, score = scheduler.report, operation.score(function)
    is_brief = scheduler.report is before  # the hooks pass it on, and record nothing
    return score | {"ran_on": "BLAS" if is_brief else format_engines(scheduler.report)}


def _in_turns(
    row: Row, operation: CheckedOperation, function: Callable[..., Any], scheduler: hetmm.Scheduler
) -> None:
    """A brief call's time drifts by more than hetmm adds to it, so the two sides take turns."""
    runs: dict[str, list[float]] = {"hetmm": [], LAPACK: []}
    for side in [*runs] * _TURNS:
        with hetmm.accelerate(scheduler) if side == "hetmm" else contextlib.nullcontext():
            stop, least = time.perf_counter() + _TURN_SECONDS, len(runs[side]) + _TURN_CALLS
            while (start := time.perf_counter()) < stop or len(runs[side]) < least:
                answer = function(*operation.arguments)
                runs[side].append(time.perf_counter() - start)
    row["hetmm"] |= {"seconds": statistics.median(runs["hetmm"])}
    row[LAPACK] = {"seconds": statistics.median(runs[LAPACK]), "error": operation.error(answer)}


def _cells(row: Row) -> list[str]:
    ours = row["hetmm"]
    cells = [row["case"], units.seconds(ours["seconds"]), f"{ours['error']:.0e}"]
    for theirs in map(row.get, RIVALS):
        ratio = theirs and theirs["seconds"] / ours["seconds"]
        cells += [units.seconds(theirs["seconds"]), f"{ratio:.2f}"] if theirs else ["", ""]
    return cells


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.peers.linalg", __doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="PATTERN")
    parser.add_argument("--without", nargs="+", default=[], choices=RIVALS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every size by this")
    parser.add_output("--json", RESULTS / "linalg.json", "FILE", "every figure")
    add_scheduler_flags(parser)
    arguments = parser.parse_args(argv)
    cases = [x for x in _cases() if any(fnmatch.fnmatch(x.name, y) for y in arguments.cases)]
    if not cases:
        parser.error(f"the cases are {', '.join(case.name for case in _cases())}")
    record = Record.collect(arguments.json, parser.command(argv), _rows(cases, arguments))
    headings = "case", "hetmm", "error", PEER, "ratio", LAPACK, "ratio"
    print(markdown(headings, map(_cells, record.where())))
    return int(not record.all_right)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
