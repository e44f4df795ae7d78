"""The multiply kernels: which a device can run, how to build them, and whether to trust them."""

from hetmm.engines.opencl.kernels.catalog import build, candidates
from hetmm.engines.opencl.kernels.fold import Fold
from hetmm.engines.opencl.kernels.parameters import portable_search_space
from hetmm.engines.opencl.kernels.trials import measure, self_check

__all__ = ["Fold", "build", "candidates", "measure", "portable_search_space", "self_check"]
