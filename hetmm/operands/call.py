"""One call of `matmul` or `gemm`, from its checked arguments to its result."""

from __future__ import annotations

import math
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hetmm.host.hands import Hands
from hetmm.operands import aliasing, arguments, stores
from hetmm.operands.arguments import Argument, Shapes
from hetmm.operands.destination import Destination
from hetmm.operands.product import Product, Source
from hetmm.operands.stacks import ArrayStack, Stack, stack_of, suits_blas
from hetmm.planning.shapes import Problem, Side

_WORTH_A_TILE = 256 * 256  # entries: copying fewer costs less than a tile of their own


def summed_in(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


@dataclass(frozen=True)
class Call:
    """C = alpha·A·B + beta·C, with vectors made into matrices."""

    a: Argument
    b: Argument
    c: Any
    """As the caller gave it, or newly allocated."""
    shapes: Shapes
    dtype: np.dtype
    vector_axes: tuple[int, ...]
    """Those that C lacks because A or B is a vector."""
    alpha: Any = 1
    beta: Any = 0
    fresh: bool = False
    turn: threading.Lock = field(default_factory=threading.Lock)
    """Stores are sliced by one thread at a time. Two writes to one Zarr chunk would lose one."""

    @classmethod
    def matmul(cls, a: Any, b: Any, out: Any, empty: Callable[..., np.ndarray] = np.empty) -> Call:
        left, right = Argument.of(a), Argument.of(b)
        out_dtype = out_shape = None
        if out is not None:
            arguments.check_output(out, "out")
            out = arguments.padded_output(out, left.shape, right.shape)
            out_dtype, out_shape = np.dtype(out.dtype), tuple(out.shape)
        dtype = arguments.result_dtype(left.dtype, right.dtype, out_dtype)
        shapes = arguments.check_shapes(left.shape, right.shape, out_shape)
        c = empty(shapes.result, dtype) if out is None else out
        return cls._of(left, right, c, shapes, dtype, fresh=out is None)

    @classmethod
    def gemm(cls, a: Any, b: Any, c: Any, alpha: Any, beta: Any) -> Call:
        left, right = Argument.of(a), Argument.of(b)
        arguments.check_output(c, "c")
        dtype = arguments.widest_dtype(left.dtype, right.dtype, np.dtype(c.dtype))
        shapes = arguments.check_shapes(left.shape, right.shape, tuple(c.shape))
        alpha = arguments.check_scalar(alpha, "alpha", summed_in(dtype))
        beta = arguments.check_scalar(beta, "beta", summed_in(dtype))
        return cls._of(left, right, c, shapes, dtype, alpha=alpha, beta=beta)

    @classmethod
    def _of(
        cls, a: Argument, b: Argument, c: Any, shapes: Shapes, dtype: np.dtype, **rest: Any
    ) -> Call:
        axes: tuple[int, ...] = ()
        if len(a.shape) == 1:
            a, axes = a.with_axis(-2), (*axes, -2)
        if len(b.shape) == 1:
            b, axes = b.with_axis(-1), (*axes, -1)
        return cls(a, b, c, shapes, dtype, axes, **rest)

    def perform(self, multiply: Callable[[Product], None], precision: str) -> None:
        """Fill C. `multiply` is given a product with no empty dimension, if there is one to do."""
        shapes, dtype = self.shapes, summed_in(self.dtype)
        if 0 in shapes.result:
            return
        c = stores.with_axes(Argument.of(self.c).data, self.vector_axes)
        shape = (*shapes.batch, shapes.m, shapes.n)
        if shapes.k == 0 or self.alpha == 0:
            replace(self, alpha=1)._pour(np.broadcast_to(np.zeros((), dtype), shape), c)
        elif not self.fresh and any(aliasing.may_overlap(c, x.data) for x in (self.a, self.b)):
            apart = _temporary(shape, dtype, on_disk=not _in_memory(c))
            multiply(replace(self, alpha=1, beta=0, dtype=dtype)._product(apart, precision))
            self._pour(apart, c)
        else:
            multiply(self._product(c, precision))

    def _pour(self, product: np.ndarray, c: Any) -> None:
        shapes = self.shapes
        whole = Problem(shapes.m, shapes.n, shapes.k, count=math.prod(shapes.batch)).whole
        destination = self._destination(Argument(c), symmetric=False)
        destination.pour(whole, ArrayStack(product, shapes.batch), Hands())

    def _destination(self, c: Argument, symmetric: bool) -> Destination:
        dtype = summed_in(self.dtype)
        return Destination(self._stack(c), dtype, self.dtype, self.alpha, self.beta, symmetric)

    def _product(self, target: Any, precision: str) -> Product:
        left, right, c, shapes = self.a, self.b.T, Argument(target), self.shapes
        m, n = shapes.m, shapes.n
        if isinstance(target, np.ndarray) and _by_columns(target):  # tiles come back by rows
            left, right, c, m, n = right, left, c.T, n, m
        symmetric = aliasing.same_matrices(left, right)
        destination = self._destination(c, symmetric)
        dtype = destination.dtype
        first = self._source(left, "left")
        second = first if symmetric else self._source(right, "right")
        count, all_alike = math.prod(shapes.batch), first.stack.repeats and second.stack.repeats
        problem = Problem(
            *(m, n, shapes.k, dtype.name, dtype.itemsize, count, precision),
            symmetric=symmetric,
            in_place=destination.plain
            and all(suits_blas(x.array, dtype) for x in (left, right, c)),
            stackable=count == 1
            or not (all_alike or any(_recurs(x, count) for x in (left, right))),
            left=_side(left),
            right=_side(right),
        )
        return Product(problem, first, second, destination, target if self.fresh else None)

    def _source(self, operand: Argument, name: str) -> Source:
        key = operand.transposed if operand.lease else name
        return Source(self._stack(operand), key, operand.lease)

    def _stack(self, argument: Argument) -> Stack:
        return stack_of(argument.data, self.shapes.batch, argument.transposed, self.turn)


def _side(operand: Argument) -> Side:
    return Side(stacked=math.prod(operand.shape[:-2]) > 1, kept=operand.lease is not None)


def _recurs(operand: Argument, count: int) -> bool:
    """Whether a tile of several products would gather many copies of the same large matrices."""
    *stack, rows, columns = operand.shape
    return 1 < math.prod(stack) < count and rows * columns >= _WORTH_A_TILE


def _by_columns(array: np.ndarray) -> bool:
    return min(array.shape[-2:]) > 1 and abs(array.strides[-2]) < abs(array.strides[-1])


def _in_memory(c: Any) -> bool:
    return isinstance(c, np.ndarray) and aliasing.mapping_of(c) is None


def _temporary(shape: tuple[int, ...], dtype: np.dtype, on_disk: bool) -> np.ndarray:
    """Room for a product whose C overlaps an operand. If C is in a file, it may not fit in RAM."""
    if not on_disk or dtype.hasobject:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
