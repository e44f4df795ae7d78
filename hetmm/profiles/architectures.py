"""Tells a GPU's vendor and architecture from its names.

OpenCL has no query for an architecture, and pyopencl does not wrap Intel's extension for it.
"""

from __future__ import annotations

import re

_VENDORS = {"NVIDIA": r"NVIDIA", "AMD": r"Advanced Micro Devices|\bAMD\b", "Intel": r"Intel"}

# Only those are listed whose shapes or rates differ from their vendor's default. AMD's own driver
# names a device by its instruction set, as in "gfx942:sramecc+:xnack-".
_ARCHITECTURES = {
    "NVIDIA": {
        "GP100": r"\bG?P100\b",
        "GV100": r"\bG?V100S?\b|TITAN V\b",
        "GA100": r"\bA(100|800|30)X?\b",
        "GH100": r"\bG?H[128]00\b",
        "GB100": r"\bG?B[12]00\b",
    },
    "AMD": {
        "CDNA1": r"^gfx908",
        "CDNA2": r"^gfx90a",
        "CDNA3": r"^gfx94\d",
        "CDNA4": r"^gfx95\d",
        "RDNA": r"^gfx1(0\d|1\d|20)\d",
    },
    "Intel": {
        "Xe-HPC": r"Data Center GPU Max",
        "Xe2": r"Arc\S* (Pro )?(B\d+|1\d0V)\b",
    },
}


def identify(vendor: str, name: str) -> tuple[str, str]:
    """The vendor and the architecture, from a driver's strings. Either is "" if it is not known.

    >>> identify("Advanced Micro Devices, Inc.", "gfx942:sramecc+:xnack-")
    ('AMD', 'CDNA3')
    """
    maker = _first_match(_VENDORS, vendor)
    return maker, _first_match(_ARCHITECTURES.get(maker, {}), name)


def _first_match(patterns: dict[str, str], text: str) -> str:
    return next((key for key, x in patterns.items() if re.search(x, text, re.IGNORECASE)), "")


def pinning_of(platform: str, index: int) -> str:
    """Equal for two devices only if memory pinned for one serves the other at full speed.

    NVIDIA's driver pins for all its contexts. No other is known to.
    """
    return "NVIDIA" if "NVIDIA" in platform else f"device {index}"
