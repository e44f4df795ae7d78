"""Links the functions of `loops`, which numba compiles on import, into one LLVM module."""

from __future__ import annotations

from collections.abc import Sequence

import llvmlite.binding as llvm

from hetmm.host import loops


def link(names: Sequence[str], machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Only those names are exported, which lets the optimiser drop numba's paths for errors."""
    functions = {name: getattr(loops, name) for name in names}
    module, *others = (llvm.parse_assembly(each.inspect_llvm()) for each in functions.values())
    for other in others:
        module.link_in(other)
    for name, function in functions.items():
        module.get_function(function.native_name).name = name
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in names:
            symbol.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return module


def stands_alone(module: llvm.ModuleRef) -> bool:
    """Whether it would load in a process that has not imported numba."""
    symbols = (*module.functions, *module.global_variables)
    return all(symbol.name.startswith("llvm.") for symbol in symbols if symbol.is_declaration)
