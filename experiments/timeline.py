"""Draw one call from a trace that `Scheduler(trace=...)` wrote, and say when each link was idle.

hetmm bench --trace trace.json
python -m experiments.timeline trace.json --image timeline.png
"""

from __future__ import annotations

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.command import Parser
from experiments.records import IMAGES
from hetmm.engines.protocol import ACTIVITIES, DOWNLOAD, UPLOAD
from hetmm.tuning import plots

Span = tuple[float, float]
"""A start and a duration, in milliseconds."""

_CALLS_PROCESS = 0
_COLOURS = dict(
    zip(
        ACTIVITIES,
        (plots.ORANGE, plots.SKY, plots.PURPLE, plots.GREEN, plots.BLUE, plots.RED),
        strict=True,
    )
)


@dataclass(frozen=True)
class Call:
    label: str
    milliseconds: float
    lanes: dict[tuple[str, str], list[Span]]
    """By engine and activity, in the order of the pipeline."""


def read_call(path: Path, index: int) -> Call:
    events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    engines = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    calls: list[list[dict[str, Any]]] = []
    for span in (event for event in events if event["ph"] == "X"):
        if span["pid"] == _CALLS_PROCESS:  # the file has each call, and then its work
            calls.append([])
        calls[-1].append(span)
    if not -len(calls) <= index < len(calls):
        raise ValueError(f"there is no call {index} among its {len(calls)}")
    call, *work = calls[index]
    lanes = defaultdict(list)
    for span in sorted(work, key=lambda span: (span["pid"], ACTIVITIES.index(span["name"]))):
        start, duration = (span["ts"] - call["ts"]) / 1e3, span["dur"] / 1e3
        lanes[engines[span["pid"]], span["name"]].append((start, duration))
    return Call(call["name"], call["dur"] / 1e3, dict(lanes))


def busy_milliseconds(spans: Iterable[Span]) -> float:
    """The time that any span covers."""
    total, reached = 0.0, -math.inf
    for start, duration in sorted(spans):
        total += max(0.0, start + duration - max(start, reached))
        reached = max(reached, start + duration)
    return total


def account(call: Call, engine: str) -> dict[str, float]:
    """The call's milliseconds, by what this device's link was doing. They add up to the call's."""
    up, down = (call.lanes.get((engine, activity), []) for activity in (UPLOAD, DOWNLOAD))
    first, uploading = min(up)[0], busy_milliseconds(up)
    last_up, last = (max(map(sum, spans)) for spans in (up, up + down))
    downloading = busy_milliseconds([(first, last_up - first), *down]) - (last_up - first)
    return {
        "before the first upload": first,
        "uploading": uploading,
        "between uploads": last_up - first - uploading,
        "downloading after the last upload": downloading,
        "idle between those downloads": last - last_up - downloading,
        "after the last transfer": call.milliseconds - last,
    }


def draw(call: Call) -> Any:
    engines = list(dict.fromkeys(engine for engine, _ in call.lanes))
    figure, (panel,) = plots.figure(
        f"{call.label} in {call.milliseconds:.3g} ms, host to host",
        f"Measured on {' + '.join(engines)}. On the right, the part of the call that each is busy.",
        inches=(10, 1.5 + 0.32 * len(call.lanes)),
    )
    labels, shares = [], []
    for lane, ((engine, activity), spans) in enumerate(call.lanes.items()):
        style = {"facecolor": _COLOURS[activity], "edgecolor": "white", "linewidth": 0.3}
        panel.broken_barh(spans, (lane - 0.38, 0.76), **style)
        labels.append(f"{engine}: {activity}" if len(engines) > 1 else activity)
        shares.append(f"{busy_milliseconds(spans) / call.milliseconds:.0%}")
    panel.set(xlim=(0, call.milliseconds), xlabel="ms")
    panel.set_yticks(range(len(labels)), labels)
    panel.secondary_yaxis("right").set_ticks(range(len(shares)), shares)
    panel.grid(False, axis="y")
    panel.invert_yaxis()
    return figure


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.timeline", __doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--call", type=int, default=-1, help="its index (default: -1, the last)")
    parser.add_output("--image", IMAGES / "timeline.png", "PNG", "the plot")
    arguments = parser.parse_args(argv)
    try:
        call = read_call(arguments.trace, arguments.call)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot draw {arguments.trace}: {error}")
    plots.save(draw(call), arguments.image)
    for engine in (engine for engine, activity in call.lanes if activity == UPLOAD):
        print(engine, *(f"{x:8.2f} ms {y}" for y, x in account(call, engine).items()), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
