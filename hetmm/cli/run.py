"""Run a Python program, with NumPy's and SciPy's products and solves going through hetmm."""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

import hetmm
from hetmm.cli import EXPECTED_ERRORS, describe
from hetmm.host import imports, watching
from hetmm.tuning.flags import scheduler_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hetmm run [options] (script.py | -m module | -c code) [arguments]"
    parser.allow_abbrev = False  # or the program's own flags might be found ambiguous
    parser.add_argument(
        "--summary", action="store_true", help="at exit, show each line's calls on stderr"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("-c", dest="is_code", action="store_true", help="the program is its text")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def separated(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """With a space after `-m` or `-c`, if one of those comes before the program has begun."""
    for place, word in enumerate(words):
        if word[:2] in ("-m", "-c") and word[2:]:
            if parser.parse_args(words[:place]).program:
                break
            return [*words[:place], word[:2], "--", word[2:], *words[place + 1 :]]
    return words


def run(arguments: argparse.Namespace) -> Callable[[], None]:
    """Returns what runs the program, whose warnings and errors are not the command's."""
    words = arguments.program[arguments.program[:1] == ["--"] :]
    if not words:
        raise argparse.ArgumentError(None, "name a script, a module after -m, or code after -c")
    if arguments.is_module and arguments.is_code:
        raise argparse.ArgumentError(None, "give -m or -c, and not both")
    return lambda: _run_as_main(words, arguments)


def _accelerate_after_numpy(arguments: argparse.Namespace) -> None:
    """The program is the one to import NumPy, so that what it sets first takes effect."""
    process, errors = os.getpid(), sys.stderr  # the program may put a file there, and close it
    for name in "trace", "profile":  # or change its folder
        if (path := vars(arguments).get(name)) and (name == "trace" or os.path.exists(path)):
            setattr(arguments, name, os.path.abspath(path))

    def report(summary: Callable[[], str]) -> None:
        if arguments.summary and os.getpid() == process:
            print(summary(), file=errors)

    def start(_imported: ModuleType | None = None) -> None:
        if "numpy" not in sys.modules or watcher.is_within_import:
            return
        watcher.stop()
        if os.getpid() == process:
            try:
                hetmm.configure(**scheduler_options(arguments))
                acceleration = hetmm.accelerate()
            except EXPECTED_ERRORS as error:
                _fail(describe(error))
            atexit.unregister(report)
            atexit.register(report, acceleration.summary)

    atexit.register(report, lambda: "hetmm saw 0 products: the program did not import NumPy.")
    watcher = watching.Watcher(_start_imports, start)
    watcher.start()
    start()


def _start_imports(name: str) -> bool:
    """Whether the start imports it, and so must not be made in the midst of it."""
    return name in ("numpy", "pyopencl", "pytools") or name.startswith("hetmm.")


def _run_as_main(words: list[str], arguments: argparse.Namespace) -> None:
    """`runpy` would take `__main__` away again, from threads and exit handlers that need it."""
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):  # from then on, an empty one would hide the module's annotations
        main.__annotations__ = {}
    sys.argv = list(words)
    try:
        _accelerate_after_numpy(arguments)
        code_of = _module_code if arguments.is_module else _script_code
        exec((_given_code if arguments.is_code else code_of)(main), vars(main))
    except SystemExit:
        raise
    except BaseException:  # Python reports it and ends, by the signal if this was Ctrl-C
        sys.excepthook = _without_our_frames(sys.excepthook)
        raise


def _script_code(main: ModuleType) -> Any:
    is_tidied = os.name == "nt"  # by Python itself
    path = os.path.abspath(sys.argv[0]) if is_tidied else os.path.join(os.getcwd(), sys.argv[0])
    if finder := pkgutil.get_importer(path):  # a folder or a zip file
        _search_first(path, always=True)
        spec = finder.find_spec("__main__")
        return _code(main, spec or _fail(f"can't find '__main__' module in {path!r}"))
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__loader__=loader, **_whereabouts(path, None))
    try:
        if isinstance(loader, SourcelessFileLoader):
            return loader.get_code("__main__")
        return compile(loader.get_data(path), path, "exec", dont_inherit=True)
    except OSError as error:
        _fail(f"can't open file {path!r}: {error.strerror}", status=2)


def _given_code(main: ModuleType) -> Any:
    text, sys.argv[0], main.__loader__ = sys.argv[0], "-c", BuiltinImporter
    _search_first("")
    return compile(text, "<string>", "exec", dont_inherit=True)


def _module_code(main: ModuleType) -> Any:
    name, sys.argv[0] = sys.argv[0], "-m"
    _search_first(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # its package was found, but lacks something
        _fail(f"can't find module {name}: {error}")
    if spec is None:
        _fail(f"no module named {name}")
    sys.argv[0] = spec.origin or name
    return _code(main, spec)


def _code(main: ModuleType, spec: ModuleSpec) -> Any:
    loader: Any = spec.loader
    vars(main).update(__spec__=spec, __loader__=loader, __package__=spec.parent)
    vars(main).update(_whereabouts(spec.origin, spec.cached))
    return loader.get_code(spec.name) or _fail(f"{spec.name} has no Python code to run")


def _whereabouts(file: str | None, cached: str | None) -> dict[str, str | None]:
    return {"__file__": file} | ({"__cached__": cached} if sys.version_info < (3, 15) else {})


def _search_first(folder: str, always: bool = False) -> None:
    """In place of the folder that Python put first for hetmm's own script, unless told not to."""
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)
    else:
        return
    imports.keep_apart(folder)
    imports.give_back_names()


def _without_our_frames(hook: Callable[..., object]) -> Callable[..., object]:
    def report(kind: type, error: BaseException, traceback: TracebackType | None) -> None:
        each = traceback
        while each:
            if each.tb_frame.f_globals is globals():
                traceback = each.tb_next
            each = each.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(traceback), traceback)

    return report


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"hetmm: error: {message}", file=sys.stderr)
    sys.exit(status)
