"""Products of matrices that are spread over MPI ranks, with hetmm as each rank's engine.

Every function is collective: all ranks of the communicator call it. An error on one rank is raised
on all of them, and the communicator stays usable.
"""

try:
    from mpi4py import MPI as _MPI  # noqa: F401
except ImportError as error:
    raise ImportError("hetmm.mpi needs mpi4py: pip install 'hetmm[mpi]'") from error
except RuntimeError as error:
    raise ImportError(
        "mpi4py found no MPI library: load your cluster's MPI module, or pip install mpich"
    ) from error

from hetmm.mpi.functions import matmul, row_range, summa

__all__ = ["matmul", "row_range", "summa"]
