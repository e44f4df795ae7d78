"""Finds the file, if any, of which an array's memory is a map.

Linux tells what lies at an address, however the array came by it. Other systems leave only what
`numpy.memmap` and `mmap` remember: a name and a size.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import struct
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hetmm.host.results import Region

_FIELDS, _word_at = object.__basicsize__, ctypes.c_size_t.from_address
_TABLE = "/proc/self/maps"

_PROCMAP_QUERY, _QUERY = 0xC0686611, struct.Struct("9Q4I2Q")  # from linux/fs.h
_NAME_BYTES = 4096


class Mapping(NamedTuple):
    """The file behind some memory. Whatever is None is unknown, and so might be any."""

    inode: int | None = None
    device: int | None = None
    file_bytes: int | None = None
    origin: int | None = None
    """The address that the file's first byte would have."""


class _Area(NamedTuple):
    """A row of the system's table."""

    start: int
    offset: int
    inode: int
    device: int
    name: bytes


_known: dict[int, tuple[object, Mapping | None]] = {}
"""By the `id` of an array that has no array for a base. What it maps cannot change."""


def mapping_of(array: np.ndarray) -> Mapping | None:
    """None if this memory has no other address."""
    if (root := borrower(array)) is None:
        return None
    if (known := _known.get(id(root))) is None:
        try:
            mapping = _by_address(span(root))
        except OSError:
            mapping = _by_name(root)
        forget = weakref.ref(root, functools.partial(_known.pop, id(root)))
        known = _known[id(root)] = forget, mapping
    return known[1]


def borrower(array: np.ndarray) -> np.ndarray | None:
    """The array of which this is a view, unless NumPy or hetmm allocated their memory."""
    owner: Any = array
    while owner is not None:
        if isinstance(owner, np.ndarray):
            if (array := owner).flags.owndata:
                return None
        elif type(owner) is Region:
            return None
        owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return array


def span(array: np.ndarray) -> range:
    """The addresses from its lowest byte to its highest."""
    start = address(array)
    if array.flags.forc:
        return range(start, start + array.nbytes)
    below, above = reach(array.shape, array.strides, array.itemsize)
    return range(start + below, start + above)


def address(array: np.ndarray) -> int:
    """Of its first entry. That is NumPy's first field. `array.ctypes` takes far longer."""
    return _word_at(id(array) + _FIELDS).value


def reach(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """From an array's address to its lowest byte, and to just past its highest."""
    steps = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True) if n]
    return sum(x for x in steps if x < 0), sum(x for x in steps if x > 0) + itemsize


def inode_of(file: Any) -> int | None:
    """Of a path or a descriptor. None if there is no such file."""
    try:
        return os.stat(file).st_ino
    except (OSError, TypeError):
        return None


def _by_address(addresses: range) -> Mapping | None:
    try:
        areas = list(_queried(addresses))
    except OSError:  # before Linux 6.11
        areas = list(_listed(addresses))
    found = {
        Mapping(x.inode, x.device, origin=x.start - x.offset) if _is_file(x.name) else None
        for x in areas
    }
    return Mapping() if len(found) > 1 else next(iter(found), None)


def _queried(addresses: range) -> Iterator[_Area]:
    """The rows that `_listed` gives, in a hundredth of the time."""
    with open(_TABLE, "rb", buffering=0) as table:
        import fcntl  # which Windows lacks, as it does the table

        address, name = addresses.start, np.empty(_NAME_BYTES, np.uint8)
        while address < addresses.stop:
            query = _QUERY.pack(_QUERY.size, 0, address, *[0] * 8, name.size, 0, span(name)[0], 0)
            answer = _QUERY.unpack(fcntl.ioctl(table, _PROCMAP_QUERY, query))
            start, address, _, _, offset, inode, major, minor, length = answer[3:12]
            text = name[:length].tobytes().rstrip(b"\0")
            yield _Area(start, offset, inode, os.makedev(major, minor), text)


def _listed(addresses: range) -> Iterator[_Area]:
    with open(_TABLE, "rb") as table:
        for row in table:
            start, stop = (int(x, 16) for x in row.partition(b" ")[0].split(b"-"))
            if start >= addresses.stop:
                return
            if stop > addresses.start:
                _, _, offset, numbers, inode, *name = row.rstrip().split(maxsplit=5)
                device = os.makedev(*(int(x, 16) for x in numbers.split(b":")))
                yield _Area(start, int(offset, 16), int(inode), device, b"".join(name))


def _is_file(name: bytes) -> bool:
    """Anonymous memory may be listed as /dev/zero, and pinned memory as its driver's device."""
    with contextlib.suppress(OSError):
        if name.startswith(b"/dev/"):
            return not stat.S_ISCHR(os.stat(name.removesuffix(b" (deleted)")).st_mode)
    return name.startswith(b"/")


def _by_name(root: np.ndarray) -> Mapping | None:
    region = getattr(root.base, "obj", root.base)  # through a memoryview
    if not isinstance(region, mmap.mmap):
        return None
    try:
        size = region.size()
    except (OSError, ValueError):  # anonymous memory
        return None
    if not isinstance(root, np.memmap):
        return Mapping(file_bytes=size)
    return Mapping(inode_of(root.filename), None, size, address(root) - root.offset)
