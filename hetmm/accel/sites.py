"""Where in a program a call was made, and what it was."""

from __future__ import annotations

import contextlib
import os
import sys
import sysconfig
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from hetmm.errors import HOOK_FILE
from hetmm.planning.factorizations import Workload

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_RUNNER = os.path.join(PACKAGE, "cli", "run.py")  # the frames beyond it are not the program's
_INSTALLED = [x for x in map(str, sys.path) if x.endswith(("site-packages", "dist-packages"))]
_FOLDERS = sysconfig.get_path("stdlib"), *_INSTALLED
_OURS = PACKAGE, HOOK_FILE, contextlib.__file__
_LIBRARIES = *_OURS, "<frozen ", *(folder + os.sep for folder in _FOLDERS)

outer_cells: dict[str, str] = {}
"""By the file of a magic's body: that of the cell which holds it."""

Line = tuple[str, int]
"""A file, and the number of a line in it."""


class Multiplied(NamedTuple):
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[np.dtype, np.dtype]
    function: str = ""

    def __str__(self) -> str:
        dtypes = " and ".join(dict.fromkeys(each.name for each in self.dtypes))
        return f"{' @ '.join(map(_shape, self.shapes))}, {dtypes}"


class Factored(NamedTuple):
    function: str
    workload: Workload

    def __str__(self) -> str:
        _, dtype, m, n, sides, matrices = self.workload
        sides *= not self.function.endswith(("inv", "potri"))  # theirs are the identity's columns
        shapes = _shape((matrices, m, n)[matrices == 1 :]) + f" and {m}×{sides}" * bool(sides)
        return f"{self.function} of {shapes}, {dtype}"


class Missed(NamedTuple):
    """A call that the engines could not have done."""

    function: str
    shapes: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        return f"{self.function} of {' and '.join(map(_shape, self.shapes)) or 'no array'}"


Site = tuple[Line, Multiplied | Factored | Missed]


def calling_site(a: np.ndarray, b: np.ndarray) -> Site:
    return calling_line(), Multiplied((a.shape, b.shape), (a.dtype, b.dtype))


def calling_line() -> Line:
    """The program's innermost line. On a thread that runs only libraries, theirs."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    innermost = frame
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = None if frame.f_code.co_filename == _RUNNER else frame.f_back
    if frame is None:
        frame = innermost
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("compiled code", 0)


def named(line: Line) -> str:
    """A notebook's cell goes by its number, and not by its temporary file."""
    path, number = line
    if path in outer_cells:
        path, number = outer_cells[path], number + 1  # the magic is the cell's first line
    shell: Any = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if shell and (cell := shell.compile.format_code_name(path)):
        return f"{' '.join(cell)}, line {number}"
    with contextlib.suppress(OSError):  # the program may have removed its working folder
        path = path.removeprefix(os.getcwd() + os.sep)
    return path + f":{number}" * bool(number)


def _shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
