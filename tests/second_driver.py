"""hetmm on a second OpenCL implementation, alone and beside PoCL.

`.ci/drivers` installs one and runs this file by name; `make test` does not collect it.
"""

import numpy as np
import pyopencl as cl
import pytest
from numerics import assert_within, gaussian, laid_out
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl import discovery
from hetmm.engines.opencl.kernels import trials
from hetmm.engines.opencl.kernels.parameters import Parameters, candidate_shapes, gpu_defaults
from hetmm.profiles.kernels import PORTABLE

pytestmark = pytest.mark.filterwarnings("error:.*failed, so its work moves")

TYPES = ["float32", "float64", "complex64", "complex128"]


@pytest.fixture(scope="module")
def other():
    """The first device that is not PoCL's."""
    found = [d for d in hetmm.devices() if d.platform != "Portable Computing Language"]
    assert found, "only PoCL is listed: the loader skips a driver whose libraries do not load"
    return found[0]


@pytest.fixture(params=["mapped", "staged"])
def scheduler(request, other, pretend, chunks_of):
    """Makes schedulers for that device alone, driven as an APU is and then as a card is."""
    if request.param == "staged":
        pretend(other.index, shares_host_memory=False)
        chunks_of(128 << 10)
    return lambda **options: hetmm.Scheduler([other.index], use_cpu=False, **options)


@pytest.mark.parametrize("dtype", [*TYPES, "float16"])
def test_ragged_products_keep_the_error_bound(scheduler, dtype):
    a, b = gaussian((151, 300), dtype, 1), laid_out(gaussian((300, 77), dtype, 2), "F")
    with scheduler() as alone:
        assert_within(16, alone.matmul(a, b), a, b)
        assert launches(alone)


def test_repeated_calls_see_new_values(scheduler):
    """From the third on they are direct calls."""
    with scheduler() as alone:
        for seed in range(5):
            a, b = whole_numbers((90, 70), seed=seed), whole_numbers((70, 50), seed=seed + 9)
            np.testing.assert_array_equal(alone.matmul(a, b), a @ b)
            assert launches(alone)


def test_stacks_and_symmetric_products(scheduler):
    stack, x = whole_numbers((5, 33, 40)), whole_numbers((40, 300), seed=1)
    with scheduler() as alone:
        for a, b in (stack, x), (x.T, x):
            np.testing.assert_array_equal(alone.matmul(a, b), a @ b)
            assert launches(alone)


@pytest.mark.parametrize(
    "options", [{"memory_limit": 600 << 10}, {"recursion_point": 96}, {"winograd": 1}], ids=str
)
def test_many_tiles_with_alpha_and_beta(scheduler, options):
    a, b, c = (whole_numbers((384, 384), seed=seed) for seed in range(3))
    expected = 2 * a @ b - c
    with scheduler(**options) as alone:
        np.testing.assert_array_equal(alone.gemm(a, b, c, alpha=2, beta=-1), expected)
        assert launches(alone)


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_every_default_shape_passes_the_self_check(other, dtype):
    """Its own, and those of the GPUs that are not at hand."""
    queue = cl.CommandQueue(discovery.context(other))
    shapes = [Parameters(**shape) for shape in candidate_shapes(queue.device, dtype)]
    for vendor, name in ("NVIDIA", ""), ("AMD", "gfx942"), ("AMD", "gfx1100"):
        shapes += gpu_defaults(vendor, name, dtype)
    for shape in dict.fromkeys(shapes):
        assert trials.checked(queue, PORTABLE, dtype, vars(shape)).name == PORTABLE


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_product_runs_on_two_drivers(other, pocl_pair, dtype):
    """`deterministic` stops the device that is ready first from taking the other's share."""
    a, b = whole_numbers((768, 500), dtype), whole_numbers((500, 768), dtype, seed=1)
    options = {"use_cpu": False, "k1": 0, "recursion_point": 192, "deterministic": True}
    with hetmm.Scheduler([other.index, pocl_pair[0]], **options) as both:
        np.testing.assert_array_equal(both.matmul(a, b), a @ b)
    engines = both.report.engines
    assert [engine.kind for engine in engines] == ["opencl", "opencl"]
    assert all(engine.launches and engine.bytes_from_device for engine in engines)
