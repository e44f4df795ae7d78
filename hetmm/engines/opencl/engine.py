"""One device as an engine: how it runs work, and what it keeps from call to call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from hetmm.engines.matrices import Outcome, Routine
from hetmm.engines.opencl import direct, discovery
from hetmm.engines.opencl.commands import Commands, faults
from hetmm.engines.opencl.methods import Method, Methods
from hetmm.engines.opencl.pipeline import Pipeline
from hetmm.engines.opencl.resident import Resident, buffers_for
from hetmm.engines.opencl.script import Scripts
from hetmm.engines.opencl.transfers import MappedTransfers, Transfers
from hetmm.engines.opencl.waiting import Idling
from hetmm.engines.protocol import Meter, Watched, Work
from hetmm.host import pinning
from hetmm.host.copier import Channel
from hetmm.host.scattered import Matrices
from hetmm.operands.sink import Sink
from hetmm.planning import cost
from hetmm.planning.residence import Residence
from hetmm.profiles.kernels import LEAVES
from hetmm.profiles.schema import Device, DeviceProfile

_Result = TypeVar("_Result")


@dataclass(slots=True)
class _State:
    commands: Commands
    transfers: Transfers
    scripts: Scripts
    sound: bool = True
    """False during a run. After an error or Ctrl-C it may be in any state, so it is replaced."""


class OpenCLEngine:
    """The device is not touched until the first `warm` or `run`."""

    kind = "opencl"

    def __init__(
        self, name: str, device: Device, profile: DeviceProfile, channels: tuple[Channel, Channel]
    ) -> None:
        self.name = name
        self._device = device
        self._packing, self._unpacking = self._channels = channels
        self._methods = Methods(device, profile)
        self._state: _State | None = None

    @property
    def profile(self) -> DeviceProfile:
        return self._methods.profile

    def warm(self, dtype: np.dtype, kernel: str, warnings: list[str]) -> str:
        with faults():
            self._sound_state()
            if kernel == LEAVES:
                return LEAVES if self._methods.leaves_for(dtype, warnings) else ""
            return self._methods.get(dtype.name, kernel, 0, warnings).kernel.name

    def verify(self, dtype: np.dtype) -> None:
        with faults():
            self._methods.verify(dtype.name)

    def reserve(self, up_bytes: int, down_bytes: int) -> None:
        with faults():
            state = self._sound_state()
            state.scripts.direct_calls = {}  # they hold the old rings
            state.transfers.staging(
                min(up_bytes, cost.UPLOAD_RING_BYTES), min(down_bytes, cost.DOWNLOAD_RING_BYTES)
            )

    def is_warm(self, work: Work) -> bool:
        for part, blocking in work.lane.blockings.items():
            dtype = work.products[part].problem.result_dtype
            if (dtype, blocking.kernel, blocking.levels) not in self._methods.built:
                return False
        return self._state is not None and self._state.sound

    def run(self, work: Work) -> None:
        with faults():
            state = self._sound_state()
        self._guarded(state, self._run, state, work)

    def can_factor(self, dtype: np.dtype, kernels: Sequence[str]) -> bool:
        built = all((dtype.name, name, 0) in self._methods.built for name in kernels)
        return built and dtype in self._methods.leaves and bool(self._state and self._state.sound)

    def factor(self, routine: Routine, plan: Residence, work: Watched) -> Outcome:
        with faults():
            state = self._sound_state()
        return self._guarded(state, self._factor, state, routine, plan, work)

    def can_repeat(self, signature: Hashable) -> bool:
        return (state := self._state) is not None and signature in state.scripts.direct_calls

    def repeat(
        self, signature: Hashable, a: Matrices, b: Matrices, c: Matrices, sink: Sink | None = None
    ) -> Meter | None:
        state = self._state
        call = state.scripts.direct_calls.get(signature) if state and state.sound else None
        if not (state and call) or (
            pinning.allocations and any(map(pinning.allocation_of, (a, b, c)))
        ):
            return None
        if self._guarded(state, call.run, a, b, c, sink):
            return call.meter
        del state.scripts.direct_calls[signature]  # such data is likely to come again
        return None

    def _guarded(self, state: _State, action: Callable[..., _Result], *given: Any) -> _Result:
        try:
            state.sound = False
            result = action(*given)
            state.sound = True
        except BaseException as error:
            self._settle()
            if isinstance(error, Exception):  # Ctrl-C does not wait for queued kernels
                self.close()
            with faults():
                raise
        return result

    def _run(self, state: _State, work: Work) -> None:
        commands, transfers, scripts = state.commands, state.transfers, state.scripts
        work.await_writes, ring_bytes = transfers.await_writes, transfers.ring_bytes
        commands.begin(work.meter)
        repeated = scripts.repeated(work)
        script = iter(repeated) if repeated else scripts.write(work, self._methods_for(work))
        Pipeline(work, script, self._device.kind == "cpu", commands, transfers).run()

        if transfers.ring_bytes != ring_bytes:  # they hold the old rings
            scripts.direct_calls = {}
        direct.prepare(work, scripts, commands, transfers)

    def _factor(self, state: _State, routine: Routine, plan: Residence, work: Watched) -> Outcome:
        if not (kernels := self._methods.toolkit(routine.dtype, plan, work.warnings)):
            return Outcome.DECLINED
        commands, transfers, meter = state.commands, state.transfers, work.meter
        sizes, ring_bytes = buffers_for(routine, plan), transfers.ring_bytes
        meter.peak_bytes = max(meter.peak_bytes, sum(size * n for _, size, n in sizes))
        slots = state.scripts.surrender(sizes, plan.memory_bytes, commands.up.context)
        commands.begin(meter)
        idling = Idling(commands, transfers, may_spin=self._device.kind != "cpu")
        place = Resident(plan, kernels, slots, commands, transfers, idling, work.check)
        if (outcome := place.run(routine)) is Outcome.AGAIN:
            work.warnings.append(
                f"{self.name} did not run its work-groups together, so LU and QR are slower now"
            )
        if transfers.ring_bytes != ring_bytes:
            state.scripts.direct_calls = {}
        return outcome

    def tidy(self) -> None:
        if self._state and self._state.sound:
            self._guarded(self._state, self._state.scripts.tidy)

    def close(self) -> None:
        if state := self._state:
            self._settle()
            state.commands.finish()
            self._state = None

    def _settle(self) -> None:
        """Stop reading the operands on the host, and finish what was being written to C."""
        self._packing.settle(skip=True)
        if self._state:
            self._state.transfers.await_writes()
        self._unpacking.settle()

    def _sound_state(self) -> _State:
        if not (self._state and self._state.sound):
            self.close()
            context = discovery.context(self._device)
            commands = Commands(context)
            kind = MappedTransfers if self._device.shares_host_memory else Transfers
            transfers = kind(self._device, commands, self._channels)
            self._methods.forget_refusals(commands.down)
            self._state = _State(commands, transfers, Scripts())
        return self._state

    def _methods_for(self, work: Work) -> dict[int, Method]:
        return {
            part: self._methods.get(
                work.products[part].problem.result_dtype, x.kernel, x.levels, work.warnings
            )
            for part, x in work.lane.blockings.items()
        }
