"""A plan: the steps that a backend will run for one operator, and the buffers they use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from .tensors import Buffer, Tensor


class Step(Protocol):
    """A backend's own unit of execution. A barrier lies between one step and the next."""

    @property
    def label(self) -> str: ...

    @property
    def recipe(self) -> object:
        """Everything but the buffers that decides the step's output. Its repr is hashed."""

    @property
    def reads(self) -> tuple[Buffer, ...]: ...

    @property
    def writes(self) -> tuple[Buffer, ...]: ...


StepT = TypeVar("StepT", bound=Step)


class Reuse(NamedTuple):
    """A temporary may take the memory of ``source``, if no step from ``after`` on reads it."""

    source: Buffer
    after: int


class Layer(NamedTuple):
    """The steps of one task of a graph, with the name and the work that a profile reports."""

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
class Plan(ABC, Generic[StepT]):
    steps: list[StepT] = field(default_factory=list)
    reuse: dict[Buffer, list[Reuse]] = field(default_factory=dict)
    # Positions of the steps that only bring weights into a kernel's layout.
    packing_steps: set[int] = field(default_factory=set)
    layers: list[Layer] = field(default_factory=list)
    # The (input, output) slots that a caller may give the same memory.
    in_place: tuple[tuple[str, str], ...] = ()
    # While a graph is being lowered, the name of the tensor that its current node writes.
    layer: str | None = None
    # The bounds checks, by the position of the step after which each is made.
    checks: dict[int, BoundsCheck] = field(default_factory=dict)

    @property
    def working_steps(self) -> list[StepT]:
        return [step for n, step in enumerate(self.steps) if n not in self.packing_steps]

    @property
    def algorithm(self) -> str:
        return (
            ", ".join(dict.fromkeys(step.label for step in self.working_steps)) or "nothing to do"
        )

    @abstractmethod
    def add(self, task: object) -> None:
        """Appends the steps that carry out a task."""

    @contextmanager
    def packing(self) -> Iterator[None]:
        first = len(self.steps)
        yield
        self.packing_steps.update(range(first, len(self.steps)))
