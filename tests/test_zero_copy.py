"""Where a device shares the host's memory, mapping its buffers copies nothing."""

from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl.kernels.multiply import Kernel
from hetmm.engines.opencl.memory import Slot


def on_the_host(buffer):
    return bool(buffer.flags & cl.mem_flags.ALLOC_HOST_PTR)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_mapped_buffers_lie_on_the_host_and_panels_do_not(pocl_pair, monkeypatch, dtype):
    mapped, panels, map_buffer, multiply = [], [], cl.enqueue_map_buffer, Kernel.multiply

    def seen_mapping(queue, buffer, *arguments, **options):
        mapped.append(on_the_host(buffer))
        return map_buffer(queue, buffer, *arguments, **options)

    def seen_multiplying(kernel, left, right, *arguments, **options):
        panels.extend(on_the_host(panel.buffer) for panel in (left, right))
        return multiply(kernel, left, right, *arguments, **options)

    monkeypatch.setattr(cl, "enqueue_map_buffer", seen_mapping)
    monkeypatch.setattr(Kernel, "multiply", seen_multiplying)
    a, b = whole_numbers((150, 70), dtype), whole_numbers((70, 90), dtype, seed=1)
    with hetmm.Scheduler(pocl_pair[:1], use_cpu=False) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
        assert launches(scheduler)
    assert set(mapped) == {True}
    assert set(panels) == {False}


def test_a_discrete_cards_buffers_lie_on_the_card(monkeypatch):
    monkeypatch.setattr(cl, "Buffer", lambda context, flags, size: SimpleNamespace(flags=flags))
    slot = Slot("upload", 4096)
    slot.allocate(SimpleNamespace(devices=[SimpleNamespace(host_unified_memory=0)]))
    assert not on_the_host(slot.buffer)
