"""The functions of `loops` and `lines` as machine code, which runs without the GIL.

The code is kept in the user's cache folder, so that only a machine's first process imports numba.
llvmlite loads it in 0.05 s. Importing numba and loading from its own cache would take 0.7 s, mostly
with the GIL held, and about double the time before a GPU can join.
"""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from types import ModuleType

import llvmlite
import llvmlite.binding as llvm

from hetmm.host import cache, table

_ARGUMENT_COUNTS = {
    "serve": 2,
    "post": 8,
    "convert": 5,
    "is_done": 2,
    "finish": 4,
    "finish_scans": 4,
    "assist": 1,
    "dismiss": 1,
}
_BRIEF = ("post", "is_done")  # these keep the GIL, since another thread would be slow to return it
_SOURCES = ("table.py", "intrinsics.py", "native.py", "loops.py", "lines.py")


def _load() -> tuple[list[Callable[..., int]], dict[tuple[str, str], int]]:
    """The entry points, and the addresses of the loops over one line."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = llvm.get_process_triple(), llvm.get_host_cpu_name(), _features()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
    code = _object_code(machine, features, _cache_file(triple, cpu, features))

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    functions: list[Callable[..., int]] = [
        prototype(*[ctypes.c_int64] * (1 + count))(engine.get_function_address(name))
        for name, count in _ARGUMENT_COUNTS.items()
        for prototype in [ctypes.PYFUNCTYPE if name in _BRIEF else ctypes.CFUNCTYPE]
    ]
    addresses = {pair: engine.get_function_address(name) for pair, name in table.LOOPS.items()}
    engine.detach()  # never freed, since a helper may be in the code when the process ends
    return functions, addresses


def _features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems, LLVM cannot tell
        return ""


def _cache_file(*processor: str) -> Path:
    sources = [(resources.files("hetmm.host") / name).read_bytes() for name in _SOURCES]
    return cache.file_for("loops", sources, llvmlite.__version__, processor)


def _object_code(machine: llvm.TargetMachine, features: str, path: Path) -> bytes:
    if code := cache.read(path):
        return code
    module = _linked(machine, features)
    code = machine.emit_object(module)
    needs = (x.name for x in (*module.functions, *module.global_variables) if x.is_declaration)
    if all(name.startswith("llvm.") for name in needs):  # so it will load without numba
        cache.write(path, code)
    return code


def _linked(machine: llvm.TargetMachine, features: str) -> llvm.ModuleRef:
    """Only the entry points are exported, so the optimiser drops numba's paths for errors."""
    from hetmm.host import lines

    loops = _compiled_loops()
    functions = {name: getattr(loops, name) for name in _ARGUMENT_COUNTS}
    module, *others = (llvm.parse_assembly(each.inspect_llvm()) for each in functions.values())
    for other in others:
        module.link_in(other)
    for name, function in functions.items():
        module.get_function(function.native_name).name = name
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in functions:
            symbol.linkage = "internal"
    line_loops = llvm.parse_assembly(lines.module(module.triple, features))
    line_loops.data_layout = module.data_layout
    module.link_in(line_loops)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return module


def _compiled_loops() -> ModuleType:
    """They cannot run as Python, so NUMBA_DISABLE_JIT is set aside while they compile."""
    from numba import config

    disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        return importlib.import_module("hetmm.host.loops")
    finally:
        config.DISABLE_JIT = disabled


(serve, post, convert, is_done, finish, finish_scans, assist, dismiss), LOOPS = _load()
