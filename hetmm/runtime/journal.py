"""What one public call did, over all the jobs that it took."""

from __future__ import annotations

from hetmm.engines.meter import Meter


class Journal:
    def __init__(self, tracing: bool) -> None:
        self.meters: dict[str, Meter] = {}
        self.warnings: list[str] = []
        self._tracing = tracing

    def meter(self, engine: str, kind: str) -> Meter:
        if engine not in self.meters:
            self.meters[engine] = Meter(engine, kind, intervals=[] if self._tracing else None)
        return self.meters[engine]
