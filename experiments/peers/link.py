"""What a product's data alone takes, with no arithmetic: on the link, and in the host's memory."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

import hetmm
from hetmm.engines.opencl import discovery
from hetmm.host import processor
from hetmm.host.copier import Helpers
from hetmm.planning.cost import UPLOAD_RING_BYTES

_CHUNK_BYTES = 32 << 20


def link_seconds(device: hetmm.Device, up_bytes: int, down_bytes: int, repeats: int) -> float:
    """A and B go up while C comes down: pinned, in large chunks, on a queue for each direction."""
    context = discovery.context(device)
    up, down = cl.CommandQueue(context), cl.CommandQueue(context)
    target, source = (cl.Buffer(context, cl.mem_flags.READ_WRITE, _CHUNK_BYTES) for _ in range(2))
    with hetmm.Scheduler([device.index]) as scheduler:
        sent, received = hetmm.empty((2, _CHUNK_BYTES), "uint8", scheduler=scheduler)
    runs = []
    for _ in range(1 + repeats):
        start, events = time.perf_counter(), []  # pyopencl awaits a copy whose event is dropped
        for done in range(0, max(up_bytes, down_bytes), _CHUNK_BYTES):
            if done < up_bytes:
                chunk = sent[: up_bytes - done]
                events.append(cl.enqueue_copy(up, target, chunk, is_blocking=False))
            if done < down_bytes:
                chunk = received[: down_bytes - done]
                events.append(cl.enqueue_copy(down, chunk, source, is_blocking=False))
            up.flush()
            down.flush()
        cl.wait_for_events(events)
        runs.append(time.perf_counter() - start)
    return statistics.median(runs[1:])


def copying_seconds(operands: Sequence[np.ndarray], out: np.ndarray, repeats: int) -> float:
    """All the cores copy dense operands into a ring of chunks, and fill `out` from that ring."""
    ring = np.ones((UPLOAD_RING_BYTES // _CHUNK_BYTES, 1, 1, _CHUNK_BYTES), np.uint8)
    copies: list[tuple[np.ndarray, np.ndarray]] = []
    for array in *operands, out:
        line = array.reshape(1, 1, -1).view(np.uint8)
        for start in range(0, line.size, _CHUNK_BYTES):
            own = line[..., start : start + _CHUNK_BYTES]
            staged = ring[len(copies) % len(ring), ..., : own.size]
            copies.append((own, staged) if array is out else (staged, own))
    helpers, runs = Helpers(processor.cores(), engines=1), []
    channel = helpers.channels(0)[0]
    try:
        for _ in range(1 + repeats):
            began = time.perf_counter()
            for target, source in copies:
                channel.start_copy(target, source)
            channel.settle()
            runs.append(time.perf_counter() - began)
    finally:
        channel.settle(skip=True)
        helpers.close()
    return statistics.median(runs[1:])
