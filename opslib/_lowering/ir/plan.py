"""A plan: the steps that a backend will run for one operator, and the buffers they use."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from opslib._core.sizes import indicator, varies
from .tasks.control import Nested
from .tensors import Buffer, Tensor


class Step(Protocol):
    """A backend's own unit of execution. A barrier lies between one step and the next."""

    @property
    def label(self) -> str: ...

    @property
    def recipe(self) -> object:
        """Everything but the buffers that decides the step's output. Its repr is hashed."""

    @property
    def varies(self) -> bool:
        """Whether it depends on the sizes of a run."""

    @property
    def reads(self) -> tuple[Buffer, ...]: ...

    @property
    def writes(self) -> tuple[Buffer, ...]: ...


StepT = TypeVar("StepT", bound=Step)


class Reuse(NamedTuple):
    """A temporary that these ``steps`` first use may take over a ``source`` that they last use."""

    source: Buffer
    steps: range


class Layer(NamedTuple):
    """The steps of one task of a graph, with the name and the work that a profile reports."""

    name: str
    steps: range
    flops: int
    nbytes: int


class Fork(NamedTuple):
    """Two ways to the same bytes: the steps for prepared ``weights``, and for raw ones."""

    weights: Buffer
    prepared: range
    raw: range


@dataclass(frozen=True)
class BoundsCheck:
    """The task that fails a run with ``message``, unless the int64 ``src`` is below ``limits``."""

    src: Tensor
    limits: tuple[int, ...]
    message: str
    dst: tuple[()] = ()


@dataclass(frozen=True)
class Jump:
    """The task of one step that may send a run to another.

    unless   if ``tensor``, a bool, is false
    always
    enter    sets ``tensor``, an int64, to 0, and jumps if ``count`` is 0
    repeat   adds 1 to that, and jumps if it is still below ``count``
    """

    kind: Literal["unless", "always", "enter", "repeat"]
    tensor: Tensor
    count: int = 0
    dst: tuple[()] = ()


@dataclass
class Plan(ABC, Generic[StepT]):
    steps: list[StepT] = field(default_factory=list)
    reuse: dict[Buffer, list[Reuse]] = field(default_factory=dict)
    # Positions of the steps that only bring weights into a kernel's layout.
    packing_steps: set[int] = field(default_factory=set)
    forks: list[Fork] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    # The (input, output) slots that a caller may give the same memory.
    in_place: tuple[tuple[str, str], ...] = ()
    # While a graph is being lowered, the name of the tensor that its current node writes.
    layer: str | None = None
    # The bounds checks, by the position of the step after which each is made.
    checks: dict[int, BoundsCheck] = field(default_factory=dict)
    # By the position of its step: each jump, and the position where it goes on.
    jumps: dict[int, tuple[Jump, int]] = field(default_factory=dict)
    # The steps of each loop. An inner loop comes before the one that holds it.
    loops: list[range] = field(default_factory=list)
    # The steps that run only once, each with the position of the loop that they run before.
    hoisted: dict[int, int] = field(default_factory=dict)
    # While a task is being planned: 1 for the sizes at which it has an output, and otherwise 0.
    has_work: int = 1

    @property
    def working_steps(self) -> list[StepT]:
        return [step for n, step in enumerate(self.steps) if n not in self.packing_steps]

    @property
    def algorithm(self) -> str:
        return (
            ", ".join(dict.fromkeys(step.label for step in self.working_steps)) or "nothing to do"
        )

    def time_of(self, position: int) -> int:
        return self.hoisted.get(position, position)

    def in_order(self, positions: Iterable[int]) -> list[int]:
        return sorted(positions, key=lambda n: (self.time_of(n), n not in self.hoisted, n))

    def landings(self, positions: Sequence[int]) -> dict[int, int]:
        """For each jump among some steps that are `in_order`, how many precede its target."""
        times = [*map(self.time_of, positions)]
        return {n: bisect_left(times, self.jumps[n][1]) for n in positions if n in self.jumps}

    def add_nested(self, task: Nested) -> None:
        # A profile can time a loop only as a whole.
        layers = len(self.layers)
        tensors = (x.aliased() for x in task.sources + task.dst)
        task.lower(self, **dict(zip(task.names, tensors, strict=True)))
        del self.layers[layers:]

    @abstractmethod
    def add(self, task: object) -> None:
        """Appends the steps that carry out a task."""

    @contextmanager
    def working_on(self, task: Any) -> Iterator[None]:
        outer, size = self.has_work, task.dst.info.size if isinstance(task.dst, Tensor) else 1
        self.has_work = indicator(size) if varies(size) else 1
        yield
        self.has_work = outer

    @contextmanager
    def packing(self) -> Iterator[None]:
        first, outer, self.has_work = len(self.steps), self.has_work, 1
        yield
        self.has_work = outer
        self.packing_steps.update(range(first, len(self.steps)))
