"""What a call did, counted as it ran."""

from __future__ import annotations

from dataclasses import dataclass

from hetmm.engines import meter
from hetmm.engines.meter import Meter


@dataclass(frozen=True)
class EngineReport:
    name: str
    kind: str
    """`"blas"` or `"opencl"`."""
    kernel: str
    """The kernel that ran. If the guard sent blocks to a second, both, joined by `+`."""
    flops: int
    launches: int = 0
    """Multiply kernels; BLAS has none."""
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    peak_bytes: int = 0
    packing_seconds: float = 0.0
    """The host's copying, in both directions. The three times overlap one another."""
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0

    @classmethod
    def _read(cls, counted: Meter) -> EngineReport:
        seconds = counted.seconds
        return cls(
            counted.name,
            counted.kind,
            "blas" if counted.kind == "blas" else "+".join(sorted(counted.launches, reverse=True)),
            counted.flops,
            counted.launches.total(),
            counted.bytes_to_device,
            counted.bytes_from_device,
            counted.peak_bytes,
            seconds[meter.PACK] + seconds[meter.UNPACK],
            seconds[meter.UPLOAD] + seconds[meter.DOWNLOAD],
            seconds[meter.PREPARE] + seconds[meter.MULTIPLY],
        )


@dataclass(frozen=True)
class Report:
    seconds: float
    engines: tuple[EngineReport, ...]
    """Those that were given work."""
