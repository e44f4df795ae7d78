"""The functions of `loops` as machine code, which runs without the GIL.

The code is kept in the user's cache folder, so that only a machine's first process imports numba.
Importing it and loading from its own cache would add about half a second to a device's start.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

_ARGUMENT_COUNTS = {"serve": 2, "post": 2, "finish": 2, "rouse": 1, "dismiss": 1}
_SOURCES = ("board.py", "intrinsics.py", "linker.py", "loops.py")


def _load() -> list[Callable[..., None]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), _features()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
    code = _object_code(machine, _cache_file(triple, cpu, features))

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    functions: list[Callable[..., None]] = [
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(engine.get_function_address(name))
        for name, count in _ARGUMENT_COUNTS.items()
    ]
    engine.detach()  # never freed, since a helper may be in the code when the process ends
    return functions


def _features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems, LLVM cannot tell
        return ""


def _cache_file(*processor: str) -> Path:
    """Named by all that the code depends on, since unlike machines may share a home folder."""
    sources = [(resources.files("hetmm.host") / name).read_bytes() for name in _SOURCES]
    key = hashlib.sha256(repr((sources, llvmlite.__version__, processor)).encode())
    return platformdirs.user_cache_path("hetmm") / f"loops-{key.hexdigest()[:32]}"


def _object_code(machine: llvm.TargetMachine, path: Path) -> bytes:
    """The file is a line with a digest, then the code. One that is damaged is written anew."""
    with contextlib.suppress(OSError):
        digest, _, code = path.read_bytes().partition(b"\n")
        if digest == _digest(code):
            return code

    from hetmm.host import linker

    module = linker.link(list(_ARGUMENT_COUNTS), machine)
    code = machine.emit_object(module)
    if linker.stands_alone(module):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_digest(code) + b"\n" + code)
    return code


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).hexdigest().encode()


serve, post, finish, rouse, dismiss = _load()
