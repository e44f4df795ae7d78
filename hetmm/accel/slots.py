"""Finds the words of memory through which compiled code calls a function, and rewrites them."""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any

from hetmm.host.elf import HAS_ELF, Library, Unrecognised, region_of, regions, resolve

HEAD_BYTES = object.__basicsize__
"""An object's own fields begin this far from its `id`."""

FASTCALL, KEYWORDS = 0x80, 0x02  # CPython's METH_ flags
_HAS_VECTORCALL, _TP_CALL = 1 << 11, 50  # a flag of types, and the number of a slot


def read(slot: int) -> int:
    return ctypes.c_size_t.from_address(slot).value


def write(functions: Mapping[int, int]) -> None:
    """By slot. Each is one aligned store, so a thread that calls through it sees old or new."""
    if not HAS_ELF:  # then they are fields of Python's own objects, which are writable
        for slot, function in functions.items():
            ctypes.c_size_t.from_address(slot).value = function
        return
    mapped = regions()
    protections = {x: _protection(region_of(x, mapped).permissions) for x in map(_page, functions)}
    for slot, function in functions.items():
        _protect(page := _page(slot), protections[page] | mmap.PROT_WRITE)
        ctypes.c_size_t.from_address(slot).value = function
        _protect(page, protections[page])


def check_system() -> None:
    if (sys.implementation.name, sys.maxsize) != ("cpython", 2**63 - 1):
        raise Unrecognised("this is not 64-bit CPython")


def vectorcall_offset(kind: type) -> int:
    """Where its instances hold the function that calls them: CPython's `tp_vectorcall_offset`."""
    if not kind.__flags__ & _HAS_VECTORCALL:
        raise Unrecognised(f"a {kind.__name__} is not called by the vectorcall protocol")
    return read(id(kind) + HEAD_BYTES + 40)


def of_calls(kind: type) -> int:
    """The `tp_call` of a type whose instances are called in no other way."""
    get = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)
    wanted = get(("PyType_GetSlot", ctypes.pythonapi))(kind, _TP_CALL)
    if kind.__flags__ & _HAS_VECTORCALL or read(slot := id(kind) + HEAD_BYTES + 112) != wanted:
        raise Unrecognised(f"a {kind.__name__} is called in an unknown way")
    return slot


def of_builtin(function: Callable[..., Any], flags: int) -> int:
    """The `ml_meth` of a function or bound method in C, whose signature those flags must give."""
    if type(function) is not BuiltinFunctionType:
        raise Unrecognised("it is not NumPy's own function")
    definition = read(id(function) + HEAD_BYTES)
    if ctypes.c_int.from_address(definition + 16).value != flags:
        raise Unrecognised("it takes its arguments in an unknown way")
    return definition + 8


def of_imports(module: ModuleType, wanted: re.Pattern[str]) -> Iterator[tuple[re.Match[str], int]]:
    """Those symbols that an extension module links to, each with a slot that holds its address.

    Under `RTLD_LAZY`, a slot leads to the module's own stub until the first call, and the stub then
    overwrites it. Such a slot is bound here.
    """
    library = Library(path := str(module.__file__), f"PyInit_{module.__name__.rpartition('.')[2]}")
    for name, slot in library.imports():
        if symbol := wanted.fullmatch(name):
            if not library.holds(slot):
                raise Unrecognised("its table of functions is not where its file says")
            if library.holds(read(slot)):
                write({slot: resolve(path, name)})
            yield symbol, slot


def _page(address: int) -> int:
    return address - address % mmap.PAGESIZE


def _protection(permissions: str) -> int:
    bits = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
    return sum(bits.get(letter, 0) for letter in permissions)


def _protect(page: int, protection: int) -> None:
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    if mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise OSError(ctypes.get_errno(), "its table of functions cannot be made writable")
