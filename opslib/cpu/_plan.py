"""Steps: a kernel function, and the arguments that it gets at run time.

Every step compiles to ``int64_t step(params, tensors, scratch, int64_t begin, int64_t end)``, which
does the units from ``begin`` to ``end``. It allocates nothing and holds no address. It returns 0,
unless it is a check that has failed: a step of one unit, whose kernel function returns a condition.

A kernel function runs once, at configure time, and emits that code. `CpuPlan.step` takes all of
its arguments by name. The keyword-only ones become constants, and the others arrive at run time:

    given to `CpuPlan.step`         received by the kernel function
    Tensor, Written(tensor)         Ptr into the tensor
    Scratch(count, dtype)           Ptr to memory that is private to the running thread
    Units(count, cycles)            Span
    int or NumPy scalar             Scalar; int64 for an int
    NumPy array                     Ptr into the step's params
    Formula                         VectorFormula
    None, tuple of these            None, tuple of those
    Record(make, name=one of these) make(name=one of those)
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import CACHE_LINE, PAGE, round_up
from opslib._core.exit import delaying_exit
from opslib._core.registry import Registry
from opslib._core.tensor_info import INT64, UINT8, DType
from opslib._lowering.ir.formulas.tracing import Formula
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tensors import Buffer, Tensor, Written
from ._codegen import Ptr, Scalar, Span, Strip, Target, VectorFormula, compiler, system
from ._codegen.values import scalar
from ._machine import Machine

MAX_TENSORS = 16

# After a step on one thread a handover costs more, since its input must leave that core's cache.
_SPREADING_FACTOR = 3
# Handovers overlap once there are many, so a large step gets a thread for each of these.
_CYCLES_PER_THREAD = 12_000
# The scheduler counts chunks in a byte.
_MAX_CHUNKS_PER_THREAD = 64
# Intel's prefetchers run on past a thread's scratch, and would take its neighbour's lines.
_SCRATCH_GAP = PAGE


class Scratch(NamedTuple):
    elements: int
    dtype: DType


class Units(NamedTuple):
    """How many independent units a step has, and a rough cost of all of them together."""

    total: int
    cycles: float
    # What each chunk of units costs on top, such as preparing the input that they share.
    setup_cycles: float = 0


class Record:
    """Several run-time arguments, which the kernel function receives as one object."""

    def __init__(self, make: Callable[..., object], /, **fields: object) -> None:
        self.make, self.fields = make, fields


@dataclass(frozen=True)
class Routine:
    """All that determines a step's code."""

    function: Callable[..., Scalar | None]
    parameters: tuple[Any, ...]
    constants: dict[str, Any]

    @cached_property
    def description(self) -> str:
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        return f"{name} {self.parameters} {self.constants}"

    def emit(self, name: str = "step") -> None:
        with system.step_function(name, UINT8) as native:
            arguments = [_receive(parameter, *native) for parameter in self.parameters]
            has_failed = self.function(*arguments, **self.constants)
            system.return_word(scalar(0) if has_failed is None else has_failed.to(INT64))

    def load(self, target: Target) -> compiler.Code:
        # Before Python 3.12 a cached property has a lock, which a forked child must not inherit.
        with delaying_exit(), compiler.lock:
            return compiler.load(self.description, self.emit, target)


def _receive(parameter: Any, *native: Any) -> Any:
    params, tensors, scratch, begin, end = native
    match parameter:
        case ("tensor", index, dtype):
            return system.pointer_in(tensors, index, dtype)
        case ("scratch", offset, dtype):
            return (scratch + offset).as_type(dtype)
        case ("units",):
            return Span(begin, end)
        case ("array", offset, dtype):
            return (params + offset).as_type(dtype)
        case ("value", offset, dtype, lanes):
            values: Ptr = (params + offset).as_type(dtype)
            return values.load(Strip.whole(0, lanes))
        case ("formula", code, settings):
            return VectorFormula(code, [_receive(setting, *native) for setting in settings])
        case ("tuple", items):
            return tuple(_receive(item, *native) for item in items)
        case ("record", make, fields):
            return make(**{name: _receive(item, *native) for name, item in fields.items()})
    return None


@dataclass
class _Arguments:
    """Lays a step's arguments out in its tensor table, its params and its scratch."""

    tensors: list[tuple[Buffer, int]] = field(default_factory=list)
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    params: bytes = b""
    scratch_bytes: int = 0
    units: Units = field(default=Units(1, 0))

    def place(self, argument: object) -> tuple[Any, ...] | None:
        match argument:
            case Tensor():
                return self._tensor(argument, self.reads)
            case Written(tensor):
                return self._tensor(tensor, self.writes)
            case Scratch(elements, dtype):
                offset = self.scratch_bytes
                self.scratch_bytes += round_up(elements * dtype.itemsize, CACHE_LINE)
                return "scratch", offset, dtype
            case Units():
                self.units = argument
                return ("units",)
            case np.ndarray():
                return "array", self._data(argument), argument.dtype
            case int():
                return self._value(np.int64(argument))
            case Record():
                return (
                    "record",
                    argument.make,
                    {k: self.place(x) for k, x in argument.fields.items()},
                )
            case np.generic():
                return self._value(argument)
            case Formula(code, settings):
                return "formula", code, tuple(map(self._value, settings))
            case tuple():
                return "tuple", tuple(map(self.place, argument))
        assert argument is None, f"cannot pass {argument!r} to a step"
        return None

    def _tensor(self, tensor: Tensor, role: list[Buffer]) -> tuple[Any, ...]:
        role.append(tensor.buffer)
        self.tensors.append((tensor.buffer, tensor.offset))
        return "tensor", len(self.tensors) - 1, tensor.dtype

    def _value(self, value: Any) -> tuple[Any, ...]:
        return "value", self._data(value), value.dtype, value.size

    def _data(self, value: Any) -> int:
        offset = len(self.params)
        self.params += value.tobytes().ljust(round_up(value.nbytes, 8), b"\0")
        return offset


@dataclass(frozen=True)
class Step:
    routine: Routine
    label: str
    params: bytes
    # Each is a buffer and an offset in bytes.
    tensors: tuple[tuple[Buffer, int], ...]
    reads: tuple[Buffer, ...]
    # The scratch of all threads is a temporary like any other, and the last of these.
    writes: tuple[Buffer, ...]
    units: int
    threads: int
    chunks: int

    @property
    def recipe(self) -> object:
        return self.routine.description, self.params, self.units, [n for _, n in self.tensors]

    @property
    def scratch(self) -> Buffer:
        return self.writes[-1]


# A function for each type of task, which takes the plan and the task and adds steps.
kernel_for = Registry()


@dataclass(kw_only=True)
class CpuPlan(Plan[Step]):
    target: Target
    machine: Machine
    threads: int
    winograd: bool = True

    @property
    def units(self) -> int:
        """Each part of a window packs raw weights for itself; any other barrier leaves one unit."""
        working = self.working_steps
        return working[0].units if len(working) == 1 else min(len(working), 1)

    def add(self, task: object) -> None:
        kernel_for.of(task)(self, task)

    def step(self, label: str, function: Callable[..., Scalar | None], /, **given: Any) -> None:
        code, arguments = function.__code__, _Arguments()
        at_run_time = [given.pop(name) for name in code.co_varnames[: code.co_argcount]]
        routine = Routine(function, tuple(map(arguments.place, at_run_time)), given)
        assert len(arguments.tensors) <= MAX_TENSORS
        units, cycles, setup_cycles = arguments.units
        threads = max(1, min(self.threads, units, self._threads_worth(cycles)))
        chunk_cycles = max(self.machine.chunk_cycles, 6 * setup_cycles)
        chunks_each = min(int(cycles / threads // chunk_cycles), _MAX_CHUNKS_PER_THREAD)
        gap = _SCRATCH_GAP if threads > 1 and arguments.scratch_bytes else 0
        self.steps.append(
            Step(
                routine,
                label,
                arguments.params,
                tuple(arguments.tensors),
                tuple(arguments.reads),
                (*arguments.writes, Buffer((arguments.scratch_bytes + gap) * threads)),
                units,
                threads,
                chunks=threads * max(1, min(chunks_each, units // threads)),
            )
        )

    def _threads_worth(self, cycles: float) -> int:
        earlier = (n for n in reversed(range(len(self.steps))) if n not in self.packing_steps)
        previous = next(earlier, None)
        spreads = previous is not None and self.steps[previous].threads == 1
        handover = self.machine.handover_cycles * (_SPREADING_FACTOR if spreads else 1)
        return int(max((cycles / handover) ** 0.5, cycles / _CYCLES_PER_THREAD))
