"""From a row of the table of kernels to a `Kernel`: its variants, and the macros for each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.formats import FORMATS
from hetmm.engines.opencl.kernels.guarded import GUARD_FILES, Guarded
from hetmm.engines.opencl.kernels.multiply import VERDICTS, Kernel, Variant, capability
from hetmm.engines.opencl.kernels.parameters import Parameters, Patch, choose_parameters
from hetmm.profiles.kernels import KERNELS, MODULI, PORTABLE, SHEET_ROWS, STRIP, KernelRow, sums_of

REPORTED_SHARED_KIB = 48
"""What every driver gives a work-group. The `mma` kernels have a variant that asks no more."""

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
"""What one work-group may have, by compute capability, which no OpenCL query tells."""
_LEAST_SHARED_KIB = 99
_RING_BYTES = 1280  # what ring.cl needs besides its stages: room to align them, and their barriers

_GUARD = replace(KERNELS["mma-i8"], files=GUARD_FILES, format=KERNELS[PORTABLE].format)


def build(
    context: cl.Context,
    name: str,
    real: np.dtype,
    parameters: Mapping[str, int] | None = None,
    reserve: Kernel | None = None,
    shared_kib: int | None = None,
) -> Kernel:
    """Only the first call for a context compiles. `parameters` tune the portable kernel.

    A kernel with a witness may be given another `reserve` than its own: that one's fallback.
    """
    device, row = context.devices[0], KERNELS.get(name)
    level = capability(device)
    if not (row and level in row.capabilities and real.name in map(sums_of, row.dtypes)):
        raise ValueError(f"{device.name} has no {real} kernel {name!r}")
    if name == PORTABLE:
        variants = [portable_variant(real, choose_parameters(device, real, parameters))]
    else:
        variants = tensor_variants(row, real, level, shared_kib)
    kernel = FORMATS[row.format.name](context, row, real, variants)
    if not row.witness:
        return kernel
    reserve = reserve or build(context, row.witness.reserve, real, shared_kib=shared_kib)
    return Guarded(context, kernel, reserve, guard_variants(real, level))


def portable_variant(real: np.dtype, shape: Parameters) -> Variant:
    return _variant(KERNELS[PORTABLE], real, shape.patch, shape.macros)


def guard_variants(real: np.dtype, capability: int) -> list[Variant]:
    return tensor_variants(_GUARD, real, capability, REPORTED_SHARED_KIB)


def tensor_variants(
    row: KernelRow, real: np.dtype, capability: int, shared_kib: int | None = None
) -> list[Variant]:
    """Each has as many stages as shared memory holds. One holds a step of both operands."""
    spare_bytes, most_stages = (_RING_BYTES, 6) if row.name.startswith("wgmma") else (0, 4)
    available = 1024 * (shared_kib or _SHARED_KIB.get(capability, _LEAST_SHARED_KIB)) - spare_bytes
    variants = []
    for columns in row.patch_columns:
        rows = min(columns, SHEET_ROWS)
        patch, step_bytes = Patch(rows, columns, items=2 * rows), row.step_bytes
        lines = patch.rows + patch.columns
        if row.name == "mma-f64" and available < 2 * lines * step_bytes:  # it needs two stages
            step_bytes //= 2
        stages = min(most_stages, available // (lines * step_bytes))
        macros = {"CAPABILITY": capability, "STAGES": stages, "STEP_BYTES": step_bytes}
        macros["SHARED_BYTES"] = stages * lines * step_bytes + spare_bytes
        variants.append(_variant(row, real, patch, macros))
    return variants


def _variant(row: KernelRow, real: np.dtype, patch: Patch, own: Mapping[str, int]) -> Variant:
    macros: dict[str, object] = {"REAL_BYTES": real.itemsize, "WHOLE": int(real.kind == "i")}
    macros |= {"STRIP": STRIP, "SHEET_ROWS": SHEET_ROWS, "VERDICTS": VERDICTS}
    macros |= {"PATCH_ROWS": patch.rows, "PATCH_COLUMNS": patch.columns, "GROUP_SIZE": patch.items}
    if row.format.name == "slabs":
        macros |= {"SLICES": row.format.entry_bytes // 2, "BFLOAT16": int("bf16" in row.name)}
    elif row.format.name == "digits":
        macros["SIGNED_PLANES"] = 1
    elif row.format.name == "residues":
        macros |= _remainder_theorem()
    return patch, {**macros, **own}


def _remainder_theorem() -> dict[str, object]:
    """The constants of residues.cl. A norm's limit leaves 2% for the errors in finding it."""
    product = math.prod(MODULI)
    weights = (product // p * pow(product // p, -1, p) for p in MODULI)
    words = (",".join(f"{weight >> 32 * i & 0xFFFFFFFF}u" for i in range(4)) for weight in weights)
    return {
        "MODULI": len(MODULI),
        "MODULUS_LIST": ",".join(map(str, MODULI)),
        "WEIGHT_LIST": ",".join(f"{{{each}}}" for each in words),
        "PRODUCT_HIGH": f"{product >> 64}UL",
        "PRODUCT_LOW": f"{product % 2**64}UL",
        "NORM_LIMIT": f"{math.sqrt(0.49 * product):e}f",
    }
