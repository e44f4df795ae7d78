"""The operands of `multiply`: opened, transposed and cast, with no copy of the whole."""

from __future__ import annotations

import argparse
import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from hetmm.cli import files
from hetmm.cli.files.location import Location, check_numeric
from hetmm.operands.arguments import Argument, check_shapes, result_dtype


class Factors:
    """A and B as the flags describe them, and their product's shape and type."""

    def __init__(self, arguments: argparse.Namespace, stack: ExitStack) -> None:
        places = (arguments.a, arguments.b)
        opened = {x: stack.enter_context(files.read(x)) for x in dict.fromkeys(places)}
        for where, data in opened.items():
            check_numeric(data.dtype, where)
        self.stored = [_view(data, where, False, None) for where, data in opened.items()]
        """As the files hold them. There is one if A and B are the same."""
        self.a = _view(opened[arguments.a], arguments.a, arguments.transpose_a, arguments.dtype)
        self.b = _view(opened[arguments.b], arguments.b, arguments.transpose_b, arguments.dtype)
        self._gram = arguments.a == arguments.b and arguments.transpose_a != arguments.transpose_b
        self.shape = check_shapes(self.a.shape, self.b.shape, out=None).result
        self.k: int = self.a.shape[-1]
        self.promoted: np.dtype = result_dtype(self.a.dtype, self.b.dtype, out=None)
        self.asked = arguments.dtype is not None
        self.dtype: np.dtype = arguments.dtype if self.asked else self.promoted

    @property
    def operands(self) -> tuple[Any, Any]:
        """A store and its own transpose are given as that, so that one triangle is computed."""
        if self._gram and isinstance(self.a, _Sliced) and self.a.ndim > 1:
            return (left := Argument(self.a)), left.T
        return self.a, self.b

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.k


def _view(data: Any, where: Location, transposed: bool, dtype: np.dtype | None) -> Any:
    """Only a cast that narrows is made here, since `gemm` widens as it packs."""
    if dtype is None or np.can_cast(data.dtype, dtype):
        dtype = data.dtype
    elif not np.can_cast(data.dtype, dtype, "same_kind"):
        raise ValueError(f"{where} holds {data.dtype.name}, which --dtype {dtype} cannot stand for")
    transposed = transposed and data.ndim > 1
    if isinstance(data, np.ndarray) and dtype == data.dtype:
        return data.swapaxes(-1, -2) if transposed else data
    return _Sliced(data, where, transposed, dtype)


class _Sliced:
    """A store that transposes and casts each block, and names its file if a read fails."""

    def __init__(self, data: Any, where: Location, transposed: bool, dtype: np.dtype) -> None:
        self._data, self._where, self._transposed = data, where, transposed
        self.dtype, self.ndim, self.shape = dtype, data.ndim, self._turned(data.shape or ())
        self.chunks = self._turned(chunks) if (chunks := getattr(data, "chunks", None)) else None

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        try:
            block = np.asarray(self._data[self._turned(box)], self.dtype)
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"cannot read {self._where}: {error}") from error
        return block.swapaxes(-1, -2) if self._transposed else block

    def _turned(self, axes: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*axes[:-2], axes[-1], axes[-2]) if self._transposed else tuple(axes)
