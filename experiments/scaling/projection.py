"""Projects a float32 product onto up to 64 nodes, from the cost model. Nothing here is measured.

    python -m experiments.scaling.projection

The steps are those that `hetmm.mpi` would take, with one rank on each node. A step lasts as long
as its multiply or the arrival of the next step's blocks, whichever is longer.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import mpi4py
import numpy as np

import hetmm
from experiments import records
from experiments.command import Parser
from experiments.records import IMAGES
from experiments.scaling import figures
from hetmm.planning import planner
from hetmm.planning.shapes import Problem, Side
from hetmm.tuning import plots

_NODES = (1, 2, 4, 8, 16, 32, 64)
_FLOAT32 = np.dtype("float32")


@dataclass(frozen=True)
class Cluster:
    node: hetmm.Scheduler
    network_bytes_per_second: float
    """Into each node, with no latency and no contention."""

    def pipelined(self, n: int, down: int, across: int) -> float:
        """The seconds that `summa` takes on a grid, or `matmul` if `across` is 1."""
        mpi4py.rc.initialize = False
        from hetmm.mpi import distribution, steps

        block = distribution.Holding(n // down, n // across, _FLOAT32)
        spread = distribution.Spread.of([block] * (down * across), across, "A")
        multiplies, arrivals = [], []
        for step in steps.cut(distribution.Distribution(spread, spread), 0):
            depth, width = len(step.inner), len(step.columns)
            seconds = self._multiply(block.rows, width, depth, kept=step.columns.start > 0)
            multiplies.append(seconds + self._adding(block.rows * width * (step.inner.start > 0)))
            arrivals.append(self._arrival(depth * (width * (down > 1) + block.rows * (across > 1))))
        return arrivals[0] + sum(map(max, multiplies, [*arrivals[1:], 0.0]))

    def blocking(self, n: int, nodes: int) -> float:
        edge = n // nodes
        multiplies = sum(self._multiply(edge, edge, n, kept=turn > 0) for turn in range(nodes))
        return multiplies + self._arrival(n * (n - edge))

    def _multiply(self, m: int, n: int, k: int, kept: bool) -> float:
        problem = Problem(m, n, k, left=Side(kept=kept))
        return planner.plan(self.node.plan(m, n, k).machine, problem).predicted_seconds

    def _adding(self, entries: int) -> float:
        """The model has no beta, so adding to C is charged as one more copy, not overlapped."""
        host = self.node.plan(1, 1, 1).machine.host
        return entries * _FLOAT32.itemsize / host.packing_bytes_per_second

    def _arrival(self, entries: int) -> float:
        return entries * _FLOAT32.itemsize / self.network_bytes_per_second


def main() -> None:
    parser = Parser("experiments.scaling.projection", __doc__)
    parser.add_argument("--size", type=int, default=131072)
    parser.add_argument("--profile", default="nvidia-h200")
    parser.add_argument("--gigabits", type=float, default=100, help="the network, into each node")
    parser.add_output("--image", IMAGES / "scaling-projection.png", "PNG", "the plot")
    arguments = parser.parse_args()
    n = arguments.size
    cluster = Cluster(hetmm.Scheduler(profile=arguments.profile), arguments.gigabits * 1e9 / 8)

    def square(nodes: int) -> tuple[int, int]:
        across = 2 ** (int(math.log2(nodes)) // 2)
        return nodes // across, across

    seconds = {
        "blocking Allgatherv": [cluster.blocking(n, nodes) for nodes in _NODES],
        "hetmm.mpi.matmul": [cluster.pipelined(n, nodes, 1) for nodes in _NODES],
        "hetmm.mpi.summa": [cluster.pipelined(n, *square(nodes)) for nodes in _NODES],
    }
    columns = ([f"{time:.1f} s" for time in times] for times in seconds.values())
    print(records.markdown(["Nodes", *seconds], zip(_NODES, *columns, strict=True), text=0))
    caption = f"n = {n}, float32, one {arguments.profile} a node, {arguments.gigabits:g} Gb/s"
    figure = figures.projection(_NODES, seconds, caption)
    plots.save(figure, arguments.image)


if __name__ == "__main__":
    main()
