"""A wait that fails is judged by the command's own status."""

import pyopencl as cl
import pytest
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl import commands
from hetmm.engines.opencl.commands import faults, wait
from hetmm.errors import EngineFault, OutOfMemory

NO_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
AWAITED_A_FAILURE = cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST


class Event:
    """It runs until it is awaited. Then the wait fails with no cause, as the specification says."""

    def __init__(self, ending, status=cl.command_execution_status.RUNNING):
        self.ending, self.status = ending, status

    def get_info(self, _name):
        return self.status

    def wait(self):
        self.status = self.ending
        raise cl.RuntimeError("clWaitForEvents failed: EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST")


@pytest.mark.parametrize(
    ("ending", "earlier", "expected"),
    [
        (NO_MEMORY, [], OutOfMemory),
        (cl.status_code.OUT_OF_RESOURCES, [], OutOfMemory),
        (AWAITED_A_FAILURE, [0, AWAITED_A_FAILURE, NO_MEMORY], OutOfMemory),
        (AWAITED_A_FAILURE, [0, 1], EngineFault),
        (cl.status_code.DEVICE_NOT_AVAILABLE, [NO_MEMORY], EngineFault),
        (0, [], EngineFault),
    ],
)
def test_the_fault_is_the_commands(ending, earlier, expected):
    with pytest.raises(EngineFault) as caught, faults():
        wait(Event(ending), [Event(x, x) for x in earlier])
    assert caught.type is expected


def test_a_product_is_retried_after_a_wait_that_ran_out_of_memory(discrete, monkeypatch):
    (a, b), struck = whole_numbers((2, 200, 200)), []
    real_wait = commands.wait

    def wait_once_in_vain(event, *earlier):
        real_wait(event, *earlier)
        if not struck:
            struck.append(event)
            real_wait(Event(NO_MEMORY))

    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        scheduler.warm()
        monkeypatch.setattr(commands, "wait", wait_once_in_vain)
        assert (scheduler.matmul(a, b) == a @ b).all()
        assert struck
        assert launches(scheduler)
