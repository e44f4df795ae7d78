"""From the files in ``opencl_kernels`` to entry points that can be launched."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import pyopencl as cl
from pyopencl._cl import _Program

from hetmm import resources
from hetmm.engines.opencl import driver_caches
from hetmm.host.threads import uninterrupted

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_COMMENT_LINE = re.compile(r"^ *//.*$", re.MULTILINE)

# Marks the instructions that the driver would refuse until the PTX is retargeted to sm_90a.
_SM_90A_ONLY = "//sm_90a "


def source_of(files: Sequence[str], macros: Mapping[str, object]) -> str:
    defines = (f"#define {name} {value}\n" for name, value in macros.items())
    return "".join((*defines, *map(_read, files)))


def for_sm_90a(ptx: str) -> str:
    """No build option selects sm_90a, but the driver's "binary" is PTX, which can be edited."""
    return re.sub(r"\.target sm_90\b", ".target sm_90a", ptx.replace(_SM_90A_ONLY, ""))


def load_program(
    context: cl.Context, files: Sequence[str], macros: Mapping[str, object]
) -> cl.Program:
    """Built once for each context."""
    source = source_of(files, macros)
    # A program refers to its context, so a cache kept anywhere else would keep contexts alive.
    built: dict[str, cl.Program] = vars(context).setdefault("hetmm_programs", {})
    if source not in built:
        built[source] = driver_caches.built(context, source, partial(_compile, context, source))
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
        self.kernel = uninterrupted(_kernel, program, name, argument_types)
        device = self.kernel.context.devices[0]
        limit = self.kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        self.group_size = group_size or min(256, limit, device.max_work_item_sizes[0])


class Launch:
    """An entry point with its arguments, over at least `items` work-items in whole groups."""

    def __init__(
        self, entry: EntryPoint, items: int, *arguments: Any, offset: tuple[int] | None = None
    ) -> None:
        """With no arguments, it keeps those of the entry point's last launch."""
        self._entry, self._arguments, self._offset = entry, arguments, offset
        self._sizes = (items + -items % entry.group_size,), (entry.group_size,)

    def __call__(self, queue: cl.CommandQueue, after: Sequence[cl.Event]) -> cl.Event:
        kernel = self._entry.kernel
        if self._arguments:
            kernel.set_args(*self._arguments)
        return cl.enqueue_nd_range_kernel(queue, kernel, *self._sizes, self._offset, wait_for=after)


def _kernel(program: cl.Program, name: str, types: Sequence[type | None]) -> cl.Kernel:
    """pyopencl generates Python for each kernel, and can swallow a Ctrl-C as it does."""
    with driver_caches.without_pyopencls():
        kernel = cl.Kernel(program, name)
        if types:
            kernel.set_scalar_arg_dtypes(types)
    return kernel


def _read(file: str) -> str:
    """The text of `file` with its includes expanded, since drivers differ on include paths."""
    return _INCLUDE.sub(lambda match: _read(match[1]), _text_of(file))


@cache
def _text_of(file: str) -> str:
    """Comment lines are blanked, which leaves only ASCII for the driver's compiler."""
    text = (resources.folder("opencl_kernels") / file).read_text(encoding="utf-8")
    return _COMMENT_LINE.sub("", text)


def _compile(context: cl.Context, source: str, binary: bytes | None) -> cl.Program:
    if binary:
        return _built(_Program(context, context.devices, [binary]))
    program = _built(_Program(context, source))
    if _SM_90A_ONLY not in source:
        return program
    ptx, devices = for_sm_90a(program.binaries[0].decode()), context.devices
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
