"""The `hetmm` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`, whose docstring is
its help. It reports a failure by raising; `main` turns that into one line and an exit status.
`run` may return a function, which is then called with none of that around it.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import hetmm
from hetmm.tuning.flags import add_scheduler_flags

_COMMANDS = "run", "probe", "plan", "multiply", "bench", "tune", "sweep"
EXPECTED_ERRORS = (ValueError, TypeError, OSError, MemoryError, hetmm.DeviceError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    runs_program = words[:1] == ["run"]  # which starts sooner without the other commands' imports
    if isinstance(sys.stdout, io.TextIOWrapper) and not runs_program:
        sys.stdout.reconfigure(errors="replace")  # not every encoding has × and a plan's tree
    parser = _parser(["run"] if runs_program else _COMMANDS)
    arguments = parser.parse_args(
        _command("run").separated(words, parser) if runs_program else words
    )
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            sequel = _command(arguments.command).run(arguments)
    except KeyboardInterrupt:
        _complain("interrupted")
        return 128 + signal.SIGINT
    except argparse.ArgumentError as error:
        _complain(f"error: {error} (see `hetmm {arguments.command} --help`)")
        return 2
    except BrokenPipeError:
        # The reader has left. Without this, Python fails again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except EXPECTED_ERRORS as error:
        _complain(f"error: {describe(error)}")
        return 1
    if sequel:
        sequel()
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"error: {message} (see `{self.prog} --help`)")
        sys.exit(2)


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"hetmm.cli.{name}")


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="hetmm", description="Multiply matrices on every engine in the box.")
    parser.add_argument("--version", action="version", version=f"hetmm {hetmm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = _command(name)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        add_scheduler_flags(command)
    return parser


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _complain(message: str) -> None:
    print("hetmm:", " ".join(message.splitlines()), file=sys.stderr)
