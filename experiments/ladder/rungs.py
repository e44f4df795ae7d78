"""The rungs by name, in order. numba and OpenCL are imported only for a rung that needs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import hetmm
from experiments.stopwatch import Missing

Routine = Callable[[np.ndarray, np.ndarray, np.ndarray], float | None]
"""Overwrites its third argument with the product of the first two, all C-ordered and of one type.

On a device, it returns the seconds that its kernels took.
"""


@dataclass(frozen=True)
class Settings:
    device: int | None = None
    """An index into `hetmm.devices()`. By default the first, which is a GPU if there is one."""
    block_size: int = 256
    """The edge of a tile, for the tiled loops."""
    work_group: int = 16
    """The edge of a work-group, and so of a tile in local memory."""

    def chosen_device(self) -> hetmm.Device:
        devices, index = hetmm.devices(), self.device or 0
        if index >= len(devices):
            raise Missing(f"there is no OpenCL device {index}; `hetmm probe` lists them")
        return devices[index]


@dataclass(frozen=True)
class Rung:
    build: Callable[[Settings], Routine]
    on_device: bool = False
    knob: str | None = None
    """The field of `Settings` that tunes it."""


def _loop(name: str, settings: Settings) -> Routine:
    import numba

    from experiments.ladder import loops

    loop, block = getattr(loops, name), settings.block_size
    if name == "tiled_parallel":
        return lambda a, b, c: loop(a, b, c, block, numba.get_num_threads())
    return partial(loop, block=block) if name == "tiled" else loop


def _blas(settings: Settings) -> Routine:
    def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
        np.matmul(a, b, c)

    return multiply


def _simple_kernel(name: str, settings: Settings) -> Routine:
    from experiments.ladder.launches import SimpleKernel

    return SimpleKernel(settings.chosen_device(), name, settings.work_group)


def _hetmm_kernel(settings: Settings, *, tensor_cores: bool) -> Routine:
    from experiments.ladder.launches import HetmmKernel

    return HetmmKernel(settings.chosen_device(), tensor_cores)


def _pipeline(settings: Settings) -> Routine:
    scheduler = hetmm.Scheduler([settings.chosen_device().index], use_cpu=False)

    def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> float:
        scheduler.matmul(a, b, c)
        return sum(engine.compute_seconds for engine in scheduler.report.engines)

    return multiply


LADDER = {
    "ijk": Rung(partial(_loop, "ijk")),
    "ikj": Rung(partial(_loop, "ikj")),
    "tiled": Rung(partial(_loop, "tiled"), knob="block_size"),
    "ikj-parallel": Rung(partial(_loop, "ikj_parallel")),
    "tiled-parallel": Rung(partial(_loop, "tiled_parallel"), knob="block_size"),
    "blas": Rung(_blas),
    "flat": Rung(partial(_simple_kernel, "flat"), True, "work_group"),
    "strided": Rung(partial(_simple_kernel, "strided"), True, "work_group"),
    "coalesced": Rung(partial(_simple_kernel, "coalesced"), True, "work_group"),
    "local-tiles": Rung(partial(_simple_kernel, "local_tiles"), True, "work_group"),
    "portable": Rung(partial(_hetmm_kernel, tensor_cores=False), True),
    "tensor-cores": Rung(partial(_hetmm_kernel, tensor_cores=True), True),
    "hetmm": Rung(_pipeline, True),
}

RUNGS = tuple(LADDER)


def local_multiply(
    name: str, settings: Settings | None = None
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A rung as a function from two real matrices, of any layout, to their product.

    Raises `Missing` if this machine cannot run the rung.
    """
    if name not in LADDER:
        raise ValueError(f"there is no rung {name!r}; there are {', '.join(RUNGS)}")
    routine = LADDER[name].build(settings or Settings())

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not (a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]):
            raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
        dtype = np.result_type(a, b, np.float32)
        if dtype not in (np.float32, np.float64):
            raise TypeError(f"the rungs multiply in float32 or float64, not {dtype}")
        if not (a.size and b.size):
            return np.zeros((len(a), b.shape[1]), dtype)
        c = np.empty((len(a), b.shape[1]), dtype)
        routine(np.ascontiguousarray(a, dtype), np.ascontiguousarray(b, dtype), c)
        return c

    return multiply
