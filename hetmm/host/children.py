"""Runs one of hetmm's modules in a Python process of its own."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from hetmm.host import imports

# With `-m` it would import from the working folder, which the program itself may not.
_COMMAND = "import sys; sys.path[:] = sys.argv[2:]; __import__(sys.argv[1], fromlist='_').main()"


def are_possible() -> bool:
    """In a frozen or embedding program, `sys.executable` would start that program again."""
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    return is_python and hasattr(os, "posix_spawn")


def spawn(module: str, streams: Mapping[int, int]) -> int:
    """Start its `main`, and return the process's id. Its standard streams are these, or null.

    Not by `fork`, which would stop BLAS's threads in mid-product.
    """
    import posix  # gevent replaces the functions of `os` by ones for the main thread only

    path = [*imports.library_path(), str(Path(__file__).parents[2])]
    given = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in streams.items()]
    null = [(os.POSIX_SPAWN_OPEN, x, os.devnull, os.O_RDWR, 0) for x in {0, 1, 2} - set(streams)]
    return posix.posix_spawn(
        sys.executable,
        [sys.executable, "-c", _COMMAND, module, *map(os.path.abspath, path)],
        {**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        file_actions=[*given, *null],
        setpgroup=0,  # so that Ctrl-C does not reach it
    )


def reap(process: int) -> None:
    import posix

    with contextlib.suppress(ChildProcessError):
        posix.waitpid(process, 0)
