"""Built programs, shared by all kernels on a queue. Drivers keep their own caches on disk."""

import threading
import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyopencl

_building = threading.Lock()


@dataclass(slots=True)
class Built:
    kernel: pyopencl.Kernel
    largest_group: int
    # The serial number of the arguments that the kernel has now.
    arguments: int = -1

    def copy(self) -> "Built":
        """With arguments of its own."""
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Built(_kernel_of(self.kernel.program), self.largest_group)


def _kernel_of(program: pyopencl.Program) -> pyopencl.Kernel:
    kernel = pyopencl.Kernel(program, "run")
    # The params, and then a buffer and an offset for each tensor.
    kernel.set_scalar_arg_dtypes([None, *[None, np.uint64] * (kernel.num_args // 2)])
    return kernel


class Programs:
    def __init__(self, context: pyopencl.Context, device: pyopencl.Device) -> None:
        # A closure, so that no reference cycle keeps the context alive.
        @lru_cache(maxsize=1024)
        def build(source: str, options: str) -> Built:
            with _building, warnings.catch_warnings():
                # Some drivers log notes on every build, whatever the source.
                warnings.simplefilter("ignore", pyopencl.CompilerWarning)
                program = pyopencl.Program(context, source).build(options, devices=[device])
                kernel = _kernel_of(program)
            limit = pyopencl.kernel_work_group_info.WORK_GROUP_SIZE
            return Built(kernel, kernel.get_work_group_info(limit, device))

        self.build = build

    @staticmethod
    def of(queue: pyopencl.CommandQueue) -> "Programs":
        # A queue cannot be weakly referenced, so what should go with it is kept on it.
        programs = Programs(queue.context, queue.device)
        kept: Programs = vars(queue).setdefault("_opslib_programs", programs)
        return kept
