"""Timings as they come in, the ratios between them, and both as a table and as JSON."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table

from experiments import machine
from experiments.peers.cases import Case
from experiments.stopwatch import Timing
from hetmm import units
from hetmm.tuning.benchmark import Shape
from hetmm.tuning.output import table


class Results:
    """Prints each timing when it is added, and rewrites the JSON file, so a crash loses little."""

    def __init__(self, cases: Sequence[Case], command: str, path: Path | None) -> None:
        self._cases = cases
        self._command = command
        self._path = path
        self._ours: dict[str, Timing] = {}
        self._peers: dict[Shape, dict[str, Timing]] = defaultdict(dict)
        self._save()

    def add_case(self, name: str, timing: Timing) -> None:
        self._ours[name] = timing
        self._announce(f"hetmm {name}", timing)

    def add_peer(self, name: str, timing: Timing) -> None:
        self._peers[timing.shape][name] = timing
        self._announce(name, timing)

    def best_peer(self, case: Case) -> tuple[str, Timing] | None:
        peers = [peer for peer in self._peers_of(case).items() if peer[1].status == "ok"]
        return min(peers, key=lambda peer: peer[1].seconds, default=None)

    def hetmm_was_right(self) -> bool:
        return all(timing.status in ("ok", "missing") for timing in self._ours.values())

    def table(self) -> Table:
        figures = ("time", "TFLOP/s", "error")
        result = table(
            "case",
            "kernel",
            *figures,
            "link",
            "copying",
            "against",
            *figures,
            "ratio",
            text=("case", "kernel", "against"),
        )
        for case in self._cases:
            ours = self._ours[case.name]
            kernels = ", ".join(dict.fromkeys(ours.details.get("kernels", ())))
            limits = map(ours.details.get, ("link_seconds", "copying_seconds"))
            cells = [case.name, kernels, *_figures(ours)]
            cells += (units.seconds(x) if x else "" for x in limits)
            if comparison := self._comparison(case):
                name, baseline, ratio = comparison
                cells += [name, *_figures(baseline), f"{ratio:.2f}"]
            result.add_row(*cells)
        return result

    def _comparison(self, case: Case) -> tuple[str, Timing, float] | None:
        """What the case is held against, and the ratio of their rates, if both were right."""
        if case.against in self._ours:
            name, baseline = case.against, self._ours[case.against]
        elif best := self.best_peer(case):
            name, baseline = best
        else:
            return None
        ours = self._ours[case.name]
        if ours.status != "ok" or baseline.status != "ok":
            return None
        return name, baseline, ours.teraflops / baseline.teraflops

    def _peers_of(self, case: Case) -> dict[str, Timing]:
        timings = self._peers[case.shape]
        return {name: timing for name, timing in timings.items() if case.is_compared_with(name)}

    def _announce(self, name: str, timing: Timing) -> None:
        print(f"  {name:<20}{timing}", flush=True)
        self._save()

    def _save(self) -> None:
        if self._path is None:
            return
        record = {
            "command": self._command,
            "hardware": machine.hardware(),
            "versions": machine.versions(),
            "cases": [self._as_json(case) for case in self._cases if case.name in self._ours],
        }
        self._path.write_text(json.dumps(record, indent=1) + "\n")

    def _as_json(self, case: Case) -> dict[str, Any]:
        baseline, _, ratio = self._comparison(case) or (None, None, None)
        return {
            **asdict(case),
            "baseline": baseline,
            "ratio": ratio,
            "hetmm": self._ours[case.name].as_json(),
            "peers": {name: timing.as_json() for name, timing in self._peers_of(case).items()},
        }


def _figures(timing: Timing) -> tuple[str, str, str]:
    if timing.status != "ok":
        return timing.status, "", ""
    rate = units.format_teraflops(timing.shape.flops, timing.seconds)
    return units.seconds(timing.seconds), rate, f"{timing.error:.1e}"
