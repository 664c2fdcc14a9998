"""Programs: some of a plan's steps, encoded as the scheduler reads them."""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from .._arrays import address_of, aligned_zeros
from .._lowering.plan import Buffer
from .._lowering.prepared import Preparation, Schedule
from .._pack import TensorView
from .._progress import watcher
from .._tensor_info import UINT8
from ._runtime import runtime
from ._scheduler import StepRecord
from ._step import CpuPlan, Step
from .codegen import Target

T = TypeVar("T")
Words: TypeAlias = "array[int]"

# As the end of a window: all units, on the calling thread or shared among the threads.
ALL, SHARED = 2**62, -1


def address_in(words: Words) -> int:
    return words.buffer_info()[0]


def address_of_bytes(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


class Executable:
    """A plan with the code of some steps loaded."""

    def __init__(self, plan: CpuPlan, positions: Sequence[int], target: Target) -> None:
        self.plan = plan
        self._code = {n: plan.steps[n].routine.load(target) for n in watcher.get()(positions)}
        self.functions = {n: code.address("step") for n, code in self._code.items()}


def step_record(step: Step, schedule: Schedule, function: T, params: T) -> list[T | int]:
    """All of a `StepRecord` but its tensors."""
    fields: dict[int, T | int] = {
        StepRecord.FUNCTION: function,
        StepRecord.PARAMS: params,
        StepRecord.UNITS: step.units,
        StepRecord.THREADS: step.threads,
        StepRecord.CHUNKS: step.chunks,
        StepRecord.SCRATCH: schedule.offsets[step.scratch],
        StepRecord.SCRATCH_STRIDE: step.scratch.nbytes // step.threads,
        StepRecord.TENSOR_COUNT: len(step.tensors),
    }
    return [fields[field] for field in sorted(fields)]


class Program:
    """Runs a schedule. The buffers that have no place in the workspace come with each call."""

    def __init__(self, executable: Executable, schedule: Schedule) -> None:
        positions, offsets = schedule.positions, schedule.offsets
        table: dict[tuple[Buffer, int], int] = {}
        words = [len(positions)]
        for position in positions:
            step, function = executable.plan.steps[position], executable.functions[position]
            words += step_record(step, schedule, function, address_of_bytes(step.params))
            for buffer, start in step.tensors:
                if buffer in offsets:
                    words.append(~(offsets[buffer] + start))
                else:
                    words.append(table.setdefault((buffer, start), len(table)))
        self._pool_address = runtime().pool_address
        self._table = tuple(table)
        self._words = array("q", words)

    def call(self, slots: Mapping[str, int], outside: Mapping[Buffer, int]) -> Words:
        """The scheduler's record of a run on these addresses."""
        addresses = [
            (outside[b] if b in outside else slots[str(b.slot)]) + n for b, n in self._table
        ]
        return array("q", [address_in(self._words), self._pool_address, *addresses])


def prepared_buffers(
    executable: Executable, preparation: Preparation, constants: Mapping[str, TensorView]
) -> dict[Buffer, TensorView]:
    kept, schedule, _ = preparation
    # Zeroed, so that the gaps in a layout show nothing of this process in an exported file.
    copies = {b: TensorView.on_host(aligned_zeros((b.nbytes,), UINT8)) for b in kept}
    for buffer, copy in copies.items():
        if buffer.slot is not None:
            ctypes.memmove(copy.address, constants[buffer.slot].address, buffer.nbytes)
    program = Program(executable, schedule)
    record = program.call(
        {slot: tensor.address for slot, tensor in constants.items()},
        {buffer: copy.address for buffer, copy in copies.items()},
    )
    workspace = aligned_zeros((schedule.workspace_size,), UINT8)
    runtime().run(address_in(record), address_of(workspace), 0, SHARED)
    return copies
