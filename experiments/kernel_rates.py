"""Time each multiply kernel alone, beside cuBLAS and CLBlast, with the data already on the device.

A run is a fifth of a second or more of launches back to back, so that a power limit shows. The
median of five runs counts, and every answer is checked against float64. hetmm's times include
preparing both panels, which is also given separately, and any guard and rebuilding.

    python -m experiments.kernel_rates
    python -m experiments.kernel_rates --float32 1024 --float64 1024
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl

if not __package__:  # run as a script
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from experiments import machine
from experiments.command import Parser
from experiments.records import RESULTS
from experiments.stopwatch import Missing, Timing, outcome
from hetmm.engines.opencl.kernels.building import build
from hetmm.engines.opencl.kernels.guarded import Guarded
from hetmm.engines.opencl.kernels.multiply import Layout, Panel, Target, capability
from hetmm.engines.opencl.kernels.trials import run, scratch
from hetmm.profiles.kernels import candidates
from hetmm.tuning.benchmark import CheckedProduct, Shape

_RUNS = 5
_RUN_SECONDS = 0.2


def main(argv: Sequence[str]) -> int:
    """Returns 1 if one of hetmm's kernels failed or was wrong."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    device = devices[arguments.device]
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    queue = cl.CommandQueue(cl.Context([device]), properties=profiling)

    results, all_right = [], True
    for dtype in ("float32", "float64"):
        ours = list(candidates(capability(device), dtype, "high"))
        timers: dict[str, Callable[[CheckedProduct], Timing]] = {
            **{name: partial(time_kernel, queue, name) for name in ours},
            "cuBLAS": time_cublas,
            "CLBlast": partial(time_clblast, queue),
        }
        for n in getattr(arguments, dtype):
            product = CheckedProduct.gaussian(Shape(n, n, n, dtype))
            print(f"{product.shape} {dtype} on {device.name}")
            for name, timer in timers.items():
                timing = outcome(product.shape, timer, product)
                print(f"  {name:<21}{timing}", flush=True)
                results.append({"dtype": dtype, "n": n, "kernel": name, **timing.as_json()})
                all_right &= timing.status == "ok" or name not in ours

    record = {
        "command": parser.command(argv),
        "device": {"name": device.name, "driver": device.driver_version},
        "versions": machine.versions(),
        "results": results,
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(record, indent=1) + "\n")
    print(f"Saved {arguments.json}")
    return 0 if all_right else 1


def time_kernel(queue: cl.CommandQueue, name: str, product: CheckedProduct) -> Timing:
    kernel = build(queue.context, name, product.a.dtype)
    n, panels, preparing = product.shape.n, [], []
    for matrix, rows_first in [(product.a, True), (product.b, False)]:
        layout = Layout(1, n, n, rows_first)
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, kernel.panel_bytes(layout))
        panels.append(Panel(buffer, layout))
        preparing += kernel.prepare(_uploaded(queue, matrix), panels[-1])

    (left, right), tile = panels, _poisoned(queue, product)
    multiply = kernel.multiply(left, right, Target(tile, scratch=scratch(queue, kernel, 1, n, n)))

    def launch() -> None:
        for each in *preparing, *multiply:
            each(queue, ())

    timing = _time(product, launch, queue.finish, lambda out: cl.enqueue_copy(queue, out, tile))
    events = run(queue, preparing)
    prepare_seconds = 1e-9 * sum(event.profile.end - event.profile.start for event in events)
    if isinstance(kernel, Guarded) and kernel.refusals(queue):
        raise RuntimeError(f"the guard sent the blocks to {kernel.reserve.name}")
    return timing.noting(f"prepare {1e3 * prepare_seconds:.2f} ms", prepare_seconds=prepare_seconds)


def time_cublas(product: CheckedProduct) -> Timing:
    os.environ["CUPY_TF32"] = "0"
    try:
        import cupy
    except ImportError as error:
        raise Missing("CuPy is not installed") from error
    a, b = cupy.asarray(product.a), cupy.asarray(product.b)
    c = cupy.full_like(a, math.nan)
    launch = partial(cupy.matmul, a, b, out=c)
    timing = _time(product, launch, cupy.cuda.Device().synchronize, lambda out: c.get(out=out))
    return timing.noting("through CuPy, TF32 off")


def time_clblast(queue: cl.CommandQueue, product: CheckedProduct) -> Timing:
    try:
        library = ctypes.CDLL("libclblast.so.1")
    except OSError as error:
        raise Missing("libclblast.so.1 is not installed") from error
    single = product.a.dtype == np.float32
    gemm = library.CLBlastSgemm if single else library.CLBlastDgemm
    scalar = ctypes.c_float if single else ctypes.c_double
    row_major, not_transposed, n = 101, 111, ctypes.c_size_t(product.shape.n)

    buffers = _uploaded(queue, product.a), _uploaded(queue, product.b), _poisoned(queue, product)
    a, b, c = ((ctypes.c_void_p(buffer.int_ptr), ctypes.c_size_t(0), n) for buffer in buffers)
    order = row_major, not_transposed, not_transposed
    handle = ctypes.byref(ctypes.c_void_p(queue.int_ptr))

    def launch() -> None:
        if status := gemm(*order, n, n, n, scalar(1), *a, *b, scalar(0), *c, handle, None):
            raise RuntimeError(f"CLBlast returned {status}")

    timing = _time(
        product, launch, queue.finish, lambda out: cl.enqueue_copy(queue, out, buffers[2])
    )
    return timing.noting("as shipped, not tuned for this device")


def _time(
    product: CheckedProduct,
    launch: Callable[[], object],
    finish: Callable[[], object],
    download: Callable[[np.ndarray], object],
) -> Timing:
    def seconds_each(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        finish()
        return (time.perf_counter() - start) / launches

    warm_up_seconds = seconds_each(1)
    launches = math.ceil(_RUN_SECONDS / seconds_each(1))
    runs = tuple(seconds_each(launches) for _ in range(_RUNS))
    download(product.out)
    error = product.error(product.out)
    status = "ok" if error <= product.shape.tolerance else "wrong"
    return Timing(product.shape, status, runs, error, warm_up_seconds)


def _uploaded(queue: cl.CommandQueue, matrix: np.ndarray) -> cl.Buffer:
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, matrix.nbytes)
    cl.enqueue_copy(queue, buffer, matrix)
    return buffer


def _poisoned(queue: cl.CommandQueue, product: CheckedProduct) -> cl.Buffer:
    """Room for the product, full of a value that is wrong but survives being scaled by beta = 0."""
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, product.out.nbytes)
    cl.enqueue_fill_buffer(queue, buffer, product.out.dtype.type(1e30), 0, buffer.size)
    return buffer


def _parser() -> Parser:
    parser = Parser("experiments.kernel_rates", __doc__)
    parser.add_argument("--device", type=int, default=0, help="index among all OpenCL devices")
    for dtype, sizes in [("float32", [4096, 8191, 8192]), ("float64", [16384])]:
        parser.add_argument(
            f"--{dtype}", type=int, nargs="*", default=sizes, metavar="N", help=f"default {sizes}"
        )
    parser.add_output("--json", RESULTS / "kernel_rates.json", "FILE", "where the figures go")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
