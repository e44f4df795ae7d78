"""Acts when the program imports a certain module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Watcher:
    """A finder that lets the others find a module, and calls `then` as soon as it has run."""

    def __init__(self, wants: Callable[[str], bool], then: Callable[[ModuleType], None]) -> None:
        self._wants, self._then = wants, then

    @property
    def watching(self) -> bool:
        return self in sys.meta_path

    @property
    def is_within_import(self) -> bool:
        """Whether a module that it wants is still running. Python's flag for that is private."""
        wanted = (x for name, x in sys.modules.copy().items() if self._wants(name))
        return any(getattr(getattr(x, "__spec__", None), "_initializing", False) for x in wanted)

    # Each makes a new list, since an import on another thread may be going through the old one.

    def start(self) -> None:
        sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._wants(name):
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._then)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        module.__spec__._initializing = False  # so `then` may await a thread that imports it
        self._then(module)
