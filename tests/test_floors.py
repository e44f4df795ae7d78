"""A short use of the dependencies. `.ci/oldest` runs it on the oldest versions that are allowed."""

import numpy as np
import pytest
from command_line import hetmm_command
from support import launches, needed, whole_numbers

import hetmm
from hetmm.host import processor

A, B = whole_numbers((150, 140), seed=1), whole_numbers((140, 130), seed=2)

pytestmark = pytest.mark.filterwarnings("error::hetmm.DeviceWarning")


@pytest.mark.parametrize("options", [{}, {"recursion_point": 80, "progress": True}])
def test_the_direct_path_and_the_pipeline(each_link, options):
    with hetmm.Scheduler([each_link], use_cpu=False, **options) as scheduler:
        pinned = hetmm.empty((150, 130), scheduler=scheduler)
        for scale, out in enumerate([None, None, None, pinned], 1):
            assert np.array_equal(scheduler.matmul(scale * A, B, out), scale * A @ B)
            assert launches(scheduler)


def test_numpys_own_solves_and_factorizations(device):
    a = (A[:40] @ A[:40].T).astype(float)
    calls = {"cholesky": (), "solve": (a[0],), "slogdet": (), "qr": (), "eigvalsh": (), "pinv": ()}
    expected = {name: getattr(np.linalg, name)(a, *rest) for name, rest in calls.items()}
    with hetmm.Scheduler([device], use_cpu=False) as scheduler, hetmm.accelerate(scheduler) as seen:
        for name, rest in calls.items():
            assert np.allclose(getattr(np.linalg, name)(a, *rest), expected[name])
    assert "6 calls of linalg" in seen.summary()
    assert "on BLAS" not in seen.summary()


def test_blas_in_steps_on_fewer_threads():
    with hetmm.Scheduler([], recursion_point=80) as scheduler, processor.blas_held_to(1):
        assert np.array_equal(scheduler.gemm(A, B, A @ B, beta=2), 3 * A @ B)
        assert np.array_equal(scheduler.matmul(A, B), A @ B)


def test_hdf5_to_zarr(device, tmp_path, monkeypatch):
    zarr = needed("zarr")
    monkeypatch.chdir(tmp_path)
    with needed("h5py").File("x.h5", "w") as file:
        file["a"], file["b"] = A, B
    outcome = hetmm_command(f"multiply x.h5:a x.h5:b -o c.zarr --devices {device} --no-cpu")
    assert hetmm.devices()[device].name in outcome.out
    assert np.array_equal(zarr.open_array("c.zarr")[...], A @ B)
