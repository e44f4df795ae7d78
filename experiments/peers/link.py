"""The link's own time for a product: A and B go up while C comes down, with no arithmetic."""

from __future__ import annotations

import statistics
import time

import pyopencl as cl

import hetmm
from hetmm.engines.opencl import discovery

_CHUNK_BYTES = 32 << 20


def link_seconds(device: hetmm.Device, up_bytes: int, down_bytes: int, repeats: int) -> float:
    """From and to pinned memory, in large chunks, on a queue for each direction."""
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
