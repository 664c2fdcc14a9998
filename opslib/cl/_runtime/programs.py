"""Built programs, shared by all kernels on a queue. Drivers keep their own caches on disk."""

import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl

from opslib._lowering.ir.plan import BoundsCheck
from .._devices import HOPPER_LOCAL_BYTES, Device
from .._plan import Step

# A signal handler may build a program while the thread that it has interrupted is doing so.
_building = threading.RLock()

_USES_LOCAL_MEMORY = """
__kernel void run(__global int *word) {
    volatile __local int words[WORDS];
    words[WORDS - 1 - *word] = 1;
    *word = words[WORDS - 1];
}
"""


@dataclass(slots=True)
class Built:
    kernel: pyopencl.Kernel
    largest_group: int
    # The serial number of the arguments that the kernel has now.
    arguments: int = -1

    def copy(self) -> "Built":
        """A new kernel object for the same program, whose arguments are set independently."""
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Built(
                _kernel_of(self.kernel.program, self.kernel.function_name), self.largest_group
            )


class Call(NamedTuple):
    """A launch with its arguments."""

    program: Built
    work: tuple[int]
    group: tuple[int]
    arguments: Sequence[Any]
    # A bounds check to read back afterwards, with the buffer and the offset of its values.
    check: tuple[BoundsCheck, Any, int] | None
    # Changes whenever the kernel must set its arguments again.
    serial: int


def uploaded(context: pyopencl.Context, data: bytes) -> pyopencl.Buffer:
    flags = pyopencl.mem_flags.READ_ONLY | pyopencl.mem_flags.COPY_HOST_PTR
    return pyopencl.Buffer(context, flags, hostbuf=data)


@dataclass
class Params:
    """A step's params. A step in a chain needs no buffer for them, since its script has a copy."""

    context: pyopencl.Context
    data: bytes

    @cached_property
    def buffer(self) -> pyopencl.Buffer:
        return uploaded(self.context, self.data)


def _kernel_of(program: pyopencl.Program, name: str) -> pyopencl.Kernel:
    kernel = pyopencl.Kernel(program, name)
    # A step takes its params, then a buffer and an offset for each tensor. A chain takes buffers.
    offset = None if name == "chain" else np.uint64
    kernel.set_scalar_arg_dtypes([None, *[None, offset] * kernel.num_args][: kernel.num_args])
    return kernel


def _for_hopper(program: pyopencl.Program, device: pyopencl.Device) -> pyopencl.Program:
    """The driver builds OpenCL C for a target without wgmma, but its binary is editable PTX.

    The source therefore has those instructions in comments; see ``hopper.cl``.
    """
    ptx = program.binaries[program.devices.index(device)].replace(b"//sm_90a ", b"")
    ptx = re.sub(rb"\.target sm_\w+", b".target sm_90a", ptx)
    directives = {*re.findall(rb"//head (.*\n)", ptx)}
    ptx = ptx.replace(b".reqntid", b"".join(sorted(directives)) + b".reqntid")
    return pyopencl.Program(program.context, [device], [ptx]).build(devices=[device])


class Programs:
    def __init__(self, context: pyopencl.Context, device: pyopencl.Device) -> None:
        # A closure, so that no reference cycle keeps the context alive.
        @lru_cache(maxsize=1024)
        def build(source: str, options: str, uses_wgmma: bool = False, name: str = "run") -> Built:
            with _building, warnings.catch_warnings():
                # Some drivers log notes on every build, whatever the source.
                warnings.simplefilter("ignore", pyopencl.CompilerWarning)
                program = pyopencl.Program(context, source).build(options, devices=[device])
                kernel = _kernel_of(_for_hopper(program, device) if uses_wgmma else program, name)
            limit = pyopencl.kernel_work_group_info.WORK_GROUP_SIZE
            return Built(kernel, kernel.get_work_group_info(limit, device))

        @cache
        def grants(local_bytes: int) -> bool:
            """Whether a kernel may use that much local memory. Only a launch can tell."""
            if local_bytes <= device.local_mem_size:
                return True
            queue, word = pyopencl.CommandQueue(context, device), np.zeros(1, np.int32)
            flags = pyopencl.mem_flags.READ_WRITE | pyopencl.mem_flags.COPY_HOST_PTR
            try:
                memory = pyopencl.Buffer(context, flags, hostbuf=word)
                trial = build(_USES_LOCAL_MEMORY, f"-DWORDS={local_bytes // 4}")
                trial.copy().kernel(queue, (1,), (1,), memory)
                pyopencl.enqueue_copy(queue, word, memory)
            except pyopencl.Error:
                return False
            return bool(word[0])

        self.build, self.grants, self._device = build, grants, device

    def for_step(self, step: Step, device: Device) -> Built:
        return self.build(step.source, device.options, step.uses_wgmma)

    def takes_wgmma(self, steps: Sequence[Step], device: Device) -> bool:
        """False if the driver rejects the binaries or the local memory of the steps that use it."""
        try:
            built = [self.for_step(step, device) for step in steps if step.uses_wgmma]
        except pyopencl.Error:
            return False
        return not built or self.grants(HOPPER_LOCAL_BYTES)

    def has_memory_for(self, steps: Sequence[Step], device: Device) -> bool:
        """False if the steps count on local memory that the driver neither reports nor grants."""
        most = max((step.local_bytes for step in steps if not step.uses_wgmma), default=0)
        return most < self._device.local_mem_size or self.grants(device.local_bytes)

    def can_launch(self, step: Step, built: Built, device: Device) -> bool:
        """Whether the kernel fits the device. Using many registers can limit its group size."""
        used = pyopencl.kernel_work_group_info.LOCAL_MEM_SIZE
        local_bytes = step.local_bytes or built.kernel.get_work_group_info(used, self._device)
        fits = local_bytes <= (HOPPER_LOCAL_BYTES if step.uses_wgmma else device.local_bytes)
        return built.largest_group >= min(step.group, device.group) and fits

    @staticmethod
    def of(queue: pyopencl.CommandQueue) -> "Programs":
        # A queue cannot be weakly referenced, so its programs are stored as an attribute on it.
        programs = Programs(queue.context, queue.device)
        kept: Programs = vars(queue).setdefault("_opslib_programs", programs)
        return kept
