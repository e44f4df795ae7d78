"""OpenBLAS's idle threads are sent to sleep while a device works, and only then."""

import ctypes

import numpy as np
import pytest
import threadpoolctl
from support import launches, whole_numbers

import hetmm
from hetmm.host import elf, spinning


@pytest.fixture
def timeouts():
    """Reads those of the wheels' libraries, which have their symbols."""
    import scipy.linalg  # noqa: F401

    pools = threadpoolctl.ThreadpoolController().select(internal_api="openblas").info()
    if not (paths := [x["filepath"] for x in pools if ".libs" in x["filepath"]]):
        pytest.skip("needs the OpenBLAS of NumPy's wheels")
    places = [elf.Library(x, *spinning._EXPORTS).variable("thread_timeout", 4) for x in paths]
    return lambda: [ctypes.c_uint32.from_address(place).value for place in places]


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_they_may_not_spin_during_a_call_and_may_again_after_it(device, timeouts, error):
    before, during, (a, b) = timeouts(), [], whole_numbers((2, 300, 300))
    expected = a @ b

    def look(_done, _total):
        during.extend(timeouts())
        assert np.array_equal(a @ b, expected)  # BLAS itself still works
        if error:
            raise error

    with hetmm.Scheduler([device], use_cpu=False, progress=look) as scheduler:
        if error:
            with pytest.raises(error):
                scheduler.matmul(a, b)
        else:
            assert np.array_equal(scheduler.matmul(a, b), expected)
            assert launches(scheduler) > 0
        assert min(before) > 0
        assert 0 in during
        assert timeouts() == before


def test_a_library_that_is_not_understood_is_left_alone(timeouts, monkeypatch):
    before = timeouts()
    monkeypatch.setattr(spinning, "_timeouts", {})
    monkeypatch.setattr(spinning, "_find", spinning._find.__wrapped__)
    monkeypatch.setattr(spinning, "_KNOWN_SERIES", "0.2.")
    spinning.stop()
    assert timeouts() == before


@pytest.mark.parametrize("name", ["no_such_variable", "PyInit__multiarray_umath"])
def test_only_a_variable_of_the_right_size_has_an_address(name):
    core = pytest.importorskip("numpy._core._multiarray_umath")
    with pytest.raises(elf.Unrecognised, match=f"{name}|stripped"):
        elf.Library(core.__file__, "PyInit__multiarray_umath").variable(name, 4)
