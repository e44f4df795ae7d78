"""Sources: stacks of matrices that give blocks. A sink writes through one too.

Items are numbered along the flattened stack. Blocks are 3-D: items, rows, columns.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hetmm.host.threads import Lock
from hetmm.operands.arguments import Argument
from hetmm.operands.leases import Lease
from hetmm.operands.stores import Box, shape_of
from hetmm.planning.shapes import as_slice


class Source:
    dtype: np.dtype
    repeats = True
    """Whether neighbouring items are the same matrix."""
    name: Hashable = None
    """Equal for two sources of a job only if equal places in them hold the same matrices."""
    lease: Lease | None = None
    """Set if its blocks may outlive the call."""

    def place(self, items: range) -> Hashable:
        """A value that is equal for two spans of items only if they hold the same matrices."""
        return 0, 1  # as an `ArrayStack` places a matrix that it repeats

    def view(self, items: range, rows: range, columns: range) -> np.ndarray | None:
        """The block in the source's own memory, if NumPy can address it there."""
        return None

    def read(self, items: range, rows: range, columns: range) -> np.ndarray:
        """The block. It has one item if they are all the same matrix."""
        raise NotImplementedError

    def write(self, items: range, rows: range, columns: range, block: np.ndarray) -> None:
        """Store a block that has no view."""
        raise NotImplementedError


def source_of(argument: Argument, batch: tuple[int, ...], turn: Lock, name: str) -> Source:
    """The matrices, broadcast to a stack of shape `batch`. A store is sliced only with `turn`."""
    source: Source
    if argument.array is None:
        source = SlicedStack(argument.data, batch, argument.transposed, turn)
    else:
        source = ArrayStack(argument.array, batch) if batch else Matrix(argument.array)
    source.name, source.lease = argument.transposed if argument.lease else name, argument.lease
    return source


class Matrix(Source):
    """A stack of one."""

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self._array = array.dtype, array

    def read(self, items: range, rows: range, columns: range) -> np.ndarray:
        return self._array[np.newaxis, rows.start : rows.stop, columns.start : columns.stop]

    view = read


class ArrayStack(Source):
    """An ndarray. Its innermost stack dimensions merge into *runs* of evenly spaced matrices."""

    def __init__(self, array: np.ndarray, batch: tuple[int, ...]) -> None:
        self.dtype = array.dtype
        if array.shape[:-2] != batch:
            array = np.broadcast_to(array, (*batch, *array.shape[-2:]))
        outer = [each for each in zip(batch, array.strides, strict=False) if each[0] != 1]
        run, step = outer.pop() if outer else (1, 0)
        while outer and outer[-1][1] == run * step:
            run *= outer.pop()[0]
        last = zip(array.shape[-2:], array.strides[-2:], strict=True)
        shape, strides = zip(*outer, (run, step), *last, strict=True)
        self._runs, self.repeats = as_strided(array, shape, strides), step == 0

    def place(self, items: range) -> Hashable:
        index = self._index(items)
        if index is None:
            return items
        *outer, inner = index
        offset = sum(i * s for i, s in zip((*outer, inner.start), self._runs.strides, strict=False))
        return offset, inner.stop - inner.start

    def view(self, items: range, rows: range, columns: range) -> np.ndarray | None:
        index = self._index(items)
        return None if index is None else self._runs[(*index, as_slice(rows), as_slice(columns))]

    def read(self, items: range, rows: range, columns: range) -> np.ndarray:
        block = self.view(items, rows, columns)
        return self._runs[self._scattered(items, rows, columns)] if block is None else block

    def write(self, items: range, rows: range, columns: range, block: np.ndarray) -> None:
        self._runs[self._scattered(items, rows, columns)] = block

    def _index(self, items: range) -> tuple[Any, ...] | None:
        """The index of items that lie in one run."""
        number, first = divmod(items.start, self._runs.shape[-3])
        if first + len(items) > self._runs.shape[-3]:
            return None
        outer = np.unravel_index(number, self._runs.shape[:-3]) if self._runs.ndim > 3 else ()
        if self.repeats:
            return *outer, slice(0, 1)
        return *outer, slice(first, first + len(items))

    def _scattered(self, items: range, rows: range, columns: range) -> tuple[Any, ...]:
        index = np.unravel_index(np.arange(items.start, items.stop), self._runs.shape[:-2])
        return *index, as_slice(rows), as_slice(columns)


class SlicedStack(Source):
    """Anything with `shape`, `dtype` and slicing, such as an HDF5 dataset or a Zarr array."""

    def __init__(self, store: Any, batch: tuple[int, ...], transposed: bool, turn: Lock) -> None:
        self.dtype = np.dtype(store.dtype)
        self._turn = turn
        self._store, self._batch, self._transposed = store, batch, transposed
        self._own_batch = tuple(store.shape[:-2])
        self.repeats = math.prod(self._own_batch) == 1

    def place(self, items: range) -> Hashable:
        return self._numbers(items).tobytes()

    def read(self, items: range, rows: range, columns: range) -> np.ndarray:
        spans = (columns, rows) if self._transposed else (rows, columns)
        wanted = self._numbers(items)
        numbers, order = np.unique(wanted, return_inverse=True)
        parts = []
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
            for box in _boxes(int(run[0]), int(run[-1]) + 1, self._own_batch):
                with self._turn:
                    part = self._store[(*box, *map(as_slice, spans))]
                parts.append(part.reshape(-1, *part.shape[-2:]))
        block = parts[0] if len(parts) == 1 else np.concatenate(parts)
        block = block if np.array_equal(numbers, wanted) else block[order]
        return block.swapaxes(1, 2) if self._transposed else block

    def write(self, items: range, rows: range, columns: range, block: np.ndarray) -> None:
        if len(block) < len(items):
            block = block.repeat(len(items), axis=0)
        if self._transposed:
            rows, columns, block = columns, rows, block.swapaxes(1, 2)
        for box in _boxes(items.start, items.stop, self._own_batch):
            part, block = np.split(block, [math.prod(shape_of(box))])
            whole = (*box, as_slice(rows), as_slice(columns))
            with self._turn:
                self._store[whole] = part.reshape(shape_of(whole))

    def _numbers(self, items: range) -> np.ndarray:
        """Where the items are in the store's own flattened stack, which may be broadcast."""
        if self.repeats:
            return np.zeros(1, np.intp)
        index = np.unravel_index(np.arange(items.start, items.stop), self._batch)
        own = index[-len(self._own_batch) :]
        return np.asarray(np.ravel_multi_index(own, self._own_batch, mode="wrap"))


def _boxes(start: int, stop: int, shape: tuple[int, ...]) -> Iterator[Box]:
    """The fewest boxes that cover a span of a flattened stack, in order."""
    if not shape:
        yield ()
        return
    size = math.prod(shape[1:])
    while start < stop:
        outer, inner = divmod(start, size)
        if not inner and (count := (stop - start) // size):
            yield slice(outer, outer + count), *(slice(0, n) for n in shape[1:])
            start += count * size
        else:
            end = min(size, inner + stop - start)
            yield from ((slice(outer, outer + 1), *box) for box in _boxes(inner, end, shape[1:]))
            start += end - inner


class ListStack(Source):
    """Separate matrices of one shape. If it `repeats`, they are all the same view of memory."""

    def __init__(self, matrices: Sequence[np.ndarray], name: Hashable, repeats: bool) -> None:
        self.dtype, self.name, self.repeats = matrices[0].dtype, name, repeats
        self._matrices = matrices

    def place(self, items: range) -> Hashable:
        return None if self.repeats else items

    def view(self, items: range, rows: range, columns: range) -> np.ndarray | None:
        if len(items) > 1 and not self.repeats:
            return None
        return self._matrices[items.start][np.newaxis, as_slice(rows), as_slice(columns)]

    def read(self, items: range, rows: range, columns: range) -> np.ndarray:
        if (view := self.view(items, rows, columns)) is not None:
            return view
        blocks = self._blocks(items, rows, columns)
        if abs(blocks[0].strides[0]) < abs(blocks[0].strides[1]):  # gather them as they lie
            return np.array([block.T for block in blocks]).swapaxes(1, 2)
        return np.array(blocks)

    def write(self, items: range, rows: range, columns: range, block: np.ndarray) -> None:
        for target, matrix in zip(self._blocks(items, rows, columns), block, strict=True):
            target[...] = matrix

    def _blocks(self, items: range, rows: range, columns: range) -> Sequence[np.ndarray]:
        matrices = self._matrices[as_slice(items)]
        if matrices[0].shape == (len(rows), len(columns)):
            return matrices
        return [matrix[as_slice(rows), as_slice(columns)] for matrix in matrices]


def suits_blas(array: Any, dtype: np.dtype) -> bool:
    """Whether `numpy.matmul` can use these matrices without copying them."""
    if not (isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.aligned):
        return False
    (rows, columns), (down, across) = array.shape[-2:], array.strides[-2:]
    size = array.itemsize
    if down % size or across % size:
        return False
    by_rows = (across == size or columns == 1) and (down >= columns * size or rows == 1)
    by_columns = (down == size or rows == 1) and (across >= rows * size or columns == 1)
    return bool(by_rows or by_columns)
