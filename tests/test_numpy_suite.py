"""NumPy's own tests of `matmul`, run on hetmm with a device forced."""

import importlib
from unittest import mock

import numpy as np
import pytest
from routes import DEVICE_ROUTES, route_fixture

_core = "numpy._core" if np.lib.NumpyVersion(np.__version__) >= "2.0.0.dev0" else "numpy.core"
with mock.patch.object(pytest.mark, "_config", None):  # its markers are not registered here
    numpy_tests = importlib.import_module(f"{_core}.tests.test_multiarray")

route = route_fixture(DEVICE_ROUTES[1:2])

NO_FLOAT_PRODUCT = {
    "test_empty_out",
    "test_exceptions",
    "test_matmul_bool",
    "test_matmul_empty",
    "test_matmul_exception_add",
    "test_matmul_exception_multiply",
    "test_matmul_object_out_refcount",
    "test_matmul_object_type_scalar",
}


class NumpyWith:
    """The `numpy` module with another `matmul`. The real one stays as it is, for hetmm's BLAS."""

    def __init__(self, matmul):
        self.matmul = matmul

    def __getattr__(self, name):
        return getattr(np, name)


class TestMatmul(numpy_tests.TestMatmul):
    @pytest.fixture(autouse=True)
    def _point_at_hetmm(self, request, route, monkeypatch):
        scheduler, calls, on_device = route.scheduler(), [], []

        def matmul(a, b, out=None):
            calls.append(a.size * b.size)
            result = scheduler.matmul(a, b, out)
            if calls[-1] and (dtype := np.result_type(a, b)).char in "efdFD":
                route.assert_ran_fast(scheduler, dtype)
                on_device.append(dtype)
            return result

        self.matmul = matmul
        monkeypatch.setattr(numpy_tests, "np", NumpyWith(matmul))
        yield
        assert calls, "the test never reached hetmm"
        assert on_device or not any(calls) or request.node.originalname in NO_FLOAT_PRODUCT
