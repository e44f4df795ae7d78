"""The graph of a product.

A chunk of C is a chain of tasks along k, each adding one product to the last one's sum, so partial
products never pile up. Where C has too few chunks to occupy a cluster, each gets several chains.
A *round* is one link of every chain.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from hetmm.dask import operands, pacing, worker
from hetmm.operands.arguments import check_shapes, result_dtype

FEWEST_CHAINS = 16


def matmul(a: Any, b: Any, **scheduler_options: Any) -> da.Array:
    """`a @ b` by the rules of `numpy.matmul`, as a lazy dask array.

    The result is chunked as the rows of `a` and the columns of `b` are. Each worker process makes
    one `hetmm.Scheduler(**scheduler_options)`, which its threads share.

        c = hetmm.dask.matmul(da.from_zarr("a.zarr"), da.from_zarr("b.zarr"), precision="high")
        c.to_zarr("c.zarr")
    """
    recipe = worker.Recipe.checked(scheduler_options)
    a, b = operands.lazy(a), operands.lazy(b)
    if any(map(math.isnan, (*a.shape, *b.shape))):
        raise ValueError("the sizes of some chunks are unknown: call compute_chunk_sizes() first")
    check_shapes(a.shape, b.shape, out=None)
    a, b = operands.without_empty_chunks(a), operands.without_empty_chunks(b)
    c = _of_matrices(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None], recipe)
    if a.ndim == 1:
        c = c[..., 0, :]
    return c[..., 0] if b.ndim == 1 else c


def _of_matrices(a: da.Array, b: da.Array, recipe: worker.Recipe) -> da.Array:
    dtype, stack = result_dtype(a.dtype, b.dtype, out=None), range(max(a.ndim, b.ndim) - 2)
    a_axes, b_axes = (*stack, "m", "k")[-a.ndim :], (*stack, "k", "n")[-b.ndim :]
    cuts, (a, b) = da.unify_chunks(a, a_axes, b, b_axes, warn=False)
    chunks = tuple(cuts[axis] for axis in (*stack, "m", "n"))
    places = list(np.ndindex(*map(len, chunks)))
    depth = a.numblocks[-1]
    chains = min(depth, math.ceil(FEWEST_CHAINS / len(places)))

    name = f"hetmm-matmul-{tokenize(a, b, recipe.token)}"
    tasks: pacing.Graph = {}
    rounds: list[list[Hashable]] = [[] for _ in range(math.ceil(depth / chains))]
    for *item, i, j in places:
        ends: dict[int, TaskRef] = {}
        for l in range(depth):
            key, chain = (f"sum-{name}", *item, i, j, l), l % chains
            factors = _chunk(a, *item, i, l), _chunk(b, *item, l, j)
            tasks[key] = Task(key, worker.add_product, recipe, dtype, *factors, ends.get(chain))
            ends[chain] = TaskRef(key)
            rounds[l // chains].append(key)
        key = (name, *item, i, j)
        tasks[key] = Task(key, worker.finish, dtype, *ends.values())

    inputs = HighLevelGraph.merge(a.dask, b.dask)
    if a.shape[-1] > max(a.shape[-2], b.shape[-1]):
        tasks = pacing.paced(tasks, rounds, inputs, name)
    graph = HighLevelGraph(
        {**inputs.layers, name: tasks}, {**inputs.dependencies, name: set(inputs.layers)}
    )
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _chunk(array: da.Array, *place: int) -> TaskRef:
    """The chunk at a place in the broadcast stack."""
    indices = zip(place[-array.ndim :], array.numblocks, strict=True)
    return TaskRef((array.name, *(index if count > 1 else 0 for index, count in indices)))
