"""An experiment's command line: its parser, and the command as its results record it."""

from __future__ import annotations

import argparse
import compileall
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DRAFTS = ROOT / "build"
"""Stands for the repository's root, in the paths of results that are not to be published."""


def compile_as_installed() -> None:
    """As pip does. Under PYTHONDONTWRITEBYTECODE, each new process would compile hetmm again."""
    compileall.compile_dir(ROOT / "hetmm", quiet=2)


class Parser(argparse.ArgumentParser):
    """For `python -m MODULE`. Its help is the module's docstring, laid out as written."""

    def __init__(self, module: str, docstring: str | None) -> None:
        super().__init__(
            prog=f"python -m {module}",
            description=docstring,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._published: dict[str, Path] = {}

    def add_output(self, flag: str, published: Path, metavar: str, meaning: str) -> None:
        """A path that is `published` with --publish, and its like under `DRAFTS` without."""
        if not self._published:
            text = "overwrite the published results and plots, rather than those under build/"
            self.add_argument("--publish", action="store_true", help=text)
        text = f"{meaning} (default: build/{published.relative_to(ROOT)})"
        action = self.add_argument(flag, type=Path, metavar=metavar, help=text)
        self._published[action.dest] = published

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments = super().parse_args(args, namespace)
        for name, path in self._published.items():
            if getattr(arguments, name) is None:
                draft = DRAFTS / path.relative_to(ROOT)
                setattr(arguments, name, path if arguments.publish else draft)
        return arguments

    def command(self, argv: Sequence[str]) -> str:
        return shlex.join([*self.prog.split(), *argv])
