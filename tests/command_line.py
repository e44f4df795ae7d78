"""Run the `hetmm` command in this process, and keep what it printed."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from hetmm.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    def assert_refused(self, *causes):
        assert self.status != 0
        [line] = self.err.splitlines()
        assert line.startswith("hetmm: error: ")
        for cause in causes:
            assert cause in line


def hetmm_command(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main(line.split())
        except SystemExit as leaving:
            status = leaving.code
    return Outcome(status, out.getvalue(), err.getvalue())
