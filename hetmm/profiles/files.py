"""Reads and writes profiles as versioned JSON, and knows where they are kept."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import re
import typing
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetmm import resources
from hetmm.profiles.kernels import KERNELS, USES
from hetmm.profiles.schema import FORMAT_VERSION, Profile, Rate

_UNSTORED = "estimated"
_MAY_BE_ZERO = ("k0", "k1", "parameters")
_CHOICES = {
    "kind": ("gpu", "cpu", "accelerator"),
    "kernels.name": tuple(KERNELS),
    "dtype": tuple(dict.fromkeys(dtype for dtype, _ in USES.values())),
    "precision": ("highest", "high"),
}


def user_folder() -> Path:
    import platformdirs

    return platformdirs.user_config_path("hetmm") / "profiles"


def find(name: str | os.PathLike[str]) -> Profile:
    """The profile at a path, or of a name: the user's own before a shipped one."""
    folders = (user_folder(), resources.folder("device_profiles"))
    for path in (Path(name), *(folder / f"{os.fspath(name)}.json" for folder in folders)):
        if path.is_file():
            return load(path)
    known = sorted({path.stem for folder in folders for path in folder.glob("*.json")})
    raise ValueError(
        f"profile {os.fspath(name)!r} is neither a file nor one of: {', '.join(known)}"
    )


def users_own() -> list[Profile]:
    """The user's profiles, newest first. One that cannot be read is skipped with a warning."""
    found = []
    for path in sorted(user_folder().glob("*.json"), key=lambda path: -path.lstat().st_mtime):
        try:
            found.append(load(path))
        except ValueError as error:
            warnings.warn(f"{error}. Ignoring it; `hetmm tune` writes a new one.", stacklevel=2)
    return found


@functools.cache
def shipped() -> tuple[Profile, ...]:
    """The fastest host first. Virtual machines give unlike processors one name, and to overrate
    BLAS is the safer error: the product then runs as NumPy would have run it.
    """
    profiles = map(load, sorted(resources.folder("device_profiles").glob("*.json")))
    return tuple(
        sorted(profiles, key=lambda x: -x.host.float32_blas[-1].flops_per_second if x.host else 0)
    )


def load(path: Path) -> Profile:
    """Raises ValueError, naming the file and the field at fault."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        _expect(isinstance(fields, dict), "the top level", "an object", fields)
        version = _decode(int, fields.pop("format_version", None), "format_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"format_version is {version}, but this hetmm reads up to {FORMAT_VERSION}: "
                "upgrade hetmm"
            )
        return typing.cast(Profile, _decode(Profile, fields, ""))
    except (OSError, ValueError) as error:
        raise ValueError(f"profile {path}: {error}") from None


def save(profile: Profile, path: Path) -> None:
    """Write by atomic rename, so that a failure leaves an older file as it was."""
    fields = dataclasses.asdict(
        profile, dict_factory=lambda pairs: {key: x for key, x in pairs if key != _UNSTORED}
    )
    text = json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Check a JSON value against a type hint, and build it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in arguments:
        return None if value is None else _decode(arguments[0], value, where)
    if dataclasses.is_dataclass(kind):
        return _decode_record(kind, value, where)
    if origin is tuple:
        _expect(isinstance(value, list), where, "a list", value)
        items = tuple(_decode(arguments[0], x, f"{where}[{i}]") for i, x in enumerate(value))
        if arguments[0] is Rate:
            sizes = [rate.size for rate in items]
            _expect(bool(sizes) and sizes == sorted(set(sizes)), where, "of rising sizes", sizes)
        return items
    if origin is Mapping:
        _expect(isinstance(value, dict), where, "an object", value)
        return {key: _decode(arguments[1], x, f"{where}.{key}") for key, x in value.items()}
    if kind in (int, float):
        least = 0 if set(where.split(".")) & set(_MAY_BE_ZERO) else math.ulp(0)
        wanted = "a positive whole number" if kind is int else "a positive number"
        _expect(type(value) in (int, kind) and least <= value < math.inf, where, wanted, value)
        return kind(value)
    _expect(type(value) is kind, where, "true or false" if kind is bool else "text", value)
    path = re.sub(r"\[\d+\]", "", where)
    choices = next((each for end, each in _CHOICES.items() if path.endswith(f".{end}")), None)
    _expect(choices is None or value in choices, where, f"one of {choices}", value)
    return value


def _decode_record(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, dict), where, "an object", value)
    prefix, hints = f"{where}." if where else "", _hints(kind)
    for name in value.keys() - (hints.keys() - {_UNSTORED}):
        raise ValueError(f"{prefix}{name} is not a known field")
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in value:
            raise ValueError(f"{prefix}{field.name} is missing")
    return kind(**{name: _decode(hints[name], x, prefix + name) for name, x in value.items()})


_hints = functools.cache(typing.get_type_hints)


def _expect(holds: bool, where: str, wanted: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{where} must be {wanted}, not {json.dumps(value)[:40]}")
