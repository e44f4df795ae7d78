"""Times `hetmm.dask.matmul` and `dask.array.matmul` on a local cluster."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

import dask
import dask.array as da
from distributed import Client, LocalCluster, wait

import hetmm.dask
from experiments.records import Row
from experiments.scaling.workload import Workload, check

_CHUNKS_ALONG_EDGE = 4
_LIMIT_SECONDS = 600


def measure(workload: Workload, workers: int) -> Iterator[Row]:
    """From operands that the workers hold to a product that they hold. Each has one thread."""
    algorithms = {
        "hetmm.dask": functools.partial(hetmm.dask.matmul, **workload.options),
        "dask.array.matmul": da.matmul,
    }
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": workload.environment()}),
        LocalCluster(
            n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        b = _gaussian(workload, workload.size, seed=0)
        for m, kinds in workload.rows(workers).items():
            a = _gaussian(workload, m, seed=1)
            for algorithm in algorithms.values():
                check(*dask.compute(algorithm(a[:: m - 1], b), a[:: m - 1], b))
            runs: dict[str, list[Row]] = {name: [] for name in algorithms}
            for _ in range(max(1, workload.repeats // 3)):
                for name, algorithm in algorithms.items():
                    start = time.perf_counter()
                    c = algorithm(a, b).persist()
                    wait(c, _LIMIT_SECONDS)
                    runs[name].append({"seconds": time.perf_counter() - start})
                    client.cancel(c)
            for name, timings in runs.items():
                yield from ({"scaling": kind, "algorithm": name, "runs": timings} for kind in kinds)


def _gaussian(workload: Workload, rows: int, seed: int) -> da.Array:
    n, random = workload.size, da.random.default_rng(seed)
    chunks = max(1, n // _CHUNKS_ALONG_EDGE)
    matrix = random.standard_normal((rows, n), chunks=chunks).astype(workload.dtype).persist()
    wait(matrix, _LIMIT_SECONDS)
    return matrix
