"""The format of a program, and the generated loop that runs its steps.

Python, C entry points and exported objects all use this loop. They differ only in the threads
that they share a step with.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeVar

from opslib._core.arrays import CACHE_LINE
from opslib._core.sizes import Dim, largest
from opslib._core.tensor_info import INT64
from opslib._lowering.ir.tensors import Buffer
from opslib._lowering.planning.schedules import Schedule
from .._codegen import Index, Ptr, Scalar, Span, Var, loop, loop_while, when, where
from .._codegen.system import atomic_load, call_address, compare_and_swap
from .._plan import MAX_TENSORS, SIZES, CpuPlan, Step
from .tables import FIRST_WORD
from .tables import table as table_of

T = TypeVar("T")

# A program is a table (see `tables`): the units of the kernel's window, the number of steps, how
# many of the last ones a window applies to, a record for each step, and the steps' varying sizes.
UNITS, STEP_COUNT, _WINDOWED, _FIRST_STEP = range(FIRST_WORD, FIRST_WORD + 4)
StepRecord = IntEnum(
    "StepRecord",
    "FUNCTION PARAMS UNITS THREADS CHUNKS SCRATCH SCRATCH_STRIDE TARGET_STEP TARGET_WORD "
    "MOVE_COUNT TENSOR_COUNT TENSORS",
    start=0,
)
# From `StepRecord.TENSORS` on, each tensor is a base and an offset in bytes. The base is a position
# in the caller's table of addresses, or one of these.
_IN_WORKSPACE, _IN_CONSTANTS, _IN_PROGRAM = -1, -2, -3
# After the tensors, each move is a tensor's number, a counter's place in the workspace and a pace.
_MOVE_WORDS = 3

# Offers a step, its tensors, its scratch and its units to other threads. True if they ran it,
# and then the variable has the step's result.
Share = Callable[[Ptr, Ptr, Scalar, Span, Var], Scalar]
# A failed run gives the step's number in these lowest bits, and the step's own result above them.
STEP_BITS = 30
FAILED_CHECK = 1


def encode(
    plan: CpuPlan,
    schedule: Schedule,
    addresses: Callable[[int, Step], tuple[T, T]],
    position_in_table: Callable[[Buffer], int],
    dims: Sequence[Dim],
    constants: Mapping[Buffer, int] = {},
) -> list[T | int]:
    """``addresses`` gives those of the code and the params of the step at a position."""
    windowed = sum(position not in plan.packing_steps for position in schedule.positions)
    words: list[Any] = [plan.units, len(schedule.positions), windowed]
    sizes: dict[int, tuple[int, ...]] = {}
    starts: list[int] = []
    for position in schedule.positions:
        step = plan.steps[position]
        starts.append(len(words))
        words += *addresses(position, step), step.units, step.threads, step.chunks
        words += schedule.offsets[step.scratch], step.scratch.nbytes // largest(step.threads)
        words += 0, 0, len(step.moves), len(step.tensors)
        for buffer, start in step.tensors:
            if buffer is SIZES:
                words += _IN_PROGRAM, 0
                sizes[len(words) - 1] = step.sizes
            elif buffer in schedule.offsets:
                words += _IN_WORKSPACE, schedule.offsets[buffer] + start
            elif buffer in constants:
                words += _IN_CONSTANTS, constants[buffer] + start
            else:
                words += position_in_table(buffer), start - buffer.lead
        for number, (counter, pace) in step.moves:
            words += number, schedule.offsets[counter], pace
    starts.append(len(words))
    landings = plan.landings(schedule.positions)
    for position, start in zip(schedule.positions, starts, strict=False):
        if (target := landings.get(position)) is not None:
            words[start + StepRecord.TARGET_STEP] = target
            words[start + StepRecord.TARGET_WORD] = FIRST_WORD + starts[target]
    for place, values in sizes.items():
        words[place] = 8 * (FIRST_WORD + len(words))
        words += values
    return table_of(words, dims)


def run_units(step: Ptr, tensors: Ptr, scratch: Scalar, units: Sequence[Index]) -> Scalar:
    """Gives the step's result, which is not zero if it failed."""
    function, params = step[StepRecord.FUNCTION], step[StepRecord.PARAMS]
    return call_address(function, params, tensors, scratch, *units, result=INT64)


def run_shared(
    step: Ptr, tensors: Ptr, scratch: Scalar, units: Sequence[Index], failure: Ptr
) -> None:
    """One thread's part of a step. ``failure`` takes the first bad result, which ends the step."""
    with when(atomic_load(failure).eq(0)):
        result = run_units(step, tensors, scratch, units)
        with when(result.ne(0), rarely=True):
            compare_and_swap(failure, 0, result)


def run_program(
    program: Ptr, *, table: Ptr, constants: Index, workspace: Scalar, window: Span, share: Share
) -> Scalar:
    """Gives zero, or a failed step's number from one with its result, or a negative result alone.

    A window that is only a part applies to the last step. The steps before it pack weights.
    """
    workspace = workspace + (CACHE_LINE - 1) & -CACHE_LINE
    tensors, position = Ptr.on_stack(INT64, MAX_TENSORS), Var(_FIRST_STEP)
    started, failure = Var(0), Var(0)
    steps = where(window.begin < window.end, program[STEP_COUNT], 0)
    with loop_while(lambda: (started.value < steps) & failure.value.eq(0)):
        step = program + position.value
        count = step[StepRecord.TENSOR_COUNT]
        moves, move_count = step + (2 * count + StepRecord.TENSORS), step[StepRecord.MOVE_COUNT]
        position.value += 2 * count + _MOVE_WORDS * move_count + StepRecord.TENSORS
        started.value += 1
        with loop(count) as index:
            base, offset = (step[2 * index + (StepRecord.TENSORS + n)] for n in (0, 1))
            start = Var(where(base.eq(_IN_WORKSPACE), workspace, constants))
            start.value = where(base.eq(_IN_PROGRAM), program.address, start.value)
            with when(base >= 0):
                start.value = table[base]
            tensors[index] = start.value + offset
        with loop(move_count) as index:
            number, counter, pace = (moves[_MOVE_WORDS * index + n] for n in range(_MOVE_WORDS))
            tensors[number] += Ptr.at(workspace + counter, INT64)[0] * pace
        is_windowed = started.value + program[_WINDOWED] > program[STEP_COUNT]
        begin, end = Var(0), Var(step[StepRecord.UNITS])
        with when(is_windowed & (window.end - window.begin < program[UNITS])):
            # Where sizes vary, a window stands for its share of the units that this run has.
            own, whole = end.value, program[UNITS]
            begin.value, end.value = (where(own.eq(whole), x, x * own // whole) for x in window)
        units, scratch = Span(begin.value, end.value), workspace + step[StepRecord.SCRATCH]
        with when(units.begin < units.end), when(~share(step, tensors, scratch, units, failure)):
            failure.value = run_units(step, tensors, scratch, units)
            with when(failure.value.ne(0) & step[StepRecord.TARGET_WORD].ne(0)):
                started.value, failure.value = step[StepRecord.TARGET_STEP], 0
                position.value = step[StepRecord.TARGET_WORD]
    return where(failure.value <= 0, failure.value, failure.value << STEP_BITS | started.value)
