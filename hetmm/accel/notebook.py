"""`%load_ext hetmm`, and the magics that it adds."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from hetmm.accel import Acceleration, accelerate, sites

_loaded: list[Acceleration] = []


def load_ipython_extension(shell: Any) -> None:
    def hetmm(line: str, cell: str | None = None) -> str | None:
        """`%hetmm` gives the summary so far, and `%%hetmm` shows that of one cell."""
        from IPython.core.error import UsageError
        from IPython.display import display

        if line.strip():
            raise UsageError("hetmm takes no arguments. To set options, call hetmm.configure")
        if cell is None:
            return _loaded[-1].summary()
        inner = shell.compile.get_code_name(cell, shell.transform_cell(cell), shell.execution_count)
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        sites.outer_cells[inner] = next(filter(shell.compile.format_code_name, files), inner)
        own = accelerate()
        try:
            shell.run_cell(cell).raise_error()
        finally:
            own.stop()
            display(own.summary())
        return None

    _loaded.append(accelerate())
    shell.register_magic_function(hetmm, "line_cell")


def unload_ipython_extension(shell: Any) -> None:
    while _loaded:
        _loaded.pop().stop()
    for magics in shell.magics_manager.magics.values():
        magics.pop("hetmm", None)
