"""Kernels are built once, and a device or kernel that cannot prove itself is not used."""

import numpy as np
import pyopencl as cl
import pytest
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl import discovery
from hetmm.engines.opencl.kernels import programs, trials

MMA_BF16X6, PORTABLE = "mma-bf16x6", "portable"

A, B = whole_numbers((150, 130)), whole_numbers((130, 140), seed=1)

pytestmark = pytest.mark.filterwarnings("error::hetmm.DeviceWarning")


class Impostor:
    """The portable kernel under another name."""

    def __init__(self, kernel, name):
        self._kernel, self.name = kernel, name

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def widths(self):
        return [self]


class Forgetful(Impostor):
    def multiply(self, left, right, target):
        return self._kernel.multiply(left, right, target._replace(accumulate=False))


class Unlaunchable(Impostor):
    def multiply(self, *arguments, **options):
        raise cl.MemoryError("too many registers")


def unbuildable(kernel, name):
    raise cl.RuntimeError("the compiler refuses")


FLAWS = [Forgetful, Unlaunchable, unbuildable]


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(name, flaw)` makes `flaw(portable kernel, name)` of every new kernel of that name."""
    build = trials.build

    def change(spoilt, flaw):
        def flawed_build(context, name, dtype, *_):
            kernel = build(context, PORTABLE, dtype)
            return flaw(kernel, name) if name == spoilt else kernel

        monkeypatch.setattr(trials, "build", flawed_build)

    return change


@pytest.fixture
def tensor_device(pocl_pair, pretend):
    pretend(pocl_pair[0], kernels={"float32": (MMA_BF16X6, PORTABLE)})
    return pocl_pair[0]


def warns_once_over_two_products(scheduler, message):
    with pytest.warns(hetmm.DeviceWarning, match=message) as caught:
        results = [scheduler.matmul(A, B) for _ in range(2)]
    np.testing.assert_array_equal(results, [A @ B] * 2)
    return len(caught) == 1


def test_a_device_that_cannot_compile(pocl_pair, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-no-such-flag")
    monkeypatch.setattr(discovery, "_contexts", {})  # programs are remembered by their context
    with hetmm.Scheduler(pocl_pair[:1], k0=0) as scheduler:
        assert warns_once_over_two_products(scheduler, "clBuildProgram")
        assert not launches(scheduler)
    with pytest.raises(hetmm.DeviceError, match="clBuildProgram"):
        hetmm.Scheduler(pocl_pair[:1], use_cpu=False).matmul(A, B)


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_portable_kernel_loses_the_device(device, spoil, flaw):
    spoil(PORTABLE, flaw)
    with hetmm.Scheduler([device], k0=0) as scheduler:
        assert warns_once_over_two_products(scheduler, "self-check|compiler")
        assert not launches(scheduler)


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_tensor_kernel_gives_way_to_the_portable_one(tensor_device, spoil, flaw):
    spoil(MMA_BF16X6, flaw)
    with hetmm.Scheduler([tensor_device], use_cpu=False) as scheduler:
        assert warns_once_over_two_products(scheduler, f"in place of {MMA_BF16X6}")
        assert [engine.kernel for engine in scheduler.report.engines] == [PORTABLE]


def test_warming_a_broken_device_warns_in_place_of_the_first_product(device, spoil):
    spoil(PORTABLE, Forgetful)
    with hetmm.Scheduler([device], k0=0) as scheduler:
        with pytest.warns(hetmm.DeviceWarning, match="self-check"):
            scheduler.warm()
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)


def test_new_shapes_build_nothing(each_link, monkeypatch):
    with hetmm.Scheduler([each_link], use_cpu=False) as scheduler:
        scheduler.matmul(A, B)
        monkeypatch.setattr(programs, "_compile", lambda *_: pytest.fail("it compiled"))
        for m, n, k in np.random.default_rng(0).integers(1, 300, (50, 3)):
            a, b = whole_numbers((m, k)), whole_numbers((k, n), seed=1)
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            assert launches(scheduler)
