"""Turns an error on one rank into an error on all, so that none is left waiting for the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from mpi4py import MPI

from hetmm.errors import DeviceError
from hetmm.mpi import interrupts

_Value = TypeVar("_Value")

# An error travels as its kind and its text, since the error itself may not survive pickling.
_KINDS = (ValueError, TypeError, MemoryError, OSError, DeviceError, KeyboardInterrupt)


@contextmanager
def together(comm: MPI.Intracomm) -> Iterator[None]:
    """Every rank leaves this block normally, or every rank raises.

    A rank that failed raises its own error. The others raise the lowest failed rank's. An interrupt
    counts as an error, and waits for the end of the block.
    """
    with interrupts.holding():
        try:
            yield
        except BaseException as error:
            comm.allgather(_described(error, comm.rank))
            raise
        # Ranks wait for the slowest in `allgather`, so an interrupt is likeliest to come there.
        while True:
            held = interrupts.take()
            for failure in held, *comm.allgather(held and _described(held, comm.rank)):
                if failure is not None:
                    raise failure
            if not comm.allreduce(interrupts.is_held(), MPI.LOR):
                return


def gathered(comm: MPI.Intracomm, compute: Callable[[], _Value]) -> list[_Value]:
    """What `compute` returns on each rank, unless it raises on any. It starts no collective."""
    with interrupts.holding():
        with together(comm):
            value = interrupts.allowing(compute)
        with together(comm):
            return comm.allgather(value)


def _described(error: BaseException, rank: int) -> BaseException:
    for kind in _KINDS:
        if isinstance(error, kind):
            return kind(f"on rank {rank}: {str(error) or type(error).__name__}")
    kind_of_stop = KeyboardInterrupt if isinstance(error, SystemExit) else RuntimeError
    return kind_of_stop(f"on rank {rank}: {type(error).__name__}: {error}")
