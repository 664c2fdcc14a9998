"""A graph, lowered as a whole: its nodes become one list of tasks, which the passes improve."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from opslib import ops
from opslib._core.operator import Resolved, resolve
from opslib._core.sizes import largest, varies
from ..ir.plan import Plan
from ..ir.tasks.attention import RowUpdate
from ..ir.tasks.movement import Copy
from ..ir.tensors import Buffer, Tensor
from ..rules.dispatch import lower, rule_for
from ..rules.movement import is_view
from .fusion import fuse_maps
from .repeats import drop_repeats
from .residuals import fuse_into_norms
from .task_list import Entry, TaskList
from .views import read_through_copies, read_through_plain_copies, relocate, write_through_copies

PASSES = (
    read_through_plain_copies,
    fuse_maps,
    drop_repeats,
    fuse_into_norms,
    read_through_copies,
    write_through_copies,
)


def list_graph(graph: ops.Graph, infos: Resolved, tensors: Mapping[str, Tensor]) -> TaskList:
    """A graph's improved tasks, and in ``in_place`` the slots that may share their memory."""
    inputs = {slot: tensors[slot].buffer for slot in graph._slots.inputs}
    tasks = TaskList(tensor.buffer for tensor in tensors.values())
    _write_outputs(tasks, _inline(tasks, graph, infos, inputs), tensors)
    _drop_unused_nodes(tasks)
    tasks.in_place = in_place = tuple(_in_place_pairs(tasks, graph, tensors))
    tasks.allow_in_place((tensors[a].buffer, tensors[b].buffer) for a, b in in_place)
    for improve in PASSES:
        improve(tasks)
    return tasks


@rule_for(ops.Graph)
def lower_expansion(plan: Plan[Any], graph: ops.Graph, /, **tensors: Tensor) -> None:
    """Lowers the graph that another operator's rule has expanded into."""
    infos = resolve(graph, {slot: tensor.info for slot, tensor in tensors.items()})
    list_graph(graph, infos, tensors).hand_to(plan)


def _inline(
    tasks: TaskList, graph: ops.Graph, infos: Resolved, inputs: Mapping[str, Buffer]
) -> dict[str, Buffer]:
    """Lowers every node, those of nested graphs too, and gives the buffer of each output slot."""
    buffers = dict(inputs)
    for node, own in zip(graph.nodes, infos.nodes, strict=True):
        names, outputs = dict(node.names), node.op._slots.outputs
        read = {slot: buffers[name] for slot, name in names.items() if slot not in outputs}
        if isinstance(node.op, ops.Graph):
            written = _inline(tasks, node.op, own, read)
        elif is_view(node.op, own):
            written = {"dst": read["src"]}
        else:
            written = {slot: Buffer(own[slot].nbytes) for slot in outputs}
            tasks.begin_node(names[outputs[0]], node.op, own)
            lower(tasks, node.op, {s: Tensor(x, own[s]) for s, x in (read | written).items()})
        buffers |= {names[slot]: buffer for slot, buffer in written.items()}
    return {slot: buffers[name] for slot, name in graph.outputs}


def _write_outputs(
    tasks: TaskList, results: Mapping[str, Buffer], tensors: Mapping[str, Tensor]
) -> None:
    """Moves each result into its output slot, or copies it if it is another slot's buffer."""
    homes: dict[Buffer, Buffer] = {}
    for slot, buffer in results.items():
        src, dst = Tensor(homes.get(buffer, buffer), tensors[slot].info), tensors[slot]
        if tasks.is_private(src):
            relocate(tasks, buffer, dst)
            homes[buffer] = dst.buffer
        elif largest(dst.info.size):
            tasks.begin_node(slot, ops.Activation(), {"src": dst.info})
            tasks.add(Copy.of_bytes(src, dst))


def _drop_unused_nodes(tasks: TaskList) -> None:
    needed = set(tasks.slots)
    for _, group in groupby(list(tasks.entries.values())[::-1], key=lambda entry: entry.node):
        entries = list(group)
        if any(x.buffer in needed for entry in entries for x in entry.writes):
            needed.update(x.buffer for entry in entries for x in entry.reads)
        else:
            for entry in entries:
                tasks.remove(entry)


def _in_place_pairs(
    tasks: TaskList, graph: ops.Graph, tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, str]]:
    """The (input, output) slots of equal size where the input's last read precedes the write."""

    def extent(slot: str) -> tuple[int, int]:
        return tensors[slot].info.size, tensors[slot].dtype.itemsize

    def position(entry: Entry) -> int:
        return entry.position

    alike: dict[tuple[int, int], list[tuple[str, Entry | None]]] = {}
    for source in graph._slots.inputs:
        reader = max(tasks.readers[tensors[source].buffer], key=position, default=None)
        alike.setdefault(extent(source), []).append((source, reader))
    for target in graph._slots.outputs:
        writer = min(tasks.writers[tensors[target].buffer], key=position, default=None)
        if writer and (cache := _cache_that_may_grow(tasks, writer)):
            yield cache, target
        written = [x for x in writer.writes if x.buffer is tensors[target].buffer] if writer else []
        for source, reader in alike.get(extent(target), ()):
            if (
                reader is None
                or writer is None
                or reader.node < writer.node
                or (reader is writer and tensors[source].buffer in writer.overwritable(written[0]))
            ):
                yield source, target


def _cache_that_may_grow(tasks: TaskList, writer: Entry) -> str | None:
    """The slot of a cache that is in place in those runs where its length stays the same."""
    task = writer.task
    if not isinstance(task, RowUpdate) or not varies(task.dst.info.size - task.src.info.size):
        return None
    source = task.src.buffer
    is_last = max(entry.position for entry in tasks.readers[source]) == writer.position
    return source.slot if is_last and task.rows.buffer is not source else None
