"""The NVIDIA kernels compile and assemble, on a machine with no GPU to run them."""

import re
import subprocess

import numpy as np
import pytest
from support import program

from hetmm.engines.opencl.kernels import programs
from hetmm.engines.opencl.kernels.multiply import tensor_variants
from hetmm.profiles.kernels import KERNELS

TENSOR_CORE_INSTRUCTIONS = {"wgmma": "wgmma.mma_async", "mma": "mma.sync"}

BUILDS = [
    pytest.param(row, capability, macros, id=f"{row.name}-sm_{capability}-{patch.columns}")
    for row in KERNELS.values()
    for capability in (80, 89, 90)
    if row.fallback and capability in row.capabilities
    for patch, macros in tensor_variants(row, np.dtype(row.dtypes[0]), capability)
]


def output_of(command, given):
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assemble(source, capability, folder):
    """Returns the PTX. OpenCL's built-in functions, which the driver has, get empty bodies."""
    flags = "-x cl -cl-std=CL1.2 -Dasm=__asm__ -Xclang -finclude-default-header -O2 -S -o - -"
    target = "-target nvptx64-nvidia-nvcl -march=sm_80"
    ptx = output_of([program("clang"), *target.split(), *flags.split()], source)
    # clang passes inline PTX on unread, so only the heading says which instructions there are.
    ptx = re.sub(r"\.version .*\n\.target sm_80", f".version 8.0\n.target sm_{capability}", ptx)
    ptx = re.sub(r"(\.func[^;{]* _Z[^;{]*);", r"\1{ ret; }", ptx)
    ptx = re.sub(r"pool\[\d+\]", "pool[49152]", ptx)  # ptxas allows no more, unlike the driver
    (folder / "kernel.ptx").write_text(ptx := programs.for_sm_90a(ptx))
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    files = folder / "kernel.ptx", "-o", folder / "kernel.cubin"
    output_of([program("ptxas"), "-O0", "-arch", architecture, *files], "")
    return ptx


@pytest.mark.parametrize(("row", "capability", "macros"), BUILDS)
def test_it_assembles_with_its_tensor_core_instructions(row, capability, macros, tmp_path):
    ptx = assemble(programs.source_of(row.file, macros), capability, tmp_path)
    assert {"prepare", "multiply"} <= set(re.findall(r"\.entry (\w+)", ptx))
    assert TENSOR_CORE_INSTRUCTIONS[row.name.partition("-")[0]] in ptx


@pytest.mark.parametrize(("right", "wrong"), [("mma.sync", "mma.sink"), ("uint warp", "uint wrap")])
def test_a_slip_in_ptx_or_in_c_is_caught(right, wrong, tmp_path):
    row = KERNELS["mma-bf16x6"]
    [(_, macros)] = tensor_variants(row, np.dtype("float32"), 90)
    with pytest.raises(AssertionError, match="error"):
        assemble(programs.source_of(row.file, macros).replace(right, wrong), 90, tmp_path)
