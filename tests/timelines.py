"""Reads a trace file back."""

import json
from collections import defaultdict


def tracks(path):
    """`{(process name, thread name, thread id): [(start, stop, label), ...]}`, in microseconds."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {
        (event["name"], event["pid"], event["tid"]): event["args"]["name"]
        for event in events
        if event["ph"] == "M"
    }
    found = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            pid, tid = event["pid"], event["tid"]
            track = names["process_name", pid, 0], names["thread_name", pid, tid], tid
            found[track].append((event["ts"], event["ts"] + event["dur"], event["name"]))
    return dict(found)


def intervals(path, process, *threads):
    return sorted(
        interval
        for (name, thread, _), track in tracks(path).items()
        if name == process and thread in threads
        for interval in track
    )
