"""Makes PoCL pass for an NVIDIA sm_80, with plain C where the tensor cores would be."""

import re
from pathlib import Path

from hetmm.engines.opencl import timers
from hetmm.engines.opencl.kernels import building, programs
from hetmm.profiles.kernels import USES, candidates

CAPABILITY = 80
KERNELS = {use: candidates(CAPABILITY, *kind) for use, kind in USES.items()}

_, *_parts = re.split(r"//// (\S+)\n", Path(__file__).with_suffix(".cl").read_text())
_FILES = dict(zip(_parts[::2], _parts[1::2], strict=True))


def install(monkeypatch):
    """From now on the `mma-*` kernels build on any device, and no timing finds them too slow."""
    text_of = programs._text_of
    monkeypatch.setattr(programs, "_text_of", lambda file: _FILES.get(file) or text_of(file))
    monkeypatch.setattr(building, "capability", lambda device: CAPABILITY)
    trust_the_planner(monkeypatch)


def trust_the_planner(monkeypatch):
    """A planned kernel runs even if it is slower than the next."""
    monkeypatch.setattr(timers, "BRIEF_SECONDS", 0)
