"""Compiles the portable kernel's default shapes for AMD and Intel GPUs, and fails if one spills.

It needs no GPU: only a clang with the AMDGPU target, ROCm's device libraries, and Intel's ocloc.
They are conda-forge's `clang-22` and `rocm-device-libs`, whose `lib/amdgcn/bitcode` is DIR, and
Debian unstable's `intel-ocloc` with `intel-opencl-icd`.

    python -m experiments.spills --clang clang-22 --rocm-device-libs DIR --ocloc ocloc
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.command import Parser
from hetmm.engines.opencl.kernels.building import portable_variant
from hetmm.engines.opencl.kernels.parameters import Parameters, gpu_defaults
from hetmm.engines.opencl.kernels.programs import source_of
from hetmm.profiles.kernels import KERNELS, PORTABLE


class Target(NamedTuple):
    code: str
    """What the compiler calls it."""
    vendor: str
    name: str
    """What its driver calls it, by which its shapes are looked up."""
    fp64: bool = True


class Usage(NamedTuple):
    """Of the multiply kernel."""

    spilled_bytes: int
    """To memory, and on AMD from scalar registers to vector ones too."""
    registers: str


_AMD_CODES = "90c 908 90a 942 950 1030 1035 1100 1103 1150 1151 1201"
TARGETS = [
    *(Target(f"gfx{code}", "AMD", f"gfx{code}") for code in _AMD_CODES.split()),
    Target("tgllp", "Intel", "Intel(R) Iris(R) Xe Graphics", fp64=False),
    Target("dg2", "Intel", "Intel(R) Arc(TM) A770 Graphics", fp64=False),
    Target("pvc", "Intel", "Intel(R) Data Center GPU Max 1550"),
    Target("mtl", "Intel", "Intel(R) Arc(TM) Graphics"),
    Target("arl-h", "Intel", "Intel(R) Arc(TM) 140T GPU"),
    Target("lnl-m", "Intel", "Intel(R) Arc(TM) 140V GPU"),
    Target("bmg", "Intel", "Intel(R) Arc(TM) B580 Graphics"),
    Target("ptl", "Intel", "Intel(R) Arc(TM) B390 GPU"),
]

Compiler = Callable[[Path, str], Usage]
"""From a source file and a target's code."""


def with_clang(clang: str, libraries: Path, source: Path, code: str) -> Usage:
    flags = "-x cl -cl-std=CL1.2 -target amdgcn-amd-amdhsa -O3 -S"
    flags += f" -mcpu={code} -Rpass-analysis=kernel-resource-usage"
    command = [clang, *flags.split(), f"--rocm-device-lib-path={libraries}", source.name]
    return amd_usage(_run(command, source.parent))


def amd_usage(remarks: str) -> Usage:
    own = remarks.partition("Function Name: multiply")[2].partition("Function Name:")[0]
    figures = {name: int(x) for name, x in re.findall(r"remark: +(\w[\w ]*\w).*?: (\d+)", own)}
    spilled = figures["SGPRs Spill"] + figures["VGPRs Spill"]
    registers = f"{figures['VGPRs']} registers, {figures['Occupancy']} waves"
    return Usage(max(figures["ScratchSize"], 4 * spilled), registers)


def with_ocloc(ocloc: str, source: Path, code: str) -> Usage:
    flags = f"compile -file {source.name} -device {code} -output built -output_no_suffix"
    _run([ocloc, *flags.split()], source.parent)
    return intel_usage(source.with_name("built.bin").read_bytes().decode("latin-1"))


def intel_usage(binary: str) -> Usage:
    """The binary describes its kernels in YAML, which leaves out sizes that are zero."""
    own = re.split(r"\n  - name: +multiply\n", binary)[1]
    own = re.split(r"\n  - name:|\n\w", own)[0]
    figures = {name: int(x) for name, x in re.findall(r"(\w+): +(\d+)", own)}
    registers = f"{figures['grf_count']} registers, SIMD{figures['simd_size']}"
    return Usage(figures.get("spill_size", 0) + figures.get("private_size", 0), registers)


def _run(command: Sequence[str], folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stderr


def compiled(compiler: Compiler, target: Target, dtype: np.dtype, shape: Parameters) -> Usage:
    _, macros = portable_variant(dtype, shape)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.cl")
        source.write_text(source_of(KERNELS[PORTABLE].files, macros))
        return compiler(source, target.code)


def _shapes(target: Target, shapes_of: str | None) -> Iterator[tuple[np.dtype, Parameters]]:
    for name in ("float32", "float64") if target.fp64 else ("float32",):
        dtype = np.dtype(name)
        for shape in gpu_defaults(shapes_of or target.vendor, target.name, dtype):
            yield dtype, shape


def main(argv: Sequence[str]) -> int:
    """The number of shapes that spill."""
    parser = Parser("experiments.spills", __doc__)
    parser.add_argument("targets", nargs="*", help="such as gfx942 or bmg (default: all)")
    parser.add_argument("--clang", default="clang")
    parser.add_argument("--rocm-device-libs", type=Path, default="/opt/rocm/amdgcn/bitcode")
    parser.add_argument("--ocloc", default="ocloc")
    parser.add_argument("--shapes-of", metavar="VENDOR", help="try another vendor's shapes")
    arguments = parser.parse_args(argv)
    codes = [target.code for target in TARGETS]
    if unknown := set(arguments.targets) - set(codes):
        parser.error(f"there is no target {min(unknown)}; there are {' '.join(codes)}")
    targets = [target for target in TARGETS if target.code in (arguments.targets or codes)]

    def program(name: str) -> str:
        path = shutil.which(name) or parser.error(f"{name} was not found; see --help")
        return str(Path(path).absolute())

    compilers: dict[str, Compiler] = {}
    if any(target.vendor == "AMD" for target in targets):
        libraries = arguments.rocm_device_libs.absolute()
        compilers["AMD"] = partial(with_clang, program(arguments.clang), libraries)
    if any(target.vendor == "Intel" for target in targets):
        compilers["Intel"] = partial(with_ocloc, program(arguments.ocloc))

    spills = []
    for target in targets:
        for dtype, shape in _shapes(target, arguments.shapes_of):
            usage = compiled(compilers[target.vendor], target, dtype, shape)
            spills.append(usage.spilled_bytes > 0)
            print(
                f"{target.code:8} {dtype}  {shape.group_rows:2} × {shape.group_columns:2} items of "
                f"{shape.item_rows} × {shape.item_columns}  {usage.registers:24} "
                + (f"SPILLS {usage.spilled_bytes} bytes" if usage.spilled_bytes else "no spill"),
                flush=True,
            )
    print(f"{sum(spills)} of {len(spills)} spill")
    return sum(spills)


if __name__ == "__main__":
    sys.exit(1 if main(sys.argv[1:]) else 0)
