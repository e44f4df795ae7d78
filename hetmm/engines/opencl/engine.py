"""One device as an engine: an MM queue whose two halves run on two threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
import pyopencl as cl

from hetmm.device import Device
from hetmm.engines.opencl import discovery, events, pinned
from hetmm.engines.opencl.cache import PanelCache
from hetmm.engines.opencl.drain import Drain
from hetmm.engines.opencl.feeder import Feeder, Rig
from hetmm.engines.opencl.links import MappedLink, StagedLink, profiled_queue
from hetmm.engines.opencl.memory import Pool
from hetmm.engines.opencl.toolkit import Toolkit
from hetmm.engines.protocol import Feed
from hetmm.errors import EngineFault
from hetmm.host.crew import Crew
from hetmm.host.threads import Team
from hetmm.planning.profiles import DeviceProfile

_MULTIPLY_QUEUES = 2


class OpenCLEngine:
    """The device is not touched until the first `warm` or `run`."""

    kind = "opencl"

    def __init__(self, name: str, device: Device, profile: DeviceProfile, crew: Crew) -> None:
        self.name = name
        self._device, self._profile, self._crew = device, profile, crew
        self._drainer = Team(1, "hetmm-drain")
        self._started: tuple[Rig, Toolkit] | None = None

    def warm(self, dtype: np.dtype, kernel: str, warn: Callable[[str], None]) -> str:
        with events.faults():
            return self._start()[1].tools(dtype, kernel, warn).fast.name

    def run(self, feed: Feed) -> None:
        with events.faults():
            rig, toolkit = self._start()
            tools = toolkit.tools(feed.product.dtype, feed.blocking.kernel, feed.warn)
            rig.cache.drop()
            rig.pool.begin(feed.blocking.memory_bytes)
            rig.cache.shrink()
            feed.meter.held(rig.pool.taken_bytes)
            drain = Drain(feed, rig.link, self._crew)
            feeder = Feeder(feed, rig, tools, drain)
            try:
                self._pump(feeder, drain, rig)
            except (cl.Error, EngineFault):
                self._started = None  # its buffers and events may be in any state
                raise
            finally:
                if self._started:
                    feeder.give_back()
                    rig.cache.drop()
                    rig.pool.trim()

    def tidy(self) -> None:
        if self._started:
            self._started[0].cache.drop()
            self._started[0].pool.trim(everything=True)

    def close(self) -> None:
        self._drainer.close()
        self._started = None

    def _pump(self, feeder: Feeder, drain: Drain, rig: Rig) -> None:
        """If the feeder fails, the drain still commits the tiles that were finished."""
        drained = self._drainer.submit(drain.run)
        try:
            feeder.run()
        finally:
            drain.inbox.put(None)
            error = drained.exception()
            for queue in rig.queues:
                with contextlib.suppress(cl.Error):
                    queue.finish()
            if error:  # it is the cause, if both halves stopped
                raise error

    def _start(self) -> tuple[Rig, Toolkit]:
        if self._started is None:
            device, context = self._device, discovery.context(self._device)
            link = (MappedLink if device.shares_host_memory else StagedLink)(context, self._crew)
            pool, prepare = Pool(context), profiled_queue(context)
            multiply = [profiled_queue(context) for _ in range(_MULTIPLY_QUEUES)]
            rig = Rig(link, prepare, multiply, pool, PanelCache(pool), device.flushes_subnormals)
            self._started = rig, Toolkit(prepare, self._profile)
        return self._started


def pinned_array(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """None if the driver will not pin that much."""
    try:
        return pinned.empty(discovery.context(device), shape, dtype)
    except cl.Error:
        return None
