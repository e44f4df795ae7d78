"""A scheduler's options, checked once."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import numpy as np

from hetmm.planning.machine import SMALLEST_MEMORY_BYTES
from hetmm.profiles import files
from hetmm.profiles.schema import Profile
from hetmm.units import spelled_limit, spelled_size

PRECISIONS = ("highest", "high")


def whole_number(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, (bool, np.bool_)) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def precision(value: Any, name: str = "precision") -> str:
    if not (isinstance(value, str) and value in PRECISIONS):
        raise ValueError(f"{name} must be 'highest' or 'high', not {value!r}")
    return value


def _flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _threshold(value: Any, name: str) -> int | None:
    return None if value is None else whole_number(value, name, int(name == "recursion_point"))


def _winograd(value: Any, name: str) -> int | str:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"{name} must be a number of levels or 'auto', not {value!r}")
    return value if isinstance(value, str) else whole_number(value, name)


def _devices(value: Any, name: str) -> tuple[int, ...] | None:
    if value is None:
        text = os.environ.get("HETMM_DEVICES")
        if text is None:
            return None
        words = [] if text.strip() in ("", "none") else [x.strip() for x in text.split(",")]
        if not all(word.isdecimal() for word in words):
            raise ValueError(f"HETMM_DEVICES must be indices such as 0,1, or none, not {text!r}")
        return tuple(map(int, words))
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of indices into hetmm.devices(), not {value!r}")
    return tuple(whole_number(index, "a device's index") for index in value)


def _memory_limit(value: Any, name: str) -> int | dict[int, int] | None:
    def size(limit: Any) -> int:
        limit = spelled_size(limit, name) if isinstance(limit, str) else limit
        limit = int(limit) if isinstance(limit, float) and limit.is_integer() else limit
        return whole_number(limit, f"{name}, in bytes,", SMALLEST_MEMORY_BYTES)

    value = spelled_limit(value, name) if isinstance(value, str) else value
    if isinstance(value, Mapping):
        return {whole_number(index, f"a key of {name}"): size(x) for index, x in value.items()}
    return None if value is None else size(value)


def _profile(value: Any, name: str) -> Profile | None:
    if value is None or isinstance(value, Profile):
        return value
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a name or a path, not {value!r}")
    return files.find(value)


def _progress(value: Any, name: str) -> Any:
    if not (callable(value) or isinstance(value, bool)):
        raise TypeError(f"{name} must be True, False or a callable, not {value!r}")
    return value


def _trace(value: Any, name: str) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, not {value!r}")
    path = Path(value).absolute()
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not (path.parent.is_dir() and writable):
        raise ValueError(f"{name}: cannot write a file at {value}")
    return path


@dataclass(frozen=True)
class Options:
    """Each field names the function that checks and converts what was given for it."""

    devices: Annotated[tuple[int, ...] | None, _devices]
    use_cpu: Annotated[bool, _flag]
    memory_limit: Annotated[int | Mapping[int, int] | None, _memory_limit]
    k0: Annotated[int | None, _threshold]
    k1: Annotated[int | None, _threshold]
    recursion_point: Annotated[int | None, _threshold]
    precision: Annotated[str, precision]
    tensor_cores: Annotated[bool, _flag]
    winograd: Annotated[int | str, _winograd]
    deterministic: Annotated[bool, _flag]
    profile: Annotated[Profile | None, _profile]
    progress: Annotated[bool | Callable[[int, int], object], _progress]
    trace: Annotated[Path | None, _trace]

    @classmethod
    def checked(cls, **given: Any) -> Options:
        return cls(**{name: _CHECKS[name](value, name) for name, value in given.items()})

    def given(self, threshold: str) -> int | None:
        """`k0`, `k1` or `recursion_point`: the option, or else the named profile's."""
        option = getattr(self, threshold)
        return getattr(self.profile, threshold, None) if option is None else option

    def limit_for(self, index: int) -> int | None:
        limit = self.memory_limit
        return limit.get(index) if isinstance(limit, Mapping) else limit


_CHECKS = {
    name: get_args(hint)[1] for name, hint in get_type_hints(Options, include_extras=True).items()
}
