"""Which kernels a device might run, and how each is put together."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.base import Patch
from hetmm.engines.opencl.kernels.contract import Kernel
from hetmm.engines.opencl.kernels.parameters import choose_parameters
from hetmm.engines.opencl.kernels.slabs import Bfloat16Kernel, Float16Kernel
from hetmm.engines.opencl.kernels.strips import StripKernel
from hetmm.engines.opencl.kernels.widths import TwoWidths
from hetmm.planning.formats import (
    MMA_BF16X6,
    MMA_F64,
    PORTABLE,
    SLAB_DEPTH,
    SLICES,
    STRIP,
    WGMMA_BF16X6,
    WGMMA_F16X3,
)

_AMPERE, _HOPPER = 80, 90

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
"""What one work-group may have, by compute capability, which no OpenCL query tells."""
_LEAST_SHARED_KIB = 99

_WGMMA_SPARE_BYTES = 1280
"""Room to align the stages to 1024 bytes, and for their barriers."""

_SQUARE = Patch(rows=128, columns=128, group_size=256)
_WIDE = Patch(rows=128, columns=256, group_size=256)


def candidates(device: cl.Device, dtype: np.dtype, precision: str) -> list[str]:
    """The kernels that `device` might run for a real `dtype`, best first and the portable last."""
    capability = _compute_capability(device)
    if capability < _AMPERE:
        return [PORTABLE]
    if dtype == np.float64:
        return [MMA_F64, PORTABLE]
    if capability != _HOPPER:
        return [MMA_BF16X6, PORTABLE]
    exact = [WGMMA_BF16X6, MMA_BF16X6, PORTABLE]
    return [WGMMA_F16X3, *exact] if precision == "high" else exact


def build(
    context: cl.Context, name: str, dtype: np.dtype, parameters: Mapping[str, int] | None = None
) -> Kernel:
    """A kernel for one thread's use. Only the first call for a context compiles.

    `parameters` tune the portable kernel, and the others ignore them.
    """
    device, dtype = context.devices[0], np.dtype(dtype)
    if name not in (known := candidates(device, dtype, "high")):
        raise ValueError(f"{device.name} has no {dtype} kernel {name!r}; it has {known}")
    if name == PORTABLE:
        shape = choose_parameters(device, dtype, parameters)
        return StripKernel(context, name, dtype, "portable.cl", shape.patch, shape.constants)

    capability = _compute_capability(device)
    if name == MMA_F64:
        ring = _ring(capability, _SQUARE, STRIP * dtype.itemsize, most_stages=4)
        constants = {"CAPABILITY": capability, **ring}
        return StripKernel(context, name, dtype, "mma_f64.cl", _SQUARE, constants)

    row_bytes = SLAB_DEPTH * SLICES[name] * 2
    if name == MMA_BF16X6:
        ring = _ring(capability, _SQUARE, row_bytes, most_stages=4)
        return Bfloat16Kernel(context, name, "mma_bf16.cl", _SQUARE, ring)

    def wgmma(patch: Patch) -> Bfloat16Kernel | Float16Kernel:
        ring = _ring(capability, patch, row_bytes, most_stages=6, spare_bytes=_WGMMA_SPARE_BYTES)
        sliced = Float16Kernel if name == WGMMA_F16X3 else Bfloat16Kernel
        return sliced(context, name, "wgmma.cl", patch, ring)

    return TwoWidths(wgmma(_SQUARE), wgmma(_WIDE), device.max_compute_units)


def _compute_capability(device: cl.Device) -> int:
    """90 for NVIDIA's sm_90, and so on; 0 for any other vendor."""
    if "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv


def _ring(
    capability: int, patch: Patch, row_bytes: int, most_stages: int, spare_bytes: int = 0
) -> dict[str, int]:
    """As many stages as shared memory holds. One holds a step of both operands."""
    stage_bytes = (patch.rows + patch.columns) * row_bytes
    available = 1024 * _SHARED_KIB.get(capability, _LEAST_SHARED_KIB) - spare_bytes
    stages = min(most_stages, available // stage_bytes)
    return {"STAGES": stages, "SHARED_BYTES": stages * stage_bytes + spare_bytes}
