"""What each rank runs. It takes a Workload as JSON, and rank 0 prints the timings as JSON."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
from mpi4py import MPI

import hetmm.mpi
from experiments.records import Row
from experiments.scaling import blocking
from experiments.scaling.workload import TimedScheduler, Workload, check

WORLD = MPI.COMM_WORLD
ALGORITHMS: dict[str, Callable[..., np.ndarray]] = {
    "hetmm.mpi": hetmm.mpi.matmul,
    "blocking Allgatherv": blocking.matmul,
}


def measure(workload: Workload) -> Iterator[Row]:
    """The algorithms take turns, so that both meet the same drift in the machine's speed."""
    n, dtype, scheduler = workload.size, np.dtype(workload.dtype), workload.scheduler()
    b = np.random.default_rng(0).standard_normal((n, n), dtype)
    b_rows = b[hetmm.mpi.row_range(n)]
    for m, kinds in workload.rows(WORLD.size).items():
        height = len(range(m)[hetmm.mpi.row_range(m)])
        a_rows = np.random.default_rng(WORLD.rank + 1).standard_normal((height, n), dtype)
        for algorithm in ALGORITHMS.values():
            check(algorithm(a_rows, b_rows, WORLD, scheduler)[[0, -1]], a_rows[[0, -1]], b)
        runs: dict[str, list[Row]] = {name: [] for name in ALGORITHMS}
        for repeat in range(workload.repeats):
            for name in sorted(ALGORITHMS, reverse=bool(repeat % 2)):
                runs[name].append(_timed(ALGORITHMS[name], a_rows, b_rows, scheduler))
        for name, timings in runs.items():
            yield from ({"scaling": kind, "algorithm": name, "runs": timings} for kind in kinds)


def _timed(
    algorithm: Callable[..., np.ndarray], a: np.ndarray, b: np.ndarray, scheduler: TimedScheduler
) -> Row:
    """Seconds from barrier to barrier, and the mean rank's. Communication is all that is left."""
    scheduler.reset()
    WORLD.Barrier()
    start = time.perf_counter()
    algorithm(a, b, WORLD, scheduler)
    WORLD.Barrier()
    mine = time.perf_counter() - start, scheduler.compute_seconds, scheduler.transfer_seconds
    seconds, compute, transfer = np.mean(WORLD.allgather(mine), axis=0).tolist()
    split = {"compute": compute, "device transfer": transfer}
    return {"seconds": seconds, **split, "communication": seconds - compute - transfer}


if __name__ == "__main__":
    rows = list(measure(Workload(**json.loads(sys.argv[1]))))
    if WORLD.rank == 0:
        print(json.dumps([row | {"library": MPI.get_vendor()} for row in rows]))
