"""The choice of queue, and with it of device, that kernels are configured for."""

from dataclasses import replace

import pyopencl

from opslib._core import backend as _backend
from opslib._core.arguments import boolean, parse, refusal
from opslib._core.operator import Operator, Resolved
from opslib._core.progress import watcher
from opslib._core.sizes import smallest
from opslib._errors import DeviceError
from opslib._lowering import lower_kernel
from opslib._lowering.planning.memory import place_temporaries
from . import _tuning
from ._devices import Device, default_queue, driver
from ._plan import ClPlan
from ._runtime.kernel import ClKernel
from ._runtime.programs import Programs


class Backend(_backend.Backend[ClPlan]):
    """Configures kernels for the device and context of ``queue``, which is also where they run.

    ``allow_tf32`` permits, and never obliges, products of float32 at a lower precision.
    ``portable`` keeps to plain OpenCL C, where the device has kernels of its own.
    ``winograd=False`` keeps float 3x3 convolutions from trading some accuracy for speed.
    """

    def __init__(
        self,
        *,
        queue: pyopencl.CommandQueue | None = None,
        allow_tf32: bool = False,
        portable: bool = False,
        winograd: bool = True,
    ) -> None:
        if queue is not None and not isinstance(queue, pyopencl.CommandQueue):
            raise refusal("cl.Backend", "queue", "a pyopencl.CommandQueue", queue)
        self._allow_tf32 = parse("cl.Backend", "allow_tf32", boolean, allow_tf32)
        self._winograd = parse("cl.Backend", "winograd", boolean, winograd)
        self._queue = default_queue() if queue is None else queue
        with driver("cl.Backend"):
            self._device = Device.of(self._queue.device)
        if parse("cl.Backend", "portable", boolean, portable):
            self._device = replace(self._device, has_tensor_cores=False, has_wgmma=False)
        self._tuned = _tuning.read(self._device.name)

    @property
    def queue(self) -> pyopencl.CommandQueue:
        return self._queue

    @property
    def allow_tf32(self) -> bool:
        return self._allow_tf32

    @property
    def winograd(self) -> bool:
        return self._winograd

    def _plan(self, op: Operator, infos: Resolved, device: Device | None = None) -> ClPlan:
        plan = ClPlan(
            device=device or self._device,
            allow_tf32=self._allow_tf32,
            winograd=self._winograd,
            tuned=self._tuned,
        )
        most = plan.device.allocation_bytes
        fitting = f"at most the {most} bytes that {plan.device.name} can allocate at once"
        for slot, info in infos.items():
            if smallest(info.nbytes) > most:
                raise op._error(slot, expected=fitting, got=info)
        lower_kernel(plan, op, infos)
        if (
            size := smallest(place_temporaries(plan, range(len(plan.steps)), ()).used_bytes)
        ) > most:
            raise op._error("workspace", expected=fitting, got=size)
        return plan

    def _compile(self, op: Operator, infos: Resolved, plan: ClPlan) -> ClKernel:
        with driver(repr(op)):
            programs = Programs.of(self._queue)
            if not programs.takes_wgmma(plan.steps, plan.device):
                plan = self._plan(op, infos, replace(plan.device, has_wgmma=False))
            if not programs.has_memory_for(plan.steps, plan.device):
                reported = self._queue.device.local_mem_size
                plan = self._plan(op, infos, replace(plan.device, local_bytes=reported))
            while True:
                steps = watcher.get()(plan.steps)
                built = [programs.for_step(step, plan.device) for step in steps]
                pairs = zip(plan.steps, built, strict=True)
                if all(programs.can_launch(*pair, plan.device) for pair in pairs):
                    return ClKernel(op, infos, plan, built, self._queue)
                if plan.device.group == 1:
                    raise DeviceError(f"{op}: {plan.device.name} cannot run its kernel")
                plan = self._plan(op, infos, replace(plan.device, group=plan.device.group // 2))

    def __repr__(self) -> str:
        return f"<cl.Backend on {self._device.name}>"
