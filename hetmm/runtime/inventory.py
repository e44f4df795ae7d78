"""Joins options, devices and profiles into the `Machine` that the planner works from."""

from __future__ import annotations

import functools
import timeit
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hetmm.engines import hardware
from hetmm.errors import warn_caller
from hetmm.host import cblas, processor
from hetmm.planning.machine import (
    BLAS_SCRATCH_BYTES,
    THRESHOLDS,
    WINOGRAD_SCRATCH_BYTES,
    Accelerator,
    Machine,
    usable_bytes,
)
from hetmm.profiles import files, lookup
from hetmm.profiles.architectures import pinning_of
from hetmm.profiles.kernels import PORTABLE
from hetmm.profiles.rates import is_plainly_wrong, scaled
from hetmm.profiles.schema import Device, DeviceProfile, HostProfile, Profile, rate_at
from hetmm.runtime.options import Options

_TIMED_SIZE = 512  # enough for all of BLAS's threads, and over in a millisecond or two


@dataclass(frozen=True)
class Allotment:
    """One process's part of a machine that several share."""

    processes: int
    cores: int
    devices: tuple[int, ...]
    engines: Mapping[int, int]
    """By device index: the engines, of all the processes, that divide its memory."""


class Inventory:
    """Each part is worked out on first use. Only `devices` and `machine` start OpenCL."""

    def __init__(self, options: Options, allotment: Allotment | None = None) -> None:
        self._options, self.allotment = options, allotment

    @functools.cached_property
    def host_only(self) -> Machine:
        options, named = self._options, self._options.profile
        profiles = (*self._trusted, *files.shipped())
        cores, threads = processor.cores(), processor.blas_threads()
        if self.allotment:
            cores, threads = self.allotment.cores, min(threads, self.allotment.cores)
        host, source = lookup.host_profile(
            profiles, processor.name(), cores, threads, processor.vector_bytes()
        )
        if named and named.host:
            host, source = replace(named.host, cores=min(named.host.cores, cores)), named.name
        host = host if options.deterministic else _verified(host)
        pinning = named or next((each for each in self._trusted if each.name == source), None)
        rules: dict[str, Any] = {
            name: getattr(pinning, name, None) if given is None else given
            for name in THRESHOLDS
            for given in [getattr(options, name)]
        }
        limit = options.memory_limit if isinstance(options.memory_limit, int) else None
        most = WINOGRAD_SCRATCH_BYTES if options.winograd else BLAS_SCRATCH_BYTES
        rules |= {"use_cpu": options.use_cpu, "winograd": options.winograd}
        rules["blas_accumulates"] = cblas.available()
        return Machine(source, host, (), min(limit or most, most), **rules)

    @property
    def listed(self) -> bool:
        """Whether `devices` would answer at once."""
        return "devices" in vars(self) or (self.allotment or self._options).devices == ()

    @functools.cached_property
    def devices(self) -> dict[str, Device]:
        """The chosen devices, by the names of their engines."""
        indices = (self.allotment or self._options).devices
        if indices == () or hardware.forked:
            return {}
        present = hardware.devices()
        if indices is None:
            chosen = [device for device in present if device.kind != "cpu" and not device.simulated]
        elif max(indices) < len(present):
            chosen = [present[index] for index in indices]
        else:
            listed = ", ".join(f"{device.index} is {device.name}" for device in present)
            raise ValueError(
                f"there is no device {max(indices)}: {listed or hardware.why_no_devices()}"
            )
        limits = self._options.memory_limit
        if isinstance(limits, dict) and (absent := [x for x in limits if x >= len(present)]):
            warn_caller(f"memory_limit names device {absent[0]}, which is not here", UserWarning)
        return dict(zip(_distinct([device.name for device in chosen]), chosen, strict=True))

    @functools.cached_property
    def machine(self) -> Machine:
        """With the devices that are really there."""
        accelerators, sources = [], [self.host_only.profile_name]
        own = Counter(device.index for device in self.devices.values())
        uses = self.allotment.engines if self.allotment else own
        for name, device in self.devices.items():
            profile, source = lookup.device_profile(device, self._trusted, files.shipped())
            profile = lookup.taken_as_measured(profile) if self._options.deterministic else profile
            share = replace(profile, memory_bytes=profile.memory_bytes // uses[device.index])
            accelerators.append(self._accelerator(name, share, device.index, device.platform))
            sources.append(source)
        name = " + ".join(dict.fromkeys(sources))
        return replace(self.host_only, profile_name=name, accelerators=tuple(accelerators))

    @functools.cached_property
    def described(self) -> Machine | None:
        """As a named profile has it, whether or not that hardware is here."""
        named, indices = self._options.profile, self._options.devices
        if named is None or indices is not None:
            return None
        listed = [(i, device) for i, device in enumerate(named.devices) if device.kind != "cpu"]
        names = _distinct([device.name for _, device in listed])
        engines = tuple(
            self._accelerator(name, device, index, platform=device.name)
            for name, (index, device) in zip(names, listed, strict=True)
        )
        host = named.host or self.host_only.host
        return replace(self.host_only, profile_name=named.name, host=host, accelerators=engines)

    @functools.cached_property
    def _trusted(self) -> Sequence[Profile]:
        return [self._options.profile] if self._options.profile else files.users_own()

    def _accelerator(
        self, name: str, profile: DeviceProfile, index: int, platform: str
    ) -> Accelerator:
        memory_bytes = usable_bytes(profile, self._options.limit_for(index))
        pinning = "" if profile.shares_host_memory else pinning_of(platform, index)
        engine = Accelerator(name, profile, memory_bytes, pinning)
        return engine if self._options.tensor_cores else engine.with_kernels(PORTABLE)


def _verified(host: HostProfile) -> HostProfile:
    """The profile itself, unless its rates are unlikely for this processor, and prove wrong."""
    cores, threads = processor.cores(), processor.blas_threads()
    likely = lookup.host_profile((), "", cores, threads, processor.vector_bytes())[0]
    for dtype in "float32", "float64":
        given, expected = (getattr(x, f"{dtype}_blas") for x in (host, likely))
        rate = rate_at(given, _TIMED_SIZE)
        is_doubtful = is_plainly_wrong(rate / rate_at(expected, _TIMED_SIZE))
        if is_doubtful and is_plainly_wrong(factor := _timed_rate(dtype) / rate):
            host = replace(host, **{f"{dtype}_blas": scaled(given, factor)})  # type: ignore[arg-type]
    return host


def _timed_rate(dtype: str) -> float:
    """The product is called from this file, so `accelerate` knows it for hetmm's own."""
    a, b = np.ones((2, _TIMED_SIZE, _TIMED_SIZE), dtype)
    return 2 * _TIMED_SIZE**3 / min(timeit.repeat(lambda: a @ b, number=1))


def _distinct(names: Sequence[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"
