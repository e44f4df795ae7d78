"""What a release made public keeps working. Add to these lists, and never take from them."""

import dataclasses
import importlib
import inspect
import json
import re

import numpy as np
import pytest
from command_line import hetmm_command
from support import needed

import hetmm

SIGNATURES = {
    "matmul": "(a, b, out=None, *, dtype=None, precision=None)",
    "gemm": "(a, b, c, *, alpha=1.0, beta=0.0, precision=None)",
    "plan": "(m, n, k, dtype='float32', *, precision=None)",
    "empty": "(shape, dtype='float32', *, scheduler=None)",
    "devices": "()",
    "default_scheduler": "()",
    "configure": "(**options)",
    "Scheduler": (
        "(devices=None, *, use_cpu=True, memory_limit=None, k0=None, k1=None, "
        "recursion_point=None, precision='highest', tensor_cores=True, winograd=0, "
        "deterministic=False, profile=None, progress=False, trace=None)"
    ),
    "Scheduler.matmul": "(self, a, b, out=None, *, dtype=None, precision=None)",
    "Scheduler.gemm": "(self, a, b, c, *, alpha=1.0, beta=0.0, precision=None)",
    "Scheduler.plan": "(self, m, n, k, dtype='float32', *, precision=None)",
    "Scheduler.keep": "(self, a)",
    "Scheduler.warm": "(self)",
    "Scheduler.close": "(self)",
    "Batch": "(scheduler=None, max_batch_size=65536, kernel=None)",
    "Batch.add": "(self, a, b, out=None)",
    "Batch.execute": "(self)",
    "Batch.clear": "(self)",
    "Batch.estimated_seconds": "(self)",
    "Device.capacity": "(self, dtype='float32')",
    "mpi.matmul": "(a_rows, b_rows, comm=None, scheduler=None)",
    "mpi.summa": "(a_block, b_block, grid, scheduler=None)",
    "mpi.row_range": "(rows, comm=None, weight=1.0)",
    "dask.matmul": "(a, b, **scheduler_options)",
}

SCHEDULER_FLAGS = (
    "--devices --no-cpu --memory-limit --k0 --k1 --recursion-point --precision --no-tensor-cores "
    "--winograd --deterministic --profile --trace"
)
FLAGS = {
    "probe": "--json",
    "plan": "--dtype",
    "multiply": "-o --output --progress --no-progress --mpi",
    "bench": "--dtype",
    "tune": "-o --output --pin --seconds",
}

KERNEL_NAMES = ("portable", "mma-f64", "mma-bf16x6", "wgmma-bf16x6", "wgmma-f16x3")


def has(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name, monkeypatch):
    if name.startswith(("mpi.", "dask.")):
        needed({"mpi": "mpi4py", "dask": "dask"}[package := name.partition(".")[0]])
        monkeypatch.setenv("MPI4PY_RC_INITIALIZE", "0")  # this process is no rank
        importlib.import_module(f"hetmm.{package}")
    thing = hetmm
    for part in name.split("."):
        thing = getattr(thing, part)
    parameters = inspect.signature(thing).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == SIGNATURES[name]


def test_names():
    names = {name.partition(".")[0] for name in SIGNATURES} - {"mpi", "dask"}
    assert names | {"DeviceError", "DeviceWarning", "Plan", "Report"} <= set(hetmm.__all__)
    assert has(hetmm, " ".join(hetmm.__all__) + " __version__")
    assert issubclass(hetmm.DeviceError, RuntimeError)
    assert issubclass(hetmm.DeviceWarning, RuntimeWarning)
    assert has(hetmm.Scheduler, "report __enter__ __exit__")
    assert has(hetmm.Batch, "__len__")


def test_what_calls_return(device):
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        kept, plan = scheduler.keep(np.ones((3, 3))), scheduler.plan(3, 3, 3)
        scheduler.matmul(kept, kept)
    assert has(kept, "shape dtype T release __enter__ __exit__")
    assert isinstance(plan, hetmm.Plan)
    assert has(plan, "predicted_seconds leaves")
    assert has(plan.leaves[0], "m n k offset engines strategy")
    assert isinstance(scheduler.report, hetmm.Report)
    assert has(scheduler.report, "seconds engines")
    assert scheduler.report.engines[0].launches
    assert has(
        scheduler.report.engines[0],
        "name kind kernel flops launches bytes_to_device bytes_from_device peak_bytes "
        "packing_seconds transfer_seconds compute_seconds",
    )
    assert has(hetmm.devices()[device], "index name kind memory_bytes")
    assert all(map(dataclasses.is_dataclass, (plan, scheduler.report, hetmm.devices()[device])))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    offered = re.findall(r"(?<![\w-])--?[a-z][\w-]*", hetmm_command(f"{command} --help").out)
    assert set(f"{FLAGS[command]} {SCHEDULER_FLAGS}".split()) <= set(offered)


def test_the_version_flag():
    assert hetmm_command("--version").out == f"hetmm {hetmm.__version__}\n"


def test_the_keys_of_probe(device):
    found = json.loads(hetmm_command("probe --json").out)
    assert found.keys() >= {"version", "devices", "profile", "thresholds", "advice"}
    described = found["devices"][device]
    assert described.keys() >= {
        *("index", "name", "kind", "memory_bytes", "max_buffer_bytes", "platform", "vendor"),
        *("driver", "compute_units", "clock_megahertz", "fp64", "shares_host_memory"),
        *("flushes_subnormals", "simulated", "kernels", "capacity", "kernel", "usable"),
    }
    assert described["kernels"].keys() >= {"float32", "float32-high", "float64"}
    for dtype in "float32", "float64":
        assert dtype in described["capacity"].keys() & described["kernel"].keys()
        assert found["thresholds"][dtype].keys() >= {"k0", "k1", "recursion_point", "pinned"}


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_kernel_names(name):
    with pytest.raises(ValueError, match="no chosen device has kernel"):
        hetmm.Batch(hetmm.Scheduler([]), kernel=name)
