"""An experiment's command line: its parser, and the command as its results record it."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Sequence


class Parser(argparse.ArgumentParser):
    """For `python -m MODULE`. Its help is the module's docstring, laid out as written."""

    def __init__(self, module: str, docstring: str | None) -> None:
        super().__init__(
            prog=f"python -m {module}",
            description=docstring,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def command(self, argv: Sequence[str]) -> str:
        return shlex.join([*self.prog.split(), *argv])
