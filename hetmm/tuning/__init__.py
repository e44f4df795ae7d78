"""Measuring: `tune`, and what commands and benchmarks share. Every command imports this."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import hetmm
from hetmm.errors import DeviceError, EngineFault, warn_caller

if TYPE_CHECKING:
    from hetmm.profiles.schema import Device, Profile

_HOST_SHARE = 0.15
_SEARCH_SHARE = 0.55


def tune(
    name: str, devices: Sequence[Device], seconds: float, announce: Callable[[str], None]
) -> Profile:
    """Measure for about `seconds`. A device that fails is left out, with a warning."""
    from hetmm.profiles.schema import Profile
    from hetmm.tuning import device as device_tuning
    from hetmm.tuning import host as host_tuning
    from hetmm.tuning import pipeline

    announce("BLAS and the host's memory")
    host = host_tuning.measure(seconds * _HOST_SHARE)
    fitted = []
    distinct = list({(device.name, device.address): device for device in devices}.values())
    for device in distinct:
        try:
            search_seconds = seconds * _SEARCH_SHARE / len(distinct)
            profile = device_tuning.measure(device, search_seconds, announce)
            announce(f"{device.name}: fitting the cost model")
            fitted.append(pipeline.fit(host, device, profile))
        except (EngineFault, DeviceError) as fault:
            warn_caller(f"{device.name} is left out: {fault}")
    provenance = f"Measured by `hetmm tune` {hetmm.__version__} on {datetime.date.today()}."
    return Profile(name, provenance, fitted[0][0] if fitted else host, tuple(x for _, x in fitted))
