"""Sees to it that the blocks which devices hold of a kept matrix are never out of date.

The array that was given is made read-only. hetmm's own writes, by whatever view, end the lease, and
so does a change in a sample of the entries. A matrix that could change unseen through the object
that was given gets no lease, and is read again at each call.

No lock is taken here, because a finalizer may release a matrix on any thread, at any moment.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hetmm.operands.overlap import may_overlap
from hetmm.operands.stores import Store, taken

_SAMPLE_EDGE = 16

keepers: set[Keeper] = set()
"""Those that give leases, until they are released."""

_locked: dict[int, np.ndarray] = {}
"""The arrays that were made read-only here, by `id`."""


class Lease:
    """The claim that a kept operand has on device memory. Engines key its blocks by this."""

    released = False


class Keeper:
    """Gives out one lease for as long as the matrix stays the same."""

    def __init__(self, given: Any) -> None:
        self.matrix: Any = taken(given)
        if len(self.matrix.shape) != 2:
            raise ValueError(f"only a matrix can be kept, not shape {self.matrix.shape}")
        self._given, self._released = given, False
        self._lease = Lease()
        self._sample: object = None
        self.guarded: list[np.ndarray] = []
        """The arrays that are to be read-only until it is released."""
        if isinstance(self.matrix, Store):
            if given is self.matrix or _is_read_only(given):  # only hetmm makes a `Store`
                _ = self.matrix.holdings  # now, since its file may be closed before the release
                keepers.add(self)
        elif isinstance(given, np.ndarray) and (_can_unlock(given) or not given.flags.writeable):
            self.guarded = [x for x in _bases(given) if x.nbytes == given.nbytes and _can_unlock(x)]
            keepers.add(self)
            for array in self.guarded:
                _locked[id(array)] = array
                array.flags.writeable = False

    def current(self) -> tuple[Any, Lease | None]:
        """The matrix as it is now, and the lease under which its blocks are good."""
        if self._released:
            raise ValueError("this kept operand was released: call Scheduler.keep again")
        matrix = self.matrix
        if isinstance(matrix, Store):
            return matrix, self._lease if self in keepers else None
        if self not in keepers or any(x.flags.writeable for x in self.guarded):
            self.renew()
            return taken(self._given), None
        down, across = (n // _SAMPLE_EDGE + 1 for n in matrix.shape)
        sample = matrix[::down, ::across].tobytes(), matrix.dtype, matrix.shape, matrix.strides
        if sample != self._sample:
            self.renew()
            self._sample = sample
        return matrix, self._lease

    def renew(self) -> None:
        self._lease.released = True
        self._lease = Lease()

    def release(self) -> None:
        self._released = self._lease.released = True
        keepers.discard(self)
        _unlock()


def is_locked(array: Any) -> bool:
    """Whether it is read-only because it, or an array of which it is a view, is kept."""
    return any(id(x) in _locked for x in _bases(array))


def may_be_kept(out: Any) -> bool:
    """Whether writing to this array or store could change a matrix that has a lease."""
    return any(may_overlap(out, keeper.matrix) for keeper in keepers.copy())


def will_write(out: Any) -> None:
    """For hetmm to call before it writes to an array or a store that is not new."""
    for keeper in keepers.copy():
        if may_overlap(out, keeper.matrix):
            keeper.renew()


def _unlock() -> None:
    """NumPy lets a view be made writable only after its base, which may still be kept."""
    guarded = {id(array) for keeper in keepers.copy() for array in keeper.guarded}
    for array in sorted(_locked.copy().values(), key=lambda x: len(list(_bases(x)))):
        if id(array) not in guarded:
            with contextlib.suppress(ValueError):
                array.flags.writeable = True
                _locked.pop(id(array), None)


def _can_unlock(array: np.ndarray) -> bool:
    """NumPy never makes writable again an array over bare memory, such as a tensor's."""
    if not array.flags.writeable:
        return id(array) in _locked
    try:
        array.flags.writeable = True
    except ValueError:
        return is_locked(array)
    return True


def _bases(array: Any) -> Iterator[np.ndarray]:
    """The array itself, and those of which it is a view."""
    while isinstance(array, np.ndarray):
        yield array
        array = array.base


def _is_read_only(store: Any) -> bool:
    """By Zarr's attribute or h5py's, or for want of a way to write."""
    mode = getattr(getattr(store, "file", None), "mode", None)
    said = getattr(store, "read_only", None) is True or mode == "r"
    return said or not hasattr(store, "__setitem__")
