"""What is kept for each queue, and shared by the runs on it."""

from functools import cached_property
from typing import NamedTuple

import pyopencl


class Lent(NamedTuple):
    """Among a launch's arguments, stands for a buffer of whichever queue the run goes to."""

    name: str
    number: int = 0


# The counters are those of `drawing.cl`. Each bounds check also has a buffer for its values.
SCRATCH, COUNTERS = Lent("scratch"), Lent("counters")
COUNTER_BYTES = 256


class Lane:
    def __init__(self, queue: pyopencl.CommandQueue) -> None:
        unordered = pyopencl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.identity = queue.context.int_ptr, queue.device.int_ptr
        self.is_ordered = not queue.properties & unordered
        # This in-order queue's own events, by id. Runs skip waiting for them, to save host time.
        self.implied: dict[int, pyopencl.Event] = {}
        self.scratch_events: list[pyopencl.Event] = []
        # The latest transfer on `reader`, which follows all the others.
        self.reading: pyopencl.Event | None = None
        self._context, self._device = queue.context, queue.device
        self._reserved: dict[Lent, tuple[pyopencl.Buffer, int]] = {}

    @staticmethod
    def of(queue: pyopencl.CommandQueue) -> "Lane":
        # A queue cannot be weakly referenced, so its state is stored as an attribute on it.
        kept = vars(queue)
        lane: Lane = kept.get("_opslib_lane") or kept.setdefault("_opslib_lane", Lane(queue))
        return lane

    def reserve(self, kind: Lent, nbytes: int) -> pyopencl.Buffer:
        memory, size = self._reserved.get(kind, (None, 0))
        if nbytes > size:
            memory = pyopencl.Buffer(self._context, pyopencl.mem_flags.READ_WRITE, nbytes)
            self._reserved[kind] = memory, nbytes
        return memory

    def exclusive(self, kind: Lent, nbytes: int) -> pyopencl.Buffer:
        """Zeros at first. Runs on an unordered queue may overlap, so there each gets its own."""
        memory, size = self._reserved.get(kind, (None, 0))
        if nbytes > size or not self.is_ordered:
            flags = pyopencl.mem_flags.READ_WRITE | pyopencl.mem_flags.COPY_HOST_PTR
            memory = pyopencl.Buffer(self._context, flags, hostbuf=bytes(nbytes))
            self._reserved[kind] = memory, nbytes
        return memory

    @cached_property
    def reader(self) -> pyopencl.CommandQueue:
        """A transfer to the host would stall the run's own queue for about 0.1 ms on a GPU."""
        return pyopencl.CommandQueue(self._context, self._device)
