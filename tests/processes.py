"""Runs scripts in new interpreters. They start at once, so that several can overlap."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hetmm

ROOT = Path(hetmm.__file__).parent.parent
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
"""With which a process in any folder finds this hetmm, and all that it needs."""
PATIENCE_SECONDS = 240

_PRELUDE = """
import sys
import numpy as np
import hetmm

ONES = np.ones((300, 300), "float32")

def pocl():
    return next(d.index for d in hetmm.devices() if d.platform == "Portable Computing Language")

def launches(scheduler):
    '''Multiply, check the answer, and count the kernels that ran.'''
    assert (scheduler.matmul(ONES, 2 * ONES) == 600).all()
    return sum(engine.launches for engine in scheduler.report.engines)
"""


class Script:
    def __init__(self, code, *, root=ROOT, **variables):
        """It imports hetmm from `root`. A variable that is None is unset."""
        environment = {**os.environ, **variables}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            cwd=root,
            stderr=subprocess.PIPE,
            text=True,
        )

    def ending(self):
        """Its exit status, and what it wrote to standard error."""
        try:
            _, errors = self._process.communicate(timeout=PATIENCE_SECONDS)
        finally:
            self._process.kill()
        return self._process.returncode, errors

    def assert_succeeds(self):
        status, errors = self.ending()
        assert status == 0, errors
        assert "Traceback" not in errors
