"""PyTorch's factorizations as an expert calls them on host arrays.

The matrix crosses in parts through one pinned buffer, so that the host's copying overlaps the link.
A result goes, in whichever order it lies on the card, to an array whose pages are already mapped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hetmm.tuning.operations import CheckedOperation

_PART_BYTES, _MOST_PARTS = 4 << 20, 16


def find() -> Peer | None:
    try:
        import torch
    except ImportError:
        return None
    return Peer(torch) if torch.cuda.is_available() else None


class Peer:
    def __init__(self, torch: Any) -> None:
        torch.backends.cuda.preferred_linalg_library("cusolver")
        self._torch, self._pinned = torch, torch.empty(0, dtype=torch.uint8)

    def function_for(self, operation: CheckedOperation) -> Callable[..., Any]:
        torch, hosts = self._torch, dict[int, Any]()
        torch.cuda.empty_cache()
        if len(self._pinned) < (size_bytes := operation.arguments[0].nbytes):
            self._pinned = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)

        def delivered(place: int, result: Any) -> np.ndarray:
            result = result.resolve_conj()
            lines = result if result.is_contiguous() else result.mT.contiguous()
            if place not in hosts:
                hosts[place] = torch.zeros(lines.shape, dtype=lines.dtype)
            self._download(lines, hosts[place])
            return hosts[place].numpy() if lines is result else hosts[place].numpy().T

        def function(*arrays: np.ndarray) -> Any:
            result = operation.function_of(torch.linalg)(*map(self._uploaded, arrays))
            if isinstance(result, tuple):
                return tuple(delivered(place, each) for place, each in enumerate(result))
            return delivered(0, result)

        return function

    def _uploaded(self, array: np.ndarray) -> Any:
        host = self._torch.from_numpy(array)
        device = self._torch.empty_like(host, device="cuda")
        for of_host, pinned, of_device in self._parts(host, device):
            of_device.copy_(pinned.copy_(of_host), non_blocking=True)
        self._torch.cuda.synchronize()
        return device

    def _download(self, device: Any, host: Any) -> None:
        parts, events = self._parts(host, device), []
        for _, pinned, of_device in parts:
            pinned.copy_(of_device, non_blocking=True)
            events.append(self._torch.cuda.current_stream().record_event())
        for (of_host, pinned, _), event in zip(parts, events, strict=True):
            event.synchronize()
            of_host.copy_(pinned)

    def _parts(self, host: Any, device: Any) -> list[tuple[Any, ...]]:
        count = min(_MOST_PARTS, max(1, host.nbytes // _PART_BYTES))
        pinned = self._pinned[: host.nbytes].view(host.dtype).view(host.shape)
        return list(zip(*(x.chunk(count) for x in (host, pinned, device)), strict=True))
