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
from hetmm.engines.opencl.feeder import Feeder
from hetmm.engines.opencl.links import MappedLink, StagedLink, profiled_queue
from hetmm.engines.opencl.memory import Pool
from hetmm.engines.opencl.rig import Rig
from hetmm.engines.opencl.toolkit import Toolkit, Tools
from hetmm.engines.protocol import Feed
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
        self._toolkit: Toolkit | None = None
        self._rig: Rig | None = None

    def warm(self, dtype: np.dtype, kernel: str, warn: Callable[[str], None]) -> str:
        with events.faults():
            self._rig = self._rig or self._new_rig()
            return self._tools(dtype, kernel, warn).fast.name

    def run(self, feed: Feed) -> None:
        with events.faults():
            tools = self._tools(feed.product.dtype, feed.blocking.kernel, feed.warn)
            # After an error its buffers and events may be in any state, so only success keeps it.
            rig, self._rig = self._rig or self._new_rig(), None
            drain = Drain(feed, rig.link, self._crew)
            feeder, failed = Feeder(feed, rig, tools, drain), True
            try:
                rig.cache.drop()
                rig.pool.begin(feed.blocking.memory_bytes)
                rig.cache.shrink()
                feed.meter.held(rig.pool.taken_bytes)
                self._pump(feeder, drain, rig)
                self._rig, failed = rig, False
            finally:
                feeder.give_back()
                rig.cache.drop(everything=failed)
                rig.pool.trim(everything=failed)

    def tidy(self) -> None:
        if self._rig:
            self._rig.cache.drop()
            self._rig.pool.trim(everything=True)

    def close(self) -> None:
        self._drainer.close()
        self._toolkit = self._rig = None

    def _pump(self, feeder: Feeder, drain: Drain, rig: Rig) -> None:
        """If the feeder fails, the drain still commits the tiles that were finished."""
        drained = self._drainer.submit(drain.run)
        try:
            feeder.run()
        finally:
            drain.inbox.put(None)
            try:
                drained.result()  # its error is the cause, if both halves stopped
            finally:
                del drained  # or that error's traceback would form a cycle
                for queue in rig.queues:
                    with contextlib.suppress(cl.Error):
                        queue.finish()

    def _tools(self, dtype: np.dtype, kernel: str, warn: Callable[[str], None]) -> Tools:
        if self._toolkit is None:
            self._toolkit = Toolkit(profiled_queue(discovery.context(self._device)), self._profile)
        return self._toolkit.tools(dtype, kernel, warn)

    def _new_rig(self) -> Rig:
        device, context = self._device, discovery.context(self._device)
        link = (MappedLink if device.shares_host_memory else StagedLink)(context, self._crew)
        pool, prepare = Pool(context), profiled_queue(context)
        multiply = [profiled_queue(context) for _ in range(_MULTIPLY_QUEUES)]
        return Rig(link, prepare, multiply, pool, PanelCache(pool), device.flushes_subnormals)


def pinned_array(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """None if the driver will not pin that much."""
    try:
        return pinned.empty(discovery.context(device), shape, dtype)
    except cl.Error:
        return None
