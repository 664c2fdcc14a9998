"""Enqueues kernels whose arguments are set already, from native code and with no events."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyopencl

from opslib._core.arrays import Array
from opslib._errors import DeviceError


@cache
def native_loop() -> Callable[[int, Array], int]:
    """The first call compiles it, so a kernel makes that call when it is configured."""
    import numba

    # Looking the symbol up in pyopencl's extension finds the very loader that it is linked to.
    enqueue = ctypes.CDLL(pyopencl._cl.__file__).clEnqueueNDRangeKernel
    word, count = ctypes.c_size_t, ctypes.c_uint32
    enqueue.argtypes = word, word, count, word, word, word, count, word, word
    enqueue.restype = ctypes.c_int32

    @numba.njit("int32(uintp, uintp[:, ::1])", nogil=True)
    def loop(queue: int, rows: Array) -> Any:
        for n in range(len(rows)):
            work, group = rows[n, 1:].ctypes.data, rows[n, 2:].ctypes.data
            status = enqueue(queue, rows[n, 0], 1, 0, work, group, 0, 0, 0)
            if status != 0:
                return status
        return 0

    return loop  # type: ignore[no-any-return]


class Replay:
    """The owner keeps the kernel objects alive, and their arguments as they are."""

    def __init__(self, launches: Sequence[tuple[pyopencl.Kernel, tuple[int], tuple[int]]]) -> None:
        rows = [(kernel.int_ptr, *work, *group) for kernel, work, group in launches]
        self._rows = np.array(rows, np.uintp)

    def enqueue(self, queue: pyopencl.CommandQueue) -> None:
        if status := native_loop()(queue.int_ptr, self._rows):
            fault = pyopencl.status_code.to_string(status, "status %d")
            raise DeviceError(f"cl: clEnqueueNDRangeKernel failed: {fault}")
