"""Programs: some of a plan's steps, encoded as the scheduler reads them."""

import ctypes
from array import array
from collections.abc import Mapping
from typing import TypeAlias

from .._lowering.plan import Buffer
from .._lowering.prepared import Schedule
from .._progress import watcher
from ._runtime import runtime
from ._scheduler import StepRecord
from ._step import CpuPlan

Words: TypeAlias = "array[int]"


def address_in(words: Words) -> int:
    return words.buffer_info()[0]


class Executable:
    """A plan with its code loaded."""

    def __init__(self, plan: CpuPlan) -> None:
        self.plan = plan
        self._code = [step.routine.load(plan.target) for step in watcher.get()(plan.steps)]
        self.functions = [code.address("step") for code in self._code]


class Program:
    """Runs a schedule. The buffers that have no place in the workspace come with each call."""

    def __init__(self, executable: Executable, schedule: Schedule) -> None:
        positions, offsets = schedule.positions, schedule.offsets
        table: dict[tuple[Buffer, int], int] = {}
        words = [len(positions)]
        for position in positions:
            step = executable.plan.steps[position]
            fields = {
                StepRecord.FUNCTION: executable.functions[position],
                StepRecord.PARAMS: ctypes.cast(ctypes.c_char_p(step.params), ctypes.c_void_p).value,
                StepRecord.UNITS: step.units,
                StepRecord.THREADS: step.threads,
                StepRecord.CHUNKS: step.chunks,
                StepRecord.SCRATCH: offsets[step.scratch],
                StepRecord.SCRATCH_STRIDE: step.scratch.nbytes // step.threads,
                StepRecord.TENSOR_COUNT: len(step.tensors),
            }
            words += [fields[field] or 0 for field in sorted(fields)]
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
