"""Times a product's candidate cuts (tile and split of the depth), for ``opslib tune``."""

from collections.abc import Sequence

import numpy as np
import pyopencl

from ._backend import Backend
from ._devices import driver
from ._plan import Choice, ClPlan, Step
from ._runtime.launches import Launch
from ._runtime.programs import Programs
from ._tuning import as_stored

_ROUNDS = 8
# Inputs are filled with this byte, which makes a normal, finite number in every dtype.
_FILLING = np.uint8(0x31)


def steps_of(backend: Backend, choice: Choice, cut: object) -> list[Step]:
    """The steps of the product that depend on the cut, planned with ``cut``."""
    tuned = {choice.signature: as_stored(cut)}
    plan = ClPlan(device=backend._device, allow_tf32=backend.allow_tf32, tuned=tuned)
    plan.add(choice.task)
    return plan.steps[plan.choices[0].position :]


def seconds(backend: Backend, steps: Sequence[Step]) -> float:
    """The least time that the device takes for the steps, or infinity if it cannot run them."""
    context, device = backend.queue.context, backend._device
    with driver("tuning"):
        programs = Programs.of(backend.queue)
        if not (programs.takes_wgmma(steps, device) and programs.has_memory_for(steps, device)):
            return np.inf
        built = [programs.for_step(step, device) for step in steps]
        if not all(programs.can_launch(*pair, device) for pair in zip(steps, built, strict=True)):
            return np.inf
        profiling = pyopencl.command_queue_properties.PROFILING_ENABLE
        queue = pyopencl.CommandQueue(context, backend.queue.device, profiling)
        memory = {}
        for buffer in {buffer for step in steps for buffer, _ in step.tensors}:
            nbytes = max(buffer.nbytes, 1)
            memory[buffer] = pyopencl.Buffer(context, pyopencl.mem_flags.READ_WRITE, nbytes)
            pyopencl.enqueue_fill_buffer(queue, memory[buffer], _FILLING, 0, nbytes)
        total = 0
        for step, program in zip(steps, built, strict=True):
            launch = Launch.of(step, program.copy(), context)
            tensors = (part for buffer, at in launch.buffers for part in (memory[buffer], at))
            arguments = (
                queue,
                launch.work,
                launch.group,
                launch.params.buffer,
                *tensors,
                *launch.constants,
            )
            events = [launch.program.kernel(*arguments) for _ in range(_ROUNDS)]
            queue.finish()
            total += min(event.profile.end - event.profile.start for event in events)
    return total * 1e-9
