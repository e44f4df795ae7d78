"""Keeps hetmm's imports apart from the files that lie beside the program.

Python looks in the program's folder first, and has one table of modules for everyone. So hetmm's
dependencies would run a file there called `email.py`, and once hetmm had imported `statistics`, the
program could not import its own. Two hooks prevent this. Both tell who is asking from the stack.

- A finder skips the program's folder for hetmm's imports.
- Only if a file there has the name of a module that hetmm may need, `__import__` is wrapped. hetmm
  then gets the standard library's module under another name, so that both can be loaded at once.
"""

# These come before the hooks, so they are only what NumPy needs too. `__future__` is not.
import builtins
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

_STANDARD = "_hetmm_standard"
"""A package whose modules are the standard library's."""
_IMPORT_SYSTEM = {
    *("importlib", "importlib.util", "importlib._bootstrap", "importlib._bootstrap_external"),
    *("_frozen_importlib", "_frozen_importlib_external", "hetmm.host.watching", __name__),
}
_RUNNER = "hetmm.cli.run"

_folder: str | None = None
"""The program's entry in `sys.path`."""
_holds_libraries = False
"""Whether packages were installed into it, so that hetmm's dependencies may be among them."""
_hidden: set[str] = set()
"""The standard modules that its files hide."""
_borrowed: set[str] = set()
"""Names of its files under which `sys.modules` holds a module of hetmm's."""
_next_import: Any = None


def keep_apart(folder: str | None = None) -> None:
    """From now on. By default, the folder is the one that Python put on the path for `__main__`."""
    global _folder, _holds_libraries, _hidden
    _folder = _main_folder() if folder is None else folder
    try:
        files = os.listdir(_folder or ".") if _folder in sys.path else []
    except OSError:
        files = []
    _holds_libraries = any(name.endswith(".dist-info") for name in files)
    standard = sys.stdlib_module_names & {name.partition(".")[0] for name in files}
    _hidden = set(filter(_is_in_folder, standard - set(sys.builtin_module_names)))
    if _hidden:
        sys.modules.setdefault(_STANDARD, ModuleType(_STANDARD)).__path__ = library_path()
        _wrap_import()
    if _Finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def give_back_names() -> None:
    """For a program that is yet to start: forget what was imported under its files' names."""
    names = list(sys.modules)
    for name in names[names.index("site" if "site" in names else "__main__") + 1 :]:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and spec.has_location and name != "hetmm" and _is_in_folder(name):
            _give_back(name)


def library_path() -> list[str]:
    """`sys.path` without the program's folder, unless that may hold hetmm's dependencies."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    if _folder in path:
        path.remove(_folder)
        path += [os.path.abspath(_folder)] * _holds_libraries
    return path


def _main_folder() -> str:
    main = sys.modules.get("__main__")
    file = None if getattr(main, "__spec__", None) else getattr(main, "__file__", None)
    try:
        if file and (folder := os.path.dirname(os.path.realpath(file))) in sys.path:
            return folder
        return "" if "" in sys.path else os.getcwd()
    except OSError:  # the working folder has been deleted
        return ""


def _is_in_folder(name: str) -> bool:
    if "." in name or _folder not in sys.path:
        return False
    spec = PathFinder.find_spec(name, [_folder])
    return bool(spec and spec.origin)  # a folder with no __init__.py hides nothing


def _is_programs(module: dict[str, Any]) -> bool:
    top, file = str(module.get("__name__")).partition(".")[0], str(module.get("__file__"))
    stem = os.path.join(os.path.abspath(_folder or ""), top)
    return top == "__main__" or file.startswith((stem + ".", stem + os.sep))


def _is_for_hetmm(name: str, frame: FrameType | None) -> bool:
    """Code that hetmm merely calls, such as a store's, may want the program's modules.

    So unless the name is the standard library's, hetmm must be in the midst of an import itself, or
    of a call to pyopencl, which imports as it goes.
    """
    importing = innermost = True
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module in _IMPORT_SYSTEM:
            importing = True
        elif module.partition(".")[0] in ("hetmm", _STANDARD) and module != _RUNNER:
            in_opencl = innermost and module.startswith("hetmm.engines.opencl.")
            if importing or in_opencl or name in sys.stdlib_module_names:
                return True
            innermost = False
        elif module == _RUNNER or _is_programs(frame.f_globals):
            return False
        else:
            importing = False
        frame = frame.f_back
    return False


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (_is_in_folder(name) and _is_for_hetmm(name, sys._getframe())):
            return None
        if name in _hidden:
            _borrowed.add(name)
            return ModuleSpec(name, _Lender())  # type: ignore[arg-type]
        if not (spec := PathFinder.find_spec(name, library_path())):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if not _is_programs({"__name__": name, "__file__": spec.origin}):
            _borrowed.add(name)
            _wrap_import()
        return spec


class _Lender:
    """Loads a hidden module for compiled code, which knows it only by its own name."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{_STANDARD}.{module.__name__}")


def _wrap_import() -> None:
    global _next_import
    if _next_import is None:
        _next_import, builtins.__import__ = builtins.__import__, _import


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    top = name.partition(".")[0]
    if not level and (top in _hidden or top in _borrowed):
        loaded = vars(sys.modules[top]) if sys.modules.get(top) else None
        if not _is_for_hetmm(top, sys._getframe()):
            if top in _borrowed and _is_programs(globals or {}):
                _give_back(top)
        # C code passes an empty list, and then looks in `sys.modules` for the name that it gave.
        elif top in _hidden and fromlist != [] and (not loaded or _is_programs(loaded)):
            module = _next_import(f"{_STANDARD}.{name}", globals, locals, fromlist)
            return module if fromlist else sys.modules[f"{_STANDARD}.{top}"]
    try:
        return _next_import(name, globals, locals, fromlist, level)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # not this frame
        raise


def _give_back(top: str) -> None:
    _borrowed.discard(top)
    if top in sys.modules and not _is_programs(vars(sys.modules[top])):
        for name in [x for x in list(sys.modules) if x.partition(".")[0] == top]:
            module = sys.modules.pop(name)
            # It is renamed, since some, such as `threading`, must not be loaded twice.
            if top in _hidden and (spec := module.__spec__) and spec.name == name:
                module.__name__ = spec.name = f"{_STANDARD}.{name}"
                module.__package__ = spec.parent
                sys.modules.setdefault(spec.name, module)
