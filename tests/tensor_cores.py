"""Forces one family of tensor-core kernels: on the GPU, or with stand-ins where there is none."""

import functools

import pytest
import stand_ins

import hetmm
from hetmm.engines import hardware
from hetmm.engines.opencl.kernels import trials
from hetmm.profiles.kernels import KERNELS, PORTABLE

FAMILIES = ("mma", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("wgmma", "mma in 48 KiB")))


class TensorCores:
    def __init__(self, device, kernels):
        self.device, self.kernels = device, kernels
        self.on_gpu = hetmm.devices()[device].kind == "gpu"

    def scheduler(self, engines=1, **options):
        forced = {"use_cpu": False, "k1": 0 if engines > 1 else None}
        return hetmm.Scheduler([self.device] * engines, **forced, **options)

    def passed(self, scheduler, use):
        """Whether all of the last call ran on the family's kernel for that type."""
        return {x.kernel for x in scheduler.report.engines if x.launches} == {self.kernels[use][0]}


def tensor_cores_fixture():
    return pytest.fixture(params=FAMILIES)(_forced)


def _forced(request, device, pretend, monkeypatch):
    family, offered = request.param.split()[0], hardware.devices()[device].kernels
    if offered["float32"] == (PORTABLE,):
        stand_ins.install(monkeypatch)
        offered = stand_ins.KERNELS
    stand_ins.trust_the_planner(monkeypatch)
    if "48" in request.param:
        build = functools.partial(trials.build, shared_kib=48)
        monkeypatch.setattr(trials, "build", lambda *given: build(*given[:5]))
    kernels = {}
    for use, names in offered.items():
        ours = [x for x in names if x.startswith(family) and KERNELS[x].precision == "highest"]
        if not ours:
            pytest.skip(f"needs a GPU with {family}")
        kernels[use] = ours[0], PORTABLE
    pretend(device, kernels=kernels)
    return TensorCores(device, kernels)
