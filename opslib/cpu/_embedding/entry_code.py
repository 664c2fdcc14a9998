"""The code behind a C entry point, which shares steps with a pool that the host lends.

It needs nothing of Python or of opslib's own threads, so an exported object has it too.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from opslib._core.pack_checks import WORKSPACE
from opslib._core.tensor_info import INT32, INT64
from opslib._errors import PackError, listing
from .._codegen import Index, Ptr, Scalar, Span, Var, loop_while, maximum, minimum, when, where
from .._codegen.system import (
    address_of_function,
    atomic_add,
    atomic_load,
    call_address,
    float_mode,
    function,
    set_float_mode,
)
from .._codegen.values import scalar
from .._runtime.runner import FAILED_CHECK, STEP_BITS, UNITS, StepRecord, run_program, run_shared
from .._runtime.tables import Header, fill

# The status codes of opslib.h.
Result = IntEnum(
    "Result",
    "OK BAD_WINDOW BAD_CONSTANTS NO_PERMISSION UNSUPPORTED_CPU OUT_OF_RANGE BAD_SIZES "
    "KERNEL_FAILED",
    start=0,
)

_Job = IntEnum("_Job", "STEP TENSORS SCRATCH BEGIN END FLOAT_MODE NEXT_CHUNK FAILURE", start=0)
_Pool = IntEnum("_Pool", "PARALLEL_FOR STATE", start=0)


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

        # The thread belongs to the host, so its own floating-point mode is restored.
        own_mode = float_mode()
        set_float_mode(job[_Job.FLOAT_MODE])
        with loop_while(lambda: left() > 0):
            # Each takes half of its share of the rest, so turns are few and the last ones short.
            count = left() // (2 * step[StepRecord.THREADS]) + 1
            chunk = atomic_add(job + _Job.NEXT_CHUNK, count)
            first, stop = (begin + units * minimum(chunk + n, chunks) // chunks for n in (0, count))
            with when(first < stop):
                run_shared(step, tensors, scratch, (first, stop), job + _Job.FAILURE)
        set_float_mode(own_mode)


def workspace_size(program: Sequence[Any], steps_need: int) -> int:
    """A program whose sizes vary is filled in at the start of the workspace."""
    length: int = program[Header.LENGTH]
    return steps_need + (8 * (length + 1) if length else 0)


def run_entry(program: Ptr, constants: Index, slots: Index, arguments: Sequence[Scalar]) -> Scalar:
    """``arguments`` are those of an ``opslib_entry`` after its context. Gives a `Result`."""
    table, workspace, begin, end, pool = arguments

    def share(step: Ptr, tensors: Ptr, scratch: Scalar, units: Span, result: Var) -> Scalar:
        is_shared = pool.ne(0) & (step[StepRecord.THREADS] > 1)
        with when(is_shared):
            job, lender = Ptr.on_stack(INT64, len(_Job)), Ptr.at(pool, INT64)
            values = (
                step.address,
                tensors.address,
                scratch,
                *units,
                float_mode(),
                scalar(0),
                scalar(0),
            )
            for field, value in zip(_Job, values, strict=True):
                job[field] = value
            task, count = address_of_function("task"), step[StepRecord.THREADS]
            call_address(lender[_Pool.PARALLEL_FOR], lender[_Pool.STATE], task, job, count)
            result.value = atomic_load(job + _Job.FAILURE)
        return is_shared

    is_valid = (begin >= 0) & (begin <= end) & (end <= program[UNITS])
    result = Var(where(is_valid, Result.OK, Result.BAD_WINDOW))
    filled, rest = Var(program.address), Var(workspace)
    with when(is_valid & program[Header.LENGTH].ne(0)):
        filled.value = workspace + 7 & -8
        rest.value = filled.value + 8 * program[Header.LENGTH]
        sizes = Ptr.at(Ptr.at(table, INT64)[slots], INT64)
        fits = fill(program, sizes, Ptr.at(filled.value, INT64))
        result.value = where(fits, Result.OK, Result.BAD_SIZES)
    with when(result.value.eq(Result.OK) & (begin < end)):
        failure = run_program(
            Ptr.at(filled.value, INT64),
            table=Ptr.at(table, INT64),
            constants=constants,
            workspace=rest.value,
            window=Span(begin, end),
            share=share,
        )
        is_a_check = (failure >> STEP_BITS).eq(FAILED_CHECK)
        cause = where(is_a_check, Result.OUT_OF_RANGE, Result.KERNEL_FAILED)
        result.value = where(failure.eq(0), Result.OK, cause)
    return result.value.to(INT32)


def check_count(owner: str, slots: tuple[str, ...], workspace_size: int, count: int) -> None:
    needed = (*slots, WORKSPACE) if workspace_size else slots
    if not len(needed) <= count <= len(slots) + 1:
        raise PackError(f"{owner}: run takes tensors for {listing(needed)}, got {count}")
