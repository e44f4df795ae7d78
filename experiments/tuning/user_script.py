"""A user's whole script: `python -m experiments.tuning.user_script numpy|hetmm N PRODUCTS`.

It prints, as JSON, the time of the library's import and of each product, and the worst error.
"""

from __future__ import annotations

import importlib
import json
import sys
import time

import numpy as np

_SAMPLES = 8


def main(library: str, n: int, products: int) -> None:
    a, b = np.random.default_rng(0).random((2, n, n), np.float32)
    sample = np.linspace(0, n - 1, _SAMPLES, dtype=int)
    # Not `matmul`, which would start BLAS's threads off the clock.
    expected = np.einsum("il,lj->ij", a[sample], b[:, sample], dtype=np.float64)

    start = time.perf_counter()
    module = importlib.import_module(library)
    import_seconds = time.perf_counter() - start
    product_seconds, errors = [], []
    for _ in range(products):
        start = time.perf_counter()
        c = module.matmul(a, b)
        product_seconds.append(time.perf_counter() - start)
        errors.append(abs(c[np.ix_(sample, sample)] / expected - 1).max())

    engines = module.default_scheduler().report.engines if library == "hetmm" else ()
    figures = {
        "import_seconds": import_seconds,
        "product_seconds": product_seconds,
        "error": float(np.max(errors)),
        "ended_on": " + ".join(engine.name for engine in engines) or "BLAS",
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
