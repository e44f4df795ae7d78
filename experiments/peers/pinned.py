"""What a PyTorch expert writes: threaded copies through pinned buffers, on three streams.

Row panels are copied, uploaded, multiplied and downloaded at once. Everything must fit on the card.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from experiments.peers.sweep import time_at_best
from experiments.stopwatch import Stopwatch, Timing
from hetmm.tuning.benchmark import CheckedProduct

_PARTS = (1, 2, 4, 8, 16)
_LIKELY_PART_BYTES = 4 << 20  # of the largest matrix; it decides only where the sweep starts


def time_pipeline(torch: Any, product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    likeliest = max(x.nbytes for x in (product.a, product.b, product.out)) // _LIKELY_PART_BYTES
    pipeline = _Pipeline(torch, product)
    return time_at_best(product, stopwatch, "parts", _PARTS, likeliest, pipeline.prepare)


@dataclass(frozen=True)
class _Copies:
    """Three tensors for one matrix: the caller's array, a pinned copy and the device's."""

    host: Any
    pinned: Any
    device: Any

    def in_rows(self, parts: int) -> list[_Copies]:
        chunks = (tensor.chunk(parts) for tensor in (self.host, self.pinned, self.device))
        return list(map(_Copies, *chunks))

    def start_upload(self) -> None:
        self.device.copy_(self.pinned.copy_(self.host), non_blocking=True)

    def start_download(self) -> None:
        self.pinned.copy_(self.device, non_blocking=True)

    def deliver(self) -> None:
        self.host.copy_(self.pinned)


class _Pipeline:
    """The buffers of one product. Pinning takes 0.4 s a GiB, so any number of parts uses these.

    A call returns only when all its streams are idle, so the next may overwrite every buffer.
    """

    def __init__(self, torch: Any, product: CheckedProduct) -> None:
        def copies(array: np.ndarray) -> _Copies:
            host = torch.from_numpy(array)
            pinned = torch.empty_like(host, pin_memory=True)
            return _Copies(host, pinned, torch.empty_like(host, device="cuda"))

        self._torch, self._out = torch, product.out
        self._a = None if product.shape.gram else copies(product.a)
        self._b, self._c = copies(product.b), copies(product.out)
        self._up, self._down = torch.cuda.Stream(), torch.cuda.Stream()
        self._compute = torch.cuda.current_stream()
        self._matmul, self._right = torch.matmul, self._b.device
        if product.shape.dtype == "int8":  # cuBLAS's fast int8 kernels need B to lie by columns
            self._matmul = torch._int_mm  # int8 into int32 has no public name
            self._right = torch.empty(product.b.shape[::-1], dtype=torch.int8, device="cuda").T

    def prepare(self, parts: int) -> Callable[[], np.ndarray]:
        """The call to time. Its views are made here, off the clock."""
        a, b_panels = self._a, self._b.in_rows(parts)
        if a is None:
            return lambda: self._gram(b_panels)
        if parts == 1:
            return lambda: self._whole(a)
        a_panels, c_panels = a.in_rows(parts), self._c.in_rows(parts)
        return lambda: self._overlapped(a_panels, b_panels, c_panels)

    def _whole(self, a: _Copies) -> np.ndarray:
        """One part leaves the device nothing to overlap, so it pays for no change of stream."""
        self._b.start_upload()
        a.start_upload()
        self._arrange_b()
        self._matmul(a.device, self._right, out=self._c.device)
        return self._fetch()

    def _overlapped(
        self, a_panels: list[_Copies], b_panels: list[_Copies], c_panels: list[_Copies]
    ) -> np.ndarray:
        torch, arrivals = self._torch, []
        with torch.cuda.stream(self._up):
            for b in b_panels:
                b.start_upload()
        self._arrange_b()
        for a, c in zip(a_panels, c_panels, strict=True):
            self._upload(a)
            self._matmul(a.device, self._right, out=c.device)
            self._down.wait_stream(self._compute)
            with torch.cuda.stream(self._down):
                c.start_download()
            arrivals.append(self._down.record_event())
        for arrival, c in zip(arrivals, c_panels, strict=True):
            arrival.synchronize()
            c.deliver()
        return self._out

    def _gram(self, panels: list[_Copies]) -> np.ndarray:
        """Xᵀ X is the sum over X's row panels, so each goes up once. Beta = 0 reads no old sum."""
        for index, x in enumerate(panels):
            self._upload(x)
            self._c.device.addmm_(x.device.T, x.device, beta=1 if index else 0)
        return self._fetch()

    def _arrange_b(self) -> None:
        """Transpose it on the device, if the product needs that, once it has all arrived."""
        if self._right is not self._b.device:
            self._compute.wait_stream(self._up)
            self._right.copy_(self._b.device)

    def _upload(self, panel: _Copies) -> None:
        """Start it, and hold later kernels until it and all before it have arrived."""
        with self._torch.cuda.stream(self._up):
            panel.start_upload()
        self._compute.wait_stream(self._up)

    def _fetch(self) -> np.ndarray:
        self._c.start_download()
        self._compute.synchronize()
        self._c.deliver()
        return self._out
