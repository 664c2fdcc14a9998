"""A graph's tasks, held back from the backend so that they can be improved together."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from opslib._core.operator import Infos, Operator, naming_the_axis
from opslib._core.sizes import largest
from ..ir.plan import Layer, Plan, Reuse
from ..ir.tasks.attention import Attention
from ..ir.tasks.blocks import BlockProduct
from ..ir.tasks.custom import Custom
from ..ir.tasks.products import Product
from ..ir.tensors import Buffer, Tensor
from .traffic import skipped_bytes

# The fields of a task that hold what it writes.
_OUTPUTS = "dst", "kept"


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A task, or one of its fields, with each tensor in it replaced."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [with_tensors(item, change) for item in value]
        return getattr(value, "_make", tuple)(items)
    if hasattr(value, "dst") and not isinstance(value, Operator):
        fields = {name: with_tensors(field, change) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return value


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from tensors_in(value)


@dataclass(eq=False)
class Entry:
    task: Any
    position: int
    # The number of the graph's node that the task belongs to, and the name of that node's output.
    node: int
    layer: str
    is_packing: bool
    # The operator and its infos, which a refusal speaks of.
    origin: tuple[Operator, Infos]

    @property
    def reads(self) -> list[Tensor]:
        return list(tensors_in(x for name, x in vars(self.task).items() if name not in _OUTPUTS))

    @property
    def writes(self) -> list[Tensor]:
        return list(tensors_in(vars(self.task).get(name) for name in _OUTPUTS))

    def overwritable(self, target: Tensor) -> list[Buffer]:
        """The buffers that the task reads, and whose memory this output of it may take."""
        task = self.task
        if isinstance(task, Custom):
            sources: Iterable[Tensor] = task.replaceable_by(target)
        elif getattr(task, "runs_in_place", False):
            sources = tensors_in(task.sources if hasattr(task, "sources") else [task.src])
        else:
            return []
        extent = (target.info.size, target.info.nbytes) if target.is_whole else None
        alike = [x.buffer for x in sources if (x.info.size, x.info.nbytes) == extent and x.is_whole]
        read = [x.buffer for x in self.reads]
        return [buffer for buffer in alike if alike.count(buffer) == read.count(buffer)]


class TaskList(Plan[Any]):
    """Takes the place of a backend's plan while the operators of a graph are lowered."""

    def __init__(self, slots: Iterable[Buffer]) -> None:
        super().__init__()
        self.slots = set(slots)
        self.entries: dict[int, Entry] = {}
        self.readers: defaultdict[Buffer, set[Entry]] = defaultdict(set)
        self.writers: defaultdict[Buffer, set[Entry]] = defaultdict(set)
        # For each input, the outputs that a caller may put in its memory; and all such outputs.
        self.overwriters: defaultdict[Buffer, set[Buffer]] = defaultdict(set)
        self.overwriting: set[Buffer] = set()
        self._node, self._is_packing = 0, False
        self._origin: tuple[Operator, Infos] = Operator(), {}

    def allow_in_place(self, pairs: Iterable[tuple[Buffer, Buffer]]) -> None:
        for source, target in pairs:
            self.overwriters[source].add(target)
            self.overwriting.add(target)

    def begin_node(self, layer: str | None, op: Operator, infos: Infos) -> None:
        self._node, self.layer, self._origin = self._node + 1, layer, (op, infos)

    def add(self, task: object) -> None:
        entry = Entry(
            task, len(self.entries), self._node, self.layer or "", self._is_packing, self._origin
        )
        self.entries[entry.position] = entry
        self._index(entry, set.add)

    @contextmanager
    def packing(self) -> Iterator[None]:
        outer, self._is_packing = self._is_packing, True
        yield
        self._is_packing = outer

    def remove(self, entry: Entry) -> None:
        self._index(entry, set.discard)
        del self.entries[entry.position]

    def change(self, entry: Entry, task: object) -> None:
        self._index(entry, set.discard)
        entry.task = task
        self._index(entry, set.add)

    def _index(self, entry: Entry, update: Callable[[set[Entry], Entry], None]) -> None:
        for tensors, users in ((entry.reads, self.readers), (entry.writes, self.writers)):
            for tensor in tensors:
                update(users[tensor.buffer], entry)

    def is_private(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` is the whole of a temporary, so that a pass may move or drop it."""
        return tensor.buffer not in self.slots and tensor.is_whole

    def hand_to(self, plan: Plan[Any]) -> None:
        for entry in self.entries.values():
            first = len(plan.steps)
            with (
                plan.packing() if entry.is_packing else nullcontext(),
                naming_the_axis(*entry.origin),
            ):
                plan.add(entry.task)
            steps = range(first, len(plan.steps))
            for target in entry.writes:
                for source in entry.overwritable(target):
                    plan.reuse.setdefault(target.buffer, []).append(Reuse(source, steps))
            nbytes = sum(largest(tensor.info.nbytes) for tensor in entry.reads + entry.writes)
            nbytes -= skipped_bytes(entry.task)
            plan.layers.append(Layer(entry.layer, steps, largest(_flops(entry.task)), nbytes))


def _flops(task: object) -> int:
    if isinstance(task, Attention):
        return task.sizes.flops
    if isinstance(task, BlockProduct):
        return task.flops
    if not isinstance(task, Product):
        return 0
    return 2 * math.prod(task.dst.shape[:-1]) * math.prod(task.weights.shape[1:])
