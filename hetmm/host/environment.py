"""Keeps the environment as the program set it, which is how its children should get it."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any


def import_without_trace(module: str, variable: str) -> Any:
    """Import a library that sets that variable as it loads. Two threads may do so at once."""
    value, is_new = os.environ.get(variable), module not in sys.modules
    try:
        return importlib.import_module(module)
    finally:
        if is_new and value is None:
            with contextlib.suppress(KeyError):  # even `pop` raises it if the other comes first
                del os.environ[variable]
        elif is_new and value is not None:
            os.environ[variable] = value


@contextlib.contextmanager
def for_libraries(variable: str, value: str) -> Iterator[None]:
    """Meanwhile C code sees this value, and `os.environ`, which others may be reading, does not."""
    os.putenv(variable, value)
    try:
        yield
    finally:
        if variable in os.environ:
            os.putenv(variable, os.environ[variable])
        else:
            os.unsetenv(variable)
