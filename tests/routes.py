"""The ways by which a product can be computed, for tests that must hold on each of them."""

import contextlib

import numpy as np
import pytest
from support import launches

import hetmm
from hetmm.engines import hardware

DEVICE_ROUTES = ("portable", "staged", pytest.param("mma", marks=pytest.mark.gpu))
"""The portable kernel; the best kernel, through the pinned ring; the older tensor-core kernel."""

ROUTES = ("blas", *DEVICE_ROUTES)

FLOATS = ("float32", "float64", "complex64", "complex128", "float16")


class Route(contextlib.ExitStack):
    """Makes schedulers that use one engine alone, and checks from their reports that they did."""

    def __init__(self, request):
        super().__init__()
        self.name = request.param
        self.device = None
        if self.name != "blas":
            self.device = request.getfixturevalue("discrete" if self.name == "staged" else "device")
        if self.name == "mma":
            kernels = hardware.devices()[self.device].kernels
            if "mma-bf16x6" not in kernels["float32"]:
                pytest.skip("needs a GPU with bfloat16 tensor cores")
            older = dict.fromkeys(("float32", "float32-high"), ("mma-bf16x6", "portable"))
            older["float16"] = "mma-f16", "portable"
            request.getfixturevalue("pretend")(self.device, kernels={**kernels, **older})

    def scheduler(self, engines=1, **options):
        if self.device is None:
            forced = {"devices": [], "k0": 0}  # with a threshold, even tiny products are planned
        else:
            forced = {"devices": [self.device] * engines, "use_cpu": False}
            forced["tensor_cores"] = self.name != "portable"
            forced["k1"] = 0 if engines > 1 else None
        return self.enter_context(hetmm.Scheduler(**{**forced, **options}))

    def assert_ran(self, scheduler):
        """The last call ran on this route's engine, and on no other."""
        kinds = {engine.kind for engine in scheduler.report.engines}
        assert kinds == {"blas" if self.device is None else "opencl"}
        assert self.device is None or launches(scheduler) > 0

    def assert_ran_fast(self, scheduler, dtype, precision="highest"):
        """And no block left the fastest kind of kernel that the route has."""
        self.assert_ran(scheduler)
        if self.device is None:
            return
        use = "float64" if np.finfo(dtype).bits == 64 else "float32"
        use += "-high" if (use, precision) == ("float32", "high") else ""
        kernels = hardware.devices()[self.device].kernels
        *tensor, portable = kernels["float16" if np.dtype(dtype) == "float16" else use]
        expected = tensor if tensor and self.name != "portable" else [portable]
        assert all(x.kernel in expected for x in scheduler.report.engines if x.launches)


def route_fixture(names=ROUTES):
    """A fixture that gives each of these routes in turn."""

    @pytest.fixture(params=names)
    def route(request):
        with Route(request) as made:
            yield made

    return route


def total(scheduler, field):
    """A field of the last report, summed over its engines."""
    return sum(getattr(engine, field) for engine in scheduler.report.engines)
