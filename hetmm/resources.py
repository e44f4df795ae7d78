"""Finds the data folders that ship with the package."""

from importlib import resources
from pathlib import Path


def folder(name: str) -> Path:
    """The folder `name`: inside the package once installed, beside it in a checkout."""
    package = Path(str(resources.files("hetmm")))
    return package / name if (package / name).is_dir() else package.parent / name
