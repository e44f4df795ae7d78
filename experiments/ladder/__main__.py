"""Time every rung on the same inputs, check each answer, and write data, a table and a plot.

The default n is no power of two, so that cache conflicts do not make the first rung look worse than
it is. That is too small to keep a GPU busy, so BLAS and the device rungs run at a second size too.

A YAML file may give any flag that takes a value, with underscores for dashes. Flags override it.

    python -m experiments.ladder
    python -m experiments.ladder --routines ikj tiled --size 2000 --block-size 64 128 256
    python -m experiments.ladder --config experiments/ladder/example.yaml
    python -m experiments.ladder --replot
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hetmm
from experiments.command import Parser
from experiments.ladder import results
from experiments.ladder.climb import Climb
from experiments.ladder.rungs import RUNGS, Settings
from experiments.records import IMAGES, RESULTS, Record
from hetmm.tuning import plots
from hetmm.tuning.flags import positive_number, whole_number

_GPU_SIZE = 4096  # a CPU's OpenCL driver would take minutes for each of the simple kernels


def main(argv: Sequence[str]) -> int:
    """Returns 1 if a rung failed or was wrong, or if none could run."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.config:
        try:
            argv = [*_flags_in(arguments.config), *argv]
        except (OSError, ValueError) as error:
            parser.error(f"{arguments.config}: {error}")
        arguments = parser.parse_args(argv)

    if not arguments.replot:
        command = parser.command(argv)
        record = Record.collect(arguments.json, command, _climb(arguments).rows())
    elif arguments.json.exists():
        record = Record.read(arguments.json)
    else:
        parser.error(f"there is no {arguments.json} to plot")

    table = results.tabulate(record)
    print(f"\n{table}")
    arguments.json.with_suffix(".md").write_text(table, encoding="utf-8")
    if arguments.plot and record.where():
        plots.save(results.draw(record), arguments.image)
    return 0 if record.all_right and record.where() else 1


def _climb(arguments: argparse.Namespace) -> Climb:
    on_gpu = any(x.index == arguments.device and x.kind != "cpu" for x in hetmm.devices())
    usual_size = _GPU_SIZE if on_gpu else 0
    return Climb(
        routines=arguments.routines,
        device=arguments.device,
        size=arguments.size,
        device_size=usual_size if arguments.device_size is None else arguments.device_size,
        knobs={"block_size": arguments.block_size, "work_group": arguments.work_group},
        dtype=arguments.dtype,
        repeats=arguments.repeats,
    )


def _flags_in(path: Path) -> list[str]:
    """A YAML file's settings as flags, so that one parser checks both.

    Values are taken as typed, since loading them would make 010 eight, and the name `no` False.
    """
    import yaml

    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error

    def is_blank(node: Any) -> bool:
        return node is None or node.tag.endswith(":null") or not node.value

    if is_blank(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must map the names of flags to their values")
    settings: dict[str, list[str]] = {}
    for key, value in root.value:
        flag, line = f"--{key.value}".replace("_", "-"), key.start_mark.line + 1
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise ValueError(f"line {line} must give a flag one value, or a list of values")
        if flag in settings:
            raise ValueError(f"line {line} gives {key.value} a second time")
        settings[flag] = [os.path.expanduser(x.value) for x in items if not is_blank(x)]
    return [word for flag, values in settings.items() if values for word in (flag, *values)]


def _parser() -> Parser:
    parser = Parser("experiments.ladder", __doc__)

    def add(flag: str, metavar: str, default: object, meaning: str, **more: Any) -> None:
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        text = meaning if default is None else f"{meaning} (default: {shown})"
        parser.add_argument(flag, metavar=metavar, default=default, help=text, **more)

    second_size = f"for BLAS and the device, too; 0 for none (default: {_GPU_SIZE} on a GPU)"
    edges: dict[str, Any] = {"type": positive_number, "nargs": "+"}
    add("--config", "YAML", None, "read settings from this file", type=Path)
    add("--routines", "RUNG", list(RUNGS), "the rungs to time", nargs="+", choices=RUNGS)
    add("--device", "INDEX", 0, "an OpenCL device, from `hetmm probe`", type=whole_number)
    add("--size", "N", 1000, "for every rung", type=positive_number)
    add("--device-size", "N", None, second_size, type=whole_number)
    add("--block-size", "EDGE", [64, Settings.block_size], "of the CPU's tiles", **edges)
    add("--work-group", "EDGE", [8, Settings.work_group, 32], "of the device's groups", **edges)
    add("--dtype", "TYPE", "float32", "float32 or float64", choices=("float32", "float64"))
    add("--repeats", "COUNT", 3, "timed runs", type=positive_number)
    parser.add_output("--json", RESULTS / "ladder.json", "FILE", "the data, with a table beside it")
    parser.add_output("--image", IMAGES / "ladder.png", "PNG", "the plot")
    parser.add_argument("--no-plot", dest="plot", action="store_false", help="only measure")
    parser.add_argument("--replot", action="store_true", help="measure nothing: read the JSON")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
