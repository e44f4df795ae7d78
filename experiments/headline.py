"""Plot square float32 products from the peer benchmark's results, against the hardware's limit.

python -m experiments.headline [RESULTS.json] [--profile NAME] [--image FILE]
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.command import Parser
from experiments.records import IMAGES, RESULTS
from hetmm.profiles import files
from hetmm.profiles.schema import Profile
from hetmm.tuning import plots

_PROFILE = "nvidia-h200"  # the kind of machine that the results are from
_PEER_COLOURS = {
    "PyTorch pinned": plots.SKY,
    "cuBLASXt": plots.GREEN,
    "CuPy": plots.ORANGE,
    "PyTorch": plots.RED,
    "NumPy": plots.PURPLE,
}


def floor_seconds(profile: Profile, n: int) -> float:
    """The longest of the kernel's time, the upload's, and the host's for copying A, B and C."""
    assert profile.host is not None, f"{profile.name} does not describe a host"
    device, matrix_bytes = profile.devices[0], 4 * n * n
    exact = [x for x in device.kernels if (x.dtype, x.precision) == ("float32", "highest")]
    kernel = 2 * n**3 / max(x.rates[-1].flops_per_second for x in exact)
    copying = 3 * matrix_bytes / profile.host.packing_bytes_per_second
    return max(kernel, 2 * matrix_bytes / device.link.upload_bytes_per_second, copying)


def draw(record: dict[str, Any], profile: Profile) -> Any:
    squares = {x["shape"]["n"]: x for x in record["cases"] if x["name"].startswith("square-")}
    sizes, hardware = sorted(squares), record["hardware"]
    figure, (panel,) = plots.figure(
        "float32 matrix product, NumPy arrays in and out",
        f"{hardware['devices'][0]['name']} and {hardware['cores']} cores; warm, with transfers",
        inches=(7.5, 4.2),
    )
    limits = [2e-12 * n**3 / floor_seconds(profile, n) for n in sizes]
    panel.plot(sizes, limits, "--", color=plots.GREY, label="limit of kernel, link and host copy")
    ours = [squares[n]["hetmm"]["teraflops"] for n in sizes]
    panel.plot(sizes, ours, "o-", color=plots.BLUE, linewidth=2.5, label="hetmm")
    for n, rate in zip(sizes, ours, strict=True):
        if ratio := squares[n]["ratio"]:
            place = {"xytext": (6, -11), "textcoords": "offset points", "color": plots.BLUE}
            panel.annotate(f"{ratio:.1f}×", (n, rate), **place)
    for name, colour in _PEER_COLOURS.items():
        rates = {n: squares[n]["peers"].get(name, {}).get("teraflops") for n in sizes}
        if timed := [n for n in sizes if rates[n]]:
            panel.plot(timed, [rates[n] for n in timed], "o-", color=colour, label=name)
    plots.size_axis(panel, sizes)
    panel.set(ylabel="TFLOP/s (labels: times the best peer)", xlim=(None, 1.3 * sizes[-1]))
    plots.log_scale(panel.yaxis)
    panel.set_ylim(top=4 * max(limits))  # room for the legend
    panel.legend(loc="upper left", ncols=2, fontsize="small")
    return figure


def main(argv: Sequence[str]) -> None:
    parser = Parser("experiments.headline", __doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS / "peers.json")
    parser.add_argument("--profile", default=_PROFILE, help="gives the hardware's limit")
    parser.add_output("--image", IMAGES / "peers.png", "FILE", "the plot")
    arguments = parser.parse_args(argv)
    record = json.loads(arguments.results.read_text(encoding="utf-8"))
    plots.save(draw(record, files.find(arguments.profile)), arguments.image)


if __name__ == "__main__":
    main(sys.argv[1:])
