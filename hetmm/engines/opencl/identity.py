"""Tells when two drivers list the same card."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyopencl as cl

# Queries of cl_khr_device_uuid and cl_khr_pci_bus_info, which pyopencl does not wrap.
_UUID, _LUID_IS_VALID, _LUID, _PCI_BUS_INFO = 0x106A, 0x106C, 0x106D, 0x410F

_GENERIC_PLATFORMS = "rusticl", "Portable Computing Language", "clvk", "OpenCLOn12", "Clover"
"""Those that drive any vendor's cards, from the most preferred. A vendor's own comes before all."""

_Query = Callable[[cl.Device, int, int], bytes | None]
"""Gives the answer to a query about a device, of so many bytes."""


class Identity(NamedTuple):
    """What a driver says of a card. Whatever it does not say is None."""

    handle: int
    rank: int
    """The lower, the more its driver is preferred."""
    gpu_vendor: int | None
    names: frozenset[str]
    domain: int | None
    place: tuple[int, ...] | None
    """Its PCI bus, device and function."""
    luid: bytes | None
    uuid: bytes | None

    @classmethod
    def of(cls, handle: cl.Device, query: _Query) -> Identity:
        extensions, names = handle.extensions.split(), {handle.name.strip()}
        is_gpu = handle.type & cl.device_type.GPU
        domain = place = luid = uuid = None
        with contextlib.suppress(cl.Error, AttributeError):
            if "cl_khr_pci_bus_info" in extensions and (info := query(handle, _PCI_BUS_INFO, 16)):
                domain, place = struct.unpack("I", info[:4])[0], struct.unpack("3I", info[4:])
            elif "cl_nv_device_attribute_query" in extensions:
                place = handle.pci_bus_id_nv, *divmod(handle.pci_slot_id_nv, 8)
                domain = handle.pci_domain_id_nv
            elif "cl_amd_device_attribute_query" in extensions and is_gpu:
                at = handle.topology_amd  # whose fields are signed bytes
                place = tuple(x % 256 for x in (at.bus, at.device, at.function))
                names.add(handle.board_name_amd.strip())
        if "cl_khr_device_uuid" in extensions and is_gpu:
            uuid = query(handle, _UUID, 16)
            luid = query(handle, _LUID, 8) if any(query(handle, _LUID_IS_VALID, 4) or b"") else None
        platform = handle.platform.name.strip()
        rank = _GENERIC_PLATFORMS.index(platform) if platform in _GENERIC_PLATFORMS else -1
        vendor = handle.vendor_id if is_gpu else None
        return cls(handle.int_ptr, rank, vendor, frozenset(names), domain, place, luid, uuid)

    @property
    def address(self) -> str:
        domain = "" if self.domain is None else f"{self.domain:04x}:"
        return domain + "{:02x}:{:02x}.{:x}".format(*self.place) if self.place else ""

    def likeness(self, other: Identity) -> int:
        """0 for different cards, and more as it is surer that they are one."""
        if self.handle == other.handle:
            return 4
        if self.place and other.place:
            domains = {self.domain, other.domain} - {None}
            return 3 * (self.place == other.place and len(domains) < 2)
        if self.luid and other.luid:
            return 3 * (self.luid == other.luid)
        if any(self.uuid or b"") and self.uuid == other.uuid:  # drivers may differ on one card's
            return 3
        if self.rank != other.rank and self.gpu_vendor and self.gpu_vendor == other.gpu_vendor:
            return 2 if self.names & other.names else 1
        return 0


def distinct(platforms: Sequence[Sequence[Identity]]) -> set[tuple[int, int]]:
    """The platform and position of each card, under the driver that is preferred for it.

    A platform lists a card once. So equal identities within it are different cards, as are the GPUs
    of an MI300 node, which differ only in the PCI domain that AMD's query leaves out.
    """
    kept: dict[tuple[int, int], Identity] = {}
    for number, cards in sorted(enumerate(platforms), key=lambda x: [y.rank for y in x[1][:1]]):
        new, taken = dict(enumerate(cards)), set()
        pairs = [(x.likeness(y), i, key) for i, x in new.items() for key, y in kept.items()]
        for likeness, i, key in sorted(pairs, key=lambda pair: -pair[0]):
            if likeness and i in new and key not in taken:
                del new[i]
                taken.add(key)
        kept |= {(number, i): card for i, card in new.items()}
    return set(kept)
