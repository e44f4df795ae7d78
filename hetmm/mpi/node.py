"""Divides a node's devices, their memory and its cores among the ranks on it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

from mpi4py import MPI

from hetmm.host import processor
from hetmm.runtime.inventory import Allotment, Inventory
from hetmm.runtime.session import Session

# Launchers give a rank its own cards through these, and device 0 is then not the same for all.
_VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


@dataclass(frozen=True)
class Claim:
    """What a rank would use if it were alone."""

    node: str
    cores: frozenset[int]
    devices: tuple[int, ...]
    visibility: tuple[str | None, ...] = ()
    """An index means the same device to two ranks if this is equal."""

    @classmethod
    def of(cls, session: Session) -> Claim:
        pinned = hasattr(os, "sched_getaffinity")
        return cls(
            MPI.Get_processor_name(),
            frozenset(os.sched_getaffinity(0) if pinned else range(processor.cores())),
            tuple(device.index for device in Inventory(session.options).devices.values()),
            tuple(map(os.environ.get, _VISIBILITY_VARIABLES)),
        )


def allot(claims: Sequence[Claim], rank: int) -> Allotment:
    mine = claims[rank]
    neighbours = {other: claim for other, claim in enumerate(claims) if claim.node == mine.node}
    users = Counter(core for claim in neighbours.values() for core in claim.cores)
    cores = max(1, int(sum(Fraction(1, users[core]) for core in mine.cores)))

    peers = {other: x for other, x in neighbours.items() if x.visibility == mine.visibility}
    dealt = {other: _dealt(peers, other) for other in peers}
    engines = Counter(index for each in dealt.values() for index in each)
    return Allotment(len(neighbours), cores, dealt[rank], engines)


def _dealt(claims: dict[int, Claim], rank: int) -> tuple[int, ...]:
    """Ranks that want the same devices are dealt them like cards, until each rank has one."""
    wanted = claims[rank].devices
    rivals = [other for other, claim in claims.items() if claim.devices == wanted]
    return wanted and wanted[rivals.index(rank) % len(wanted) :: len(rivals)]


@contextmanager
def confined(session: Session, allotment: Allotment) -> Iterator[None]:
    """Hold the session to the allotment for good, and BLAS for the length of the block.

    An allotment made among more processes stands, as a smaller communicator hides some of them.
    """
    earlier = session.allotment
    if earlier and earlier.processes >= allotment.processes:
        allotment = earlier
    elif allotment.processes > 1:
        session.confine(allotment)
    with processor.blas_held_to(allotment.cores):
        yield
