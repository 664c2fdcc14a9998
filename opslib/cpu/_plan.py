"""Steps: a kernel function, and the arguments that it gets at run time.

Every step compiles to ``int64_t step(params, tensors, scratch, int64_t begin, int64_t end)``, which
does the units from ``begin`` to ``end``. It allocates nothing and holds no address. It returns 0,
unless it is a check that fails or a jump that is taken. Those have one unit, and their kernel
functions return a condition. A user's own function may fail too: its step then returns 2**32
plus its status, or minus the address at which numba describes an exception.

A kernel function runs once, at configure time, and emits that code. `CpuPlan.step` takes all of
its arguments by name. The keyword-only ones become constants, and the others arrive at run time:

    given to `CpuPlan.step`         received by the kernel function
    Tensor, Written(tensor)         Ptr into the tensor
    Scratch(count, dtype)           Ptr to memory that is private to the running thread
    Units(count, cycles)            Span
    int, Size or NumPy scalar       Scalar; int64 for the first two
    NumPy array                     Ptr into the step's params
    Formula                         VectorFormula
    None, tuple of these            None, tuple of those
    Record(make, name=one of these) make(name=one of those)

A constant cannot hold a size that varies, unless it is given as `MayVary`. Each `Size` in it then
arrives as a Scalar, and the kernel function must be written to take either.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import CACHE_LINE, PAGE, Array, round_up
from opslib._core.dims import sizes_in, with_sizes
from opslib._core.exit import delaying_exit
from opslib._core.registry import Registry
from opslib._core.sizes import (
    MAX_SIZE,
    Dim,
    Size,
    indicator,
    largest,
    require_fixed,
    rounded,
    size_max,
    size_min,
    smallest,
    varies,
)
from opslib._core.tensor_info import INT64, UINT8, DType
from opslib._lowering.ir.formulas.tracing import Formula, VaryingSetting
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tensors import Buffer, Move, Tensor, Written
from ._codegen import Ptr, Scalar, Span, Strip, Target, VectorFormula, compiler, system
from ._codegen.values import scalar
from ._machine import Machine

MAX_TENSORS = 17
# Stands among a step's tensors for the values of its varying sizes.
SIZES = Buffer(0)

# After a step on one thread a handover costs more, since its input must leave that core's cache.
_SPREADING_FACTOR = 3
# Handovers overlap once there are many, so a large step gets a thread for each of these.
_CYCLES_PER_THREAD = 12_000
# The scheduler counts chunks in a byte.
_MAX_CHUNKS_PER_THREAD = 64
# Intel's prefetchers run on past a thread's scratch, and would take its neighbour's lines.
_SCRATCH_GAP = PAGE
# A window is scaled to the units that a run has, and that product must fit in 64 bits.
MAX_SCALED_WINDOW = 2**12


class Scratch(NamedTuple):
    elements: int
    dtype: DType


class Units(NamedTuple):
    """How many independent units a step has, and a rough cost of all of them together."""

    total: int
    cycles: float
    # What each chunk of units costs on top, such as preparing the input that they share.
    setup_cycles: float = 0


class MayVary(NamedTuple):
    constant: Any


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
    # The parameter for each Dim that stands in for a varying size in the constants.
    late: dict[Size, Any]

    @cached_property
    def description(self) -> str:
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        return f"{name} {self.parameters} {self.constants} {self.late}"

    def emit(self, name: str = "step") -> None:
        with system.step_function(name, UINT8) as native:
            arguments = [_receive(parameter, *native) for parameter in self.parameters]
            late = {dim: _receive(parameter, *native) for dim, parameter in self.late.items()}
            constants = {
                name: with_sizes(x, late.__getitem__) for name, x in self.constants.items()
            }
            has_failed = self.function(*arguments, **constants)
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
        case ("size", index, number, dtype):
            return system.pointer_in(tensors, index, INT64)[number].to(dtype)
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
    moves: list[tuple[int, Move]] = field(default_factory=list)
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    params: bytes = b""
    scratch_bytes: int = 0
    units: Units = field(default=Units(1, 0))
    sizes: list[int] = field(default_factory=list)
    late: dict[Size, Any] = field(default_factory=dict)

    def constant(self, given: object) -> object:
        if not isinstance(given, MayVary):
            require_fixed(sizes_in(given))
            return given

        def stand_in(size: Size) -> Dim:
            # Its name is only a position, so steps that differ in their Dims share code.
            parameter = self._size(size, INT64)
            self.late[dim := Dim(f"#{parameter[2]}", max=MAX_SIZE)] = parameter
            return dim

        return with_sizes(given.constant, stand_in)

    def place(self, argument: object) -> tuple[Any, ...] | None:
        match argument:
            case Tensor():
                return self._tensor(argument, self.reads)
            case Written(tensor):
                return self._tensor(tensor, self.writes)
            case Scratch(elements, dtype):
                offset = self.scratch_bytes
                self.scratch_bytes += round_up(largest(elements) * dtype.itemsize, CACHE_LINE)
                return "scratch", offset, dtype
            case Units():
                self.units = argument
                return ("units",)
            case np.ndarray():
                return "array", self._data(argument), argument.dtype
            case Size():
                return self._size(argument, INT64)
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
        buffer, offset, moves = tensor.located()
        role.append(buffer)
        self.reads += (move.counter for move in moves)
        self.moves += ((len(self.tensors), move) for move in moves)
        self.tensors.append((buffer, offset))
        return "tensor", len(self.tensors) - 1, tensor.dtype

    def _size(self, size: int, dtype: DType) -> tuple[Any, ...]:
        if not self.sizes:
            self.tensors.append((SIZES, 0))
        if size not in self.sizes:
            self.sizes.append(size)
        return "size", self.tensors.index((SIZES, 0)), self.sizes.index(size), dtype

    def _value(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, VaryingSetting):
            return self._size(*value)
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
    # How those change in a loop, each with its position among them.
    moves: tuple[tuple[int, Move], ...]
    reads: tuple[Buffer, ...]
    # The scratch of all threads is a temporary like any other, and the last of these.
    writes: tuple[Buffer, ...]
    # The values that its `SIZES` tensor holds.
    sizes: tuple[int, ...]
    units: int
    threads: int
    chunks: int

    @property
    def varies(self) -> bool:
        return varies(self.sizes, self.units, self.tensors, self.moves)

    @property
    def recipe(self) -> object:
        return (
            self.routine.description,
            self.params,
            self.units,
            [n for _, n in self.tensors] + [(n, move.pace) for n, move in self.moves],
            self.sizes,
        )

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
    is_exported: bool = False

    # By the position of its step: the name of a user's operator, and what keeps its code alive.
    own_kernels: dict[int, tuple[str, object]] = field(default_factory=dict)
    # Positions of the steps that run in place of the one before, for other sizes.
    alternatives: set[int] = field(default_factory=set)
    # While steps are being added: 1 for the sizes that they are for, and otherwise 0.
    applies: int = 1
    # For a packed buffer: the one that it was made from, and how to get that back from its bytes.
    unpackings: dict[Buffer, tuple[Buffer, Callable[[Array], Array]]] = field(default_factory=dict)

    @property
    def units(self) -> int:
        """Each part of a window packs raw weights for itself; any other barrier leaves one unit."""
        working = self.working_steps
        if len(working) - len(self.alternatives) != 1:
            return min(len(working), 1)
        units = size_max(*(step.units for step in working))
        return min(largest(units), MAX_SCALED_WINDOW) if varies(units) else units

    def add(self, task: object) -> None:
        with self.working_on(task):
            kernel_for.of(task)(self, task)

    @contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        """The block's steps, packing included, are skipped in runs where ``condition`` is 0."""
        outer, self.applies = self.applies, self.applies * condition
        yield
        self.applies = outer

    @contextmanager
    def choosing(self) -> Iterator[None]:
        """Of the block's steps that do not pack, a run takes only one."""
        first = len(self.steps)
        yield
        working = [n for n in range(first, len(self.steps)) if n not in self.packing_steps]
        self.alternatives.update(working[1:])

    def narrow_and_wide(self, size: int, limit: int) -> Iterator[tuple[bool, int]]:
        """Repeats the ``for`` body for runs with a ``size`` up to ``limit``, and for all others.

        It gives whether the body is for the former, and the size with the bounds that it has there.
        """
        if smallest(size) <= limit:
            with self.only_if(indicator(limit + 1 - size)):
                yield True, size_min(size, limit)
        if largest(size) > limit:
            with self.only_if(indicator(size - limit)):
                yield False, size

    def can_unpack(self, source: Tensor, packed: Tensor, unpack: Callable[[Array], Array]) -> None:
        """Notes that ``unpack`` turns the bytes of ``packed`` into the elements of ``source``."""
        if source.is_whole and packed.is_whole and not (source.buffer.alias or packed.buffer.alias):
            self.unpackings[packed.buffer] = source.buffer, unpack

    def step(self, label: str, function: Callable[..., Scalar | None], /, **given: Any) -> None:
        code, arguments = function.__code__, _Arguments()
        at_run_time = [given.pop(name) for name in code.co_varnames[: code.co_argcount]]
        parameters = tuple(map(arguments.place, at_run_time))
        constants = {name: arguments.constant(value) for name, value in given.items()}
        assert len(arguments.tensors) <= MAX_TENSORS
        units, cycles, setup_cycles = arguments.units
        units *= self.has_work * self.applies
        threads = size_max(1, size_min(self.threads, units, self._threads_worth(cycles)))
        chunk_cycles = max(self.machine.chunk_cycles, 6 * largest(setup_cycles))
        chunks_each = size_min(_whole(cycles / chunk_cycles) // threads, _MAX_CHUNKS_PER_THREAD)
        gap = _SCRATCH_GAP if largest(threads) > 1 and arguments.scratch_bytes else 0
        self.steps.append(
            Step(
                Routine(function, parameters, constants, arguments.late),
                label,
                arguments.params,
                tuple(arguments.tensors),
                tuple(arguments.moves),
                tuple(arguments.reads),
                (*arguments.writes, Buffer((arguments.scratch_bytes + gap) * largest(threads))),
                tuple(arguments.sizes),
                units,
                threads,
                chunks=threads * size_max(1, size_min(chunks_each, units // threads)),
            )
        )

    def _threads_worth(self, cycles: float) -> int:
        earlier = (n for n in reversed(range(len(self.steps))) if n not in self.packing_steps)
        previous = next(earlier, None)
        spreads = previous is not None and self.steps[previous].threads == 1
        handovers = cycles / (self.machine.handover_cycles * (_SPREADING_FACTOR if spreads else 1))
        if not varies(cycles):
            return int(max(handovers**0.5, cycles / _CYCLES_PER_THREAD))
        # A size has no square root, so three of its chords stand in for it.
        chords = ((_whole(handovers) + n * (n + 1)) // (2 * n + 1) for n in (1, 3, 7))
        return size_max(size_min(*chords), _whole(cycles / _CYCLES_PER_THREAD))


def _whole(cost: float) -> int:
    return rounded(cost) if varies(cost) else int(cost)
