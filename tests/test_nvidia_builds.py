"""The NVIDIA kernels compile and assemble, on a machine with no GPU to run them.

This misses one rule of NVIDIA's own compiler. It takes a pointer parameter to be generic and an
array parameter to be private, and refuses to pass the first as the second.
"""

import re
import subprocess

import numpy as np
import pytest
from support import program

from hetmm.engines.opencl.kernels import leaves, programs
from hetmm.engines.opencl.kernels.building import guard_variants, tensor_variants
from hetmm.engines.opencl.kernels.guarded import GUARD_FILES
from hetmm.profiles.kernels import KERNELS, sums_of

pytestmark = pytest.mark.slow

TENSOR_CORE_INSTRUCTIONS = {"wgmma": "wgmma.mma_async", "mma": "mma.sync"}

CARDS = {"sm_80, 48 KiB": (80, 48), "sm_89": (89, None), "sm_90": (90, None)}

BUILDS = [
    pytest.param(row.files, level, macros, id=f"{row.name}, {dtype}, {card}, {patch.columns}")
    for row in KERNELS.values()
    for dtype in row.dtypes
    for card, (level, shared_kib) in CARDS.items()
    if row.fallback and level in row.capabilities
    for patch, macros in tensor_variants(row, np.dtype(sums_of(dtype)), level, shared_kib)
] + [
    pytest.param(GUARD_FILES, 80, macros, id=f"guard, {dtype}")
    for dtype in ("float32", "float64")
    for _, macros in guard_variants(np.dtype(dtype), 80)
]


def output_of(command, given):
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assemble(source, capability, folder):
    """Returns the PTX. OpenCL's built-in functions, which the driver has, get empty bodies."""
    flags = "-x cl -cl-std=CL1.2 -Dasm=__asm__ -cl-no-stdinc -include opencl-c.h -O2 -S -o - -"
    target = "-target nvptx64-nvidia-nvcl -march=sm_80"
    ptx = output_of([program("clang"), *target.split(), *flags.split()], source)
    # clang passes inline PTX on unread, so only the heading says which instructions there are.
    ptx = re.sub(r"\.version .*\n\.target sm_80", f".version 8.0\n.target sm_{capability}", ptx)
    ptx = re.sub(r"(\.func[^;{]* _Z[^;{]*);", r"\1{ ret; }", ptx)
    if capability != 80:  # ptxas allows no more, unlike the driver
        ptx = re.sub(r"pool\[\d+\]", "pool[49152]", ptx)
    (folder / "kernel.ptx").write_text(ptx := programs.for_sm_90a(ptx))
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    files = folder / "kernel.ptx", "-o", folder / "kernel.cubin"
    output_of([program("ptxas"), "-O0", "-arch", architecture, *files], "")
    return ptx


@pytest.mark.parametrize(("files", "capability", "macros"), BUILDS)
def test_it_assembles_with_its_tensor_core_instructions(files, capability, macros, tmp_path):
    ptx = assemble(programs.source_of(files, macros), capability, tmp_path)
    assert {"prepare", "multiply"} <= set(re.findall(r"\.entry (\w+)", ptx))
    assert TENSOR_CORE_INSTRUCTIONS[re.match("[a-z]+", files[0])[0]] in ptx
    assert macros["SHARED_BYTES"] <= 1024 * {80: 48, 89: 99, 90: 227}[capability]


@pytest.mark.parametrize(("dtype", "capability"), [("float32", 80), ("complex128", 90)])
def test_the_leaves_assemble_with_their_reductions_by_warp(dtype, capability, tmp_path):
    macros = leaves.macros_for(np.dtype(dtype), leaves.GROUP_SIZES[0], capability, on_cpu=False)
    ptx = assemble(programs.source_of(leaves.FILES, macros), capability, tmp_path)
    assert "redux.sync" in ptx


@pytest.mark.parametrize(("right", "wrong"), [("mma.sync", "mma.sink"), ("uint warp", "uint wrap")])
def test_a_slip_in_ptx_or_in_c_is_caught(right, wrong, tmp_path):
    row = KERNELS["mma-bf16x6"]
    [(_, macros)] = tensor_variants(row, np.dtype("float32"), 90)
    with pytest.raises(AssertionError, match="error"):
        assemble(programs.source_of(row.files, macros).replace(right, wrong), 90, tmp_path)
