"""What an OpenCL engine keeps from call to call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pyopencl as cl

from hetmm.engines.opencl.cache import PanelCache
from hetmm.engines.opencl.links import Link
from hetmm.engines.opencl.memory import Pool


@dataclass(frozen=True)
class Rig:
    link: Link
    prepare: cl.CommandQueue
    multiply: Sequence[cl.CommandQueue]
    """Tiles take turns on these, so that one's first work-groups fill in behind another's last."""
    pool: Pool
    cache: PanelCache
    flushes_subnormals: bool

    @property
    def queues(self) -> tuple[cl.CommandQueue, ...]:
        return self.link.up, self.prepare, *self.multiply, self.link.down
