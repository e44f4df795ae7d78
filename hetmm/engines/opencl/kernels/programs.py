"""From the files in ``opencl_kernels`` to entry points that can be launched."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import pyopencl as cl
from pyopencl._cl import _Program

from hetmm import resources
from hetmm.planning.formats import round_up

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_COMMENT_LINE = re.compile(r"^ *//.*$", re.MULTILINE)

# Marks the instructions that the driver would refuse until the PTX is retargeted to sm_90a.
_SM_90A_ONLY = "//sm_90a "


def load_program(context: cl.Context, file: str, constants: Mapping[str, int]) -> cl.Program:
    """The program in `file`, with `constants` defined as macros. Built once for each context."""
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items()) + _read(file)
    # A program refers to its context, so a cache kept anywhere else would keep contexts alive.
    built: dict[str, cl.Program] = vars(context).setdefault("hetmm_programs", {})
    if source not in built:
        built[source] = _compile(context, source)
    return built[source]


class EntryPoint:
    """One ``__kernel`` function, launched in one dimension. Not to be shared between threads.

    The size of its work-groups is fixed, because some drivers compile again for each new one.
    """

    def __init__(
        self,
        program: cl.Program,
        name: str,
        argument_types: Sequence[type | None],
        group_size: int | None = None,
    ) -> None:
        """`argument_types` has None for a buffer. Leave out `group_size` if any will do."""
        self._kernel = cl.Kernel(program, name)
        self._kernel.set_scalar_arg_dtypes(argument_types)
        self.group_size = group_size or min(256, self._largest_group())

    def __call__(
        self, queue: cl.CommandQueue, items: int, after: Sequence[cl.Event], *arguments: Any
    ) -> cl.Event:
        """Enqueue at least `items` work-items, in whole groups."""
        size = self.group_size
        return self._kernel(queue, (round_up(items, size),), (size,), *arguments, wait_for=after)

    def _largest_group(self) -> int:
        device = self._kernel.context.devices[0]
        limit = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        return min(limit, device.max_work_item_sizes[0])


@cache
def _read(file: str) -> str:
    """The text of `file` with its includes expanded, since drivers differ on include paths.

    Comment lines are blanked, which leaves only ASCII for the driver's compiler.
    """
    text = (resources.folder("opencl_kernels") / file).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _read(match[1]), _COMMENT_LINE.sub("", text))


def _compile(context: cl.Context, source: str) -> cl.Program:
    program = _built(_Program(context, source))
    if _SM_90A_ONLY not in source:
        return program
    # No build option selects sm_90a, but the driver's "binary" is PTX text, which can be edited.
    ptx = program.binaries[0].decode().replace(_SM_90A_ONLY, "")
    ptx = re.sub(r"\.target sm_90\b", ".target sm_90a", ptx)
    devices = context.devices
    return _built(_Program(context, devices, [ptx.encode()] * len(devices)))


def _built(program: _Program) -> cl.Program:
    """Builds beneath `cl.Program.build`, to do without its cache and its warnings.

    The cache can raise after a good build. The warning is of any build log, and NVIDIA's driver
    writes one even when all is well.
    """
    options = f"-w {os.environ.get('PYOPENCL_BUILD_OPTIONS', '')}".strip().encode()
    try:
        program._build(options=options, devices=None)
    except cl.Error:
        program.build(options)  # fails again, with the log in its message
    return cl.Program(program)
