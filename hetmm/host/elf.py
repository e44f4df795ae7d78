"""The symbols of a shared library that this process has loaded, from its ELF file.

The file under its name may be another by now, as after an upgrade. That one is never believed.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HAS_ELF = sys.platform == "linux"

_64_BIT_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SYMTAB, _RELA, _DYNSYM = 2, 4, 11
_OBJECT = 1
_REPLACED = "its file has been replaced since it was loaded"
_SECTION = np.dtype(
    {
        "names": ["type", "offset", "size", "link"],
        "formats": ["u4", "u8", "u8", "u4"],
        "offsets": [4, 24, 32, 40],
        "itemsize": 64,
    }
)
_SYMBOL = np.dtype([("name", "u4"), ("kind", "u4"), ("value", "u8"), ("size", "u8")])
_RELOCATION = np.dtype([("offset", "u8"), ("type", "u4"), ("symbol", "u4"), ("addend", "i8")])


class Unrecognised(Exception):
    """This build or system is not one whose memory is known to be safe to change."""


class Region(NamedTuple):
    addresses: range
    permissions: str
    file: tuple[str, str]
    """Its device and inode."""


def regions() -> list[Region]:
    """All that this process has mapped."""
    lines = (x.split(None, 5) for x in Path("/proc/self/maps").read_bytes().splitlines())
    return [
        Region(range(int(start, 16), int(stop, 16)), x[1].decode(), (x[3].decode(), x[4].decode()))
        for x in lines
        for start, stop in [x[0].split(b"-")]
    ]


def region_of(address: int, among: list[Region]) -> Region:
    for region in among:
        if address in region.addresses:
            return region
    raise Unrecognised("its table of functions is not where its file says")


class Library:
    def __init__(self, path: str, *names: str) -> None:
        """Where a function that it exports is, by any of `names`, tells where it was loaded."""
        exported = ((x, at) for x in names if (at := _address(_loaded(path), x)))
        name, address = next(exported, ("", 0))
        if not address:
            raise Unrecognised(f"it does not export {' or '.join(names)}")
        with Path(path).open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise Unrecognised(_REPLACED)
            self._image = image = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # Both are looked up in one table, since on some file systems `stat` gives other numbers.
        mapped = regions()
        ours = region_of(np.frombuffer(image, np.uint8).ctypes.data, mapped).file
        if region_of(address, mapped).file != ours:
            raise Unrecognised(_REPLACED)
        self._spans = [region.addresses for region in mapped if region.file == ours]
        if image[:6] != _64_BIT_LITTLE_ENDIAN:
            raise Unrecognised("it is not a 64-bit, little-endian ELF file")
        start, count = (int.from_bytes(field, "little") for field in (image[40:48], image[60:62]))
        self._sections = np.frombuffer(image, _SECTION, count, start)
        if len(found := self._named(_DYNSYM, name)) != 1:
            raise Unrecognised(f"it does not export {name}")
        self._base = address - int(found[0]["value"])

    def holds(self, address: int) -> bool:
        return any(address in span for span in self._spans)

    def imports(self) -> Iterator[tuple[str, int]]:
        """Each symbol that it links to, with the address of a word that holds that symbol's."""
        (table, symbols, text), sections = self._table(_DYNSYM), self._sections
        for section in sections[(sections["type"] == _RELA) & (sections["link"] == table)]:
            relocations = np.frombuffer(self._content(section), _RELOCATION)
            for offset, _, symbol, addend in relocations.tolist():
                if symbol and not addend:
                    at = symbols[symbol]["name"]
                    yield text[at : text.index(0, at)].decode("latin-1"), self._base + offset

    def variable(self, name: str, size_bytes: int) -> int:
        """The address of its only variable of that name, exported or not."""
        found = self._named(_SYMTAB, name)
        if len(found) != 1 or (found[0]["kind"] & 15, found[0]["size"]) != (_OBJECT, size_bytes):
            raise Unrecognised(f"it has no one variable {name} of {size_bytes} bytes")
        return self._base + int(found[0]["value"])

    def _named(self, kind: int, name: str) -> np.ndarray:
        """A linker may store a name as the end of a longer one."""
        (_, symbols, text), wanted, places = self._table(kind), name.encode() + b"\0", [-1]
        while (place := text.find(wanted, places[-1] + 1)) >= 0:
            places.append(place)
        return symbols[(symbols["name"][:, None] == places).any(axis=1)]

    def _table(self, kind: int) -> tuple[int, np.ndarray, bytes]:
        """Its index among the sections, its symbols, and the text of their names."""
        if len(tables := np.flatnonzero(self._sections["type"] == kind)) != 1:
            raise Unrecognised("its sections have been stripped")
        section = self._sections[tables[0]]
        symbols = np.frombuffer(self._content(section), _SYMBOL)
        return int(tables[0]), symbols, self._content(self._sections[section["link"]])

    def _content(self, section: Any) -> bytes:
        return self._image[section["offset"] : section["offset"] + section["size"]]


def resolve(path: str, symbol: str) -> int:
    """The address that the system's linker would give a loaded library for a symbol."""
    if address := _address(ctypes.CDLL(None), symbol) or _address(_loaded(path), symbol):
        return address
    raise Unrecognised(f"no library defines {symbol}")


def _loaded(path: str) -> ctypes.CDLL:
    if not HAS_ELF:
        raise Unrecognised("this is not Linux")
    return ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(getattr(library, symbol, 0), ctypes.c_void_p).value or 0
