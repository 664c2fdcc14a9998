"""The code behind a C entry point, and the listing of steps that it reads.

It needs nothing of Python or of opslib's own threads, so an exported object has it too.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TypeVar

from ..._arrays import CACHE_LINE
from ..._lowering.plan import Buffer
from ..._lowering.prepared import Schedule
from ..._tensor_info import INT32, INT64
from .._program import step_record
from .._scheduler import StepRecord, run_units
from .._step import MAX_TENSORS, CpuPlan, Step
from ..codegen import Ptr, Scalar, Var, loop, loop_while, maximum, minimum, when, where
from ..codegen.system import address_of_function, atomic_add, atomic_load, call_address, function
from ..codegen.values import scalar

T = TypeVar("T")

Result = IntEnum("Result", "OK BAD_WINDOW BAD_CONSTANTS NO_PERMISSION", start=0)

# A listing is the units of the window, a count of steps, and a `StepRecord` for each. There, a
# tensor is two words: the number of its slot or one of these, and an offset in bytes from that.
_IN_WORKSPACE, _IN_CONSTANTS = -1, -2

_Job = IntEnum("_Job", "STEP TENSORS SCRATCH BEGIN END NEXT_CHUNK", start=0)
_Pool = IntEnum("_Pool", "PARALLEL_FOR STATE", start=0)


def listing(
    plan: CpuPlan,
    schedule: Schedule,
    slots: Sequence[str],
    constants: dict[Buffer, int],
    addresses: Callable[[int, Step], tuple[T, T]],
) -> list[T | int]:
    """``addresses`` gives those of the code and the params of the step at a position."""
    numbers = {slot: number for number, slot in enumerate(slots)}
    words: list[T | int] = [plan.units, len(schedule.positions)]
    for position in schedule.positions:
        step = plan.steps[position]
        words += step_record(step, schedule, *addresses(position, step))
        for buffer, start in step.tensors:
            if buffer in schedule.offsets:
                words += _IN_WORKSPACE, schedule.offsets[buffer] + start
            elif buffer in constants:
                words += _IN_CONSTANTS, constants[buffer] + start
            else:
                words += numbers[str(buffer.slot)], start
    return words


def emit_task() -> None:
    """What a host's pool calls. Each index has its own scratch, and all take chunks in turn."""
    with function("task", 2) as (job_address, index):
        job = Ptr.at(job_address, INT64)
        step, tensors = (Ptr.at(job[field], INT64) for field in (_Job.STEP, _Job.TENSORS))
        scratch = job[_Job.SCRATCH] + index * step[StepRecord.SCRATCH_STRIDE]
        begin, units = job[_Job.BEGIN], job[_Job.END] - job[_Job.BEGIN]
        chunks = step[StepRecord.CHUNKS]

        def left() -> Scalar:
            return maximum(chunks - atomic_load(job + _Job.NEXT_CHUNK), 0)

        with loop_while(lambda: left() > 0):
            # Half of a fair share, so that turns are few and the last ones short.
            count = left() // (2 * step[StepRecord.THREADS]) + 1
            chunk = atomic_add(job + _Job.NEXT_CHUNK, count)
            first, stop = (begin + units * minimum(chunk + n, chunks) // chunks for n in (0, count))
            with when(first < stop):
                run_units(step, tensors, scratch, first, stop)


def run_listing(words: Ptr, constants: Scalar, arguments: Sequence[Scalar]) -> Scalar:
    """``arguments`` are those of an ``opslib_entry`` after its context. Gives a `Result`."""
    slots_address, unaligned, begin, end, pool = arguments
    slots, workspace = Ptr.at(slots_address, INT64), unaligned + (CACHE_LINE - 1) & -CACHE_LINE
    is_valid = (begin >= 0) & (begin <= end) & (end <= words[0])
    tensors, position = Ptr.on_stack(INT64, MAX_TENSORS), Var(2)
    with loop(where(is_valid & (begin < end), words[1], 0)) as number:
        step = words + position.value
        count = step[StepRecord.TENSOR_COUNT]
        position.value += 2 * count + StepRecord.TENSORS
        with loop(count) as index:
            source, offset = (step[2 * index + (StepRecord.TENSORS + n)] for n in (0, 1))
            start = Var(where(source.eq(_IN_WORKSPACE), workspace, constants))
            with when(source >= 0):
                start.value = slots[source]
            tensors[index] = start.value + offset
        is_part = (end - begin < words[0]) & number.eq(words[1] - 1)
        span = where(is_part, begin, 0), where(is_part, end, step[StepRecord.UNITS])
        _run_step(step, tensors, workspace + step[StepRecord.SCRATCH], span, pool)
    return where(is_valid, Result.OK, Result.BAD_WINDOW).to(INT32)


def _run_step(
    step: Ptr, tensors: Ptr, scratch: Scalar, span: Sequence[Scalar], pool: Scalar
) -> None:
    is_shared = pool.ne(0) & (step[StepRecord.THREADS] > 1)
    with when(~is_shared):
        run_units(step, tensors, scratch, *span)
    with when(is_shared):
        job, lender = Ptr.on_stack(INT64, len(_Job)), Ptr.at(pool, INT64)
        values = step.address, tensors.address, scratch, *span, scalar(0)
        for field, value in zip(_Job, values, strict=True):
            job[field] = value
        task, count = address_of_function("task"), step[StepRecord.THREADS]
        call_address(lender[_Pool.PARALLEL_FOR], lender[_Pool.STATE], task, job, count)
