"""Keeps the making of a product's inputs in step with their use.

Dask gives an idle thread any task that is ready. Along a long k it would load chunk after chunk
that no chain has reached, and hold each for the chains that come later. So the tasks that make a
round's inputs are replaced by copies, which wait until the round before the last has ended.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.base import clone_key
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

Graph = dict[Hashable, GraphNode]

_ROUNDS_AHEAD = 2

_IMPURE = re.compile(r"-[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
"""The random UUID by which `dask.delayed` names a call that is not declared pure."""

_GENERATORS = np.random.BitGenerator, np.random.Generator, np.random.RandomState


def paced(
    tasks: Graph, rounds: Sequence[Sequence[Hashable]], inputs: HighLevelGraph, name: str
) -> Graph:
    """`tasks` with paced copies of what they need from `inputs`. `rounds` lists keys of `tasks`."""
    makers = _copyable(inputs)
    graph: Graph = {}
    copies: dict[Hashable, Hashable] = {}
    for index, keys in enumerate(rounds):
        needed = _take(makers, (key for user in keys for key in tasks[user].dependencies))
        if index < _ROUNDS_AHEAD or not needed:
            continue
        signal = _add_signal(graph, (f"signal-{name}", index), rounds[index - _ROUNDS_AHEAD])
        copies |= {key: clone_key(key, name) for key in needed}
        for key, task in needed.items():
            copy = task.substitute(copies, key=copies[key])
            if needed.keys().isdisjoint(task.dependencies):
                copy = Task(copies[key], _first, copy, signal)
            graph[copies[key]] = copy
    return graph | {key: task.substitute(copies) for key, task in tasks.items()}


def _copyable(inputs: HighLevelGraph) -> Graph:
    """The tasks for which a copy under another key can stand."""
    nodes = convert_legacy_graph(inputs.to_dict())
    annotated = {key for layer in inputs.layers.values() if layer.annotations for key in layer}
    # The cluster knows a shuffle's barrier by its key, and so too the tasks that follow it.
    barriers = {
        key for key, node in nodes.items() if type(node).__module__.startswith("distributed.")
    }
    return {
        key: node
        for key, node in nodes.items()
        if not (isinstance(node, DataNode) or key in annotated or key in barriers)
        and barriers.isdisjoint(node.dependencies)
        and not _may_vary(key, node)
    }


def _may_vary(key: Hashable, node: GraphNode) -> bool:
    """Whether a copy could give other values than the task, which the graph may also use."""
    arguments = (getattr(x, "value", x) for x in getattr(node, "args", ()))
    return bool(_IMPURE.search(str(key))) or any(isinstance(x, _GENERATORS) for x in arguments)


def _take(graph: Graph, keys: Iterable[Hashable]) -> Graph:
    """Remove from `graph`, and return, what is left in it of these tasks and all that they need."""
    taken, pending = {}, list(keys)
    while pending:
        if (key := pending.pop()) in graph:
            taken[key] = graph.pop(key)
            pending += taken[key].dependencies
    return taken


def _add_signal(graph: Graph, signal: tuple[str, int], keys: Sequence[Hashable]) -> TaskRef:
    """A task that ends after these. Each is noted where it ran, so that no result has to move."""
    notes = [(f"note-{signal[0]}", signal[1], index) for index in range(len(keys))]
    for note, key in zip(notes, keys, strict=True):
        graph[note] = Task(note, _first, None, TaskRef(key))
    graph[signal] = Task(signal, _first, None, *map(TaskRef, notes))
    return TaskRef(signal)


def _first(value: Any, *_: Any) -> Any:
    return value
