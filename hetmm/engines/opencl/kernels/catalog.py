"""Which kernels a device might run, and how each is put together."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyopencl as cl

from hetmm.engines.opencl.kernels.contract import Kernel
from hetmm.engines.opencl.kernels.parameters import choose_parameters
from hetmm.engines.opencl.kernels.strips import StripKernel
from hetmm.planning.formats import PORTABLE


def candidates(device: cl.Device, dtype: np.dtype, precision: str) -> list[str]:
    """The kernels that `device` might run for a real `dtype`, best first and the portable last."""
    return [PORTABLE]


def build(
    context: cl.Context, name: str, dtype: np.dtype, parameters: Mapping[str, int] | None = None
) -> Kernel:
    """A kernel for one thread's use. Only the first call for a context compiles.

    `parameters` tune the portable kernel, and the others ignore them.
    """
    device, dtype = context.devices[0], np.dtype(dtype)
    if name != PORTABLE:
        raise ValueError(f"{device.name} has no {dtype} kernel {name!r}")
    shape = choose_parameters(device, dtype, parameters)
    return StripKernel(context, name, dtype, "portable.cl", shape.patch, shape.constants)
