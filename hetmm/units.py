"""Numbers with their units, as people read and write them."""

import re

_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def seconds(value: float) -> str:
    if value < 0.9995e-3:
        return f"{value * 1e6:.3g} µs"
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.2f} s"


def flops(count: float) -> str:
    for unit in ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PFLOP"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_teraflops(flops: float, seconds: float) -> str:
    rate = flops / seconds / 1e12
    return f"{rate:.3f}" if rate < 1 else f"{rate:.2f}"


def spelled_limit(text: str, name: str = "it") -> int | dict[int, int]:
    """One size for every engine, or a size for each device, as in `0=2GiB,1=512MiB`."""
    if "=" not in text:
        return spelled_size(text, name)
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(index.strip().isdecimal() for index, _, _ in pairs):
        raise ValueError(f"{name} must name devices by index, as in 0=2GiB,1=512MiB, not {text!r}")
    return {int(index): spelled_size(size, name) for index, _, size in pairs}


def spelled_size(text: str, name: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError(f"{name} must be a size such as 500MB or 2GiB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)
