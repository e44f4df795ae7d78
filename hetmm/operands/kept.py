"""Operands whose blocks stay on the devices between calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from hetmm.operands.leases import Keeper, Lease


class Kept:
    """What `keep` returns. Pass it, or its `.T`, wherever an operand or a SciPy operator goes.

    Its own products run on the scheduler that kept it.
    """

    ndim = 2
    __array_ufunc__ = None  # so that `ndarray @ kept` comes to `__rmatmul__`

    def __init__(
        self,
        matrix: Any,
        matmul: Callable[[Any, Any], Any],
        tidy: Callable[[], None],
        of: Kept | None = None,
    ) -> None:
        """`matrix` is as the caller gave it."""
        self._matmul, self._tidy, self._transpose_of = matmul, tidy, of
        self._keeper: Keeper = of._keeper if of else Keeper(matrix)
        if of is None:
            weakref.finalize(self, self._keeper.release)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._keeper.matrix.shape[:: -1 if self._transpose_of else 1])

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._keeper.matrix.dtype)

    @property
    def T(self) -> Kept:
        return self._transpose_of or Kept(None, self._matmul, self._tidy, of=self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """For code that knows only arrays, and so cannot use the kept blocks."""
        view = loaded(self).view()
        view.flags.writeable = False  # the devices would not see a change
        return np.asarray(view, dtype) if copy is None else np.array(view, dtype, copy=copy)

    def __matmul__(self, other: Any) -> Any:
        return self._matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._matmul(other, self)

    def dot(self, other: Any) -> Any:
        """As `ndarray.dot`, which puts this matrix's rows before a stack's axes."""
        product = self @ other
        return np.moveaxis(product, -2, 0) if product.ndim > 2 else product

    def matmat(self, other: Any) -> Any:
        """`self @ other`."""
        return self @ other

    def rmatmat(self, other: Any) -> Any:
        """The conjugate transpose times `other`."""
        if self.dtype.kind != "c":
            return self.T @ other
        return np.conj(self.T @ np.conj(other))  # which leaves the kept blocks as they are

    matvec, rmatvec = matmat, rmatmat

    def contents(self) -> tuple[Any, bool, Lease | None]:
        """The matrix, whether this is its transpose, and the lease on its blocks if any."""
        matrix, lease = self._keeper.current()
        return matrix, self._transpose_of is not None, lease

    def release(self) -> None:
        """Free its blocks. The array is writable again, and this operand may no longer be used."""
        self._keeper.release()
        self._tidy()

    def __enter__(self) -> Kept:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.release()


def loaded(kept: Kept) -> np.ndarray:
    """Its matrix on the host. A store is read whole."""
    matrix, transposed, _ = kept.contents()
    box = tuple(slice(0, n) for n in matrix.shape)
    whole: np.ndarray = matrix if isinstance(matrix, np.ndarray) else matrix[box]
    return whole.T if transposed else whole
