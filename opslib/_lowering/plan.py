"""A plan: the steps that a backend will run for one operator, and the buffers they use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from .._tensor_info import DType, TensorInfo


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of a kernel's ``slot``, or with no slot a temporary in the workspace."""

    nbytes: int
    slot: str | None = None


@dataclass(frozen=True)
class Tensor:
    """A buffer from ``offset`` bytes on, seen as a dense tensor."""

    buffer: Buffer
    info: TensorInfo
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    def viewed(self, shape: Sequence[int], dtype: DType | None = None) -> "Tensor":
        """The same bytes under another shape or dtype, without a quantization."""
        info = TensorInfo(shape, self.dtype if dtype is None else dtype)
        return Tensor(self.buffer, info, self.offset)

    def shifted(self, elements: int) -> "Tensor":
        """For a task that is given strides, or that keeps to a part of the buffer."""
        return Tensor(self.buffer, self.info, self.offset + elements * self.dtype.itemsize)


class Written(NamedTuple):
    """Marks the arguments of a step that it writes."""

    tensor: Tensor


def temporary(info: TensorInfo) -> Tensor:
    return Tensor(Buffer(info.nbytes), info)


class Step(Protocol):
    """A backend's own unit of execution. A barrier lies between one step and the next."""

    @property
    def label(self) -> str: ...

    @property
    def recipe(self) -> object:
        """All but the buffers that decides what the step writes, as something with a repr."""

    @property
    def reads(self) -> tuple[Buffer, ...]: ...

    @property
    def writes(self) -> tuple[Buffer, ...]: ...


StepT = TypeVar("StepT", bound=Step)


class Reuse(NamedTuple):
    """A temporary may take over ``source``'s memory, if no step from ``after`` on reads that."""

    source: Buffer
    after: int


class Layer(NamedTuple):
    """What the steps of one task of a graph are for, and how much they have to do."""

    name: str
    steps: range
    flops: int
    nbytes: int


@dataclass(frozen=True)
class BoundsCheck:
    """The task that fails a run with ``message``, unless the int64 ``src`` is below ``limits``."""

    src: Tensor
    limits: tuple[int, ...]
    message: str
    dst: tuple[()] = ()


@dataclass
class Plan(Generic[StepT]):
    # The backend's way to turn each type of task into steps.
    kernels: Mapping[type, Callable[[Any, Any], None]]
    steps: list[StepT] = field(default_factory=list)
    reuse: dict[Buffer, list[Reuse]] = field(default_factory=dict)
    # Positions of the steps that only bring weights into a kernel's layout.
    packing_steps: set[int] = field(default_factory=set)
    layers: list[Layer] = field(default_factory=list)
    # The (input, output) slots that a caller may give the same memory.
    in_place: tuple[tuple[str, str], ...] = ()
    # While a graph is being lowered, the name of the tensor that its current node writes.
    layer: str | None = None
    # By the position of the step after which each is decided.
    checks: dict[int, BoundsCheck] = field(default_factory=dict)

    @property
    def working_steps(self) -> list[StepT]:
        return [step for n, step in enumerate(self.steps) if n not in self.packing_steps]

    @property
    def algorithm(self) -> str:
        return (
            ", ".join(dict.fromkeys(step.label for step in self.working_steps)) or "nothing to do"
        )

    def add(self, task: object) -> None:
        self.kernels[type(task)](self, task)

    @contextmanager
    def packing(self) -> Iterator[None]:
        first = len(self.steps)
        yield
        self.packing_steps.update(range(first, len(self.steps)))
