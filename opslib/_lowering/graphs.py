"""A graph, lowered as a whole."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import ops
from .._operator import Operator
from .copies import read_through_copies, write_into_concatenations
from .fusion import fuse_maps
from .plan import Buffer, Plan, Tensor
from .task_list import TaskList

Lowering = Callable[[Plan[Any], Operator, Mapping[str, Tensor]], None]

PASSES = read_through_copies, fuse_maps, write_into_concatenations


def list_tasks(graph: ops.Graph, tensors: Mapping[str, Tensor], lower: Lowering) -> TaskList:
    infos = {slot: tensor.info for slot, tensor in tensors.items()}
    flow = graph._dataflow(infos)
    shared = [(tensors[a].buffer, tensors[b].buffer) for a, b in flow.in_place(infos)]
    tasks = TaskList((tensor.buffer for tensor in tensors.values()), shared)
    buffers = {name: tensors[slot].buffer for slot, name in (flow.inputs | flow.direct).items()}
    for step in flow.applications:
        for slot, name in step.wires.items():
            if name not in buffers:
                buffers[name] = Buffer(step.infos[slot].nbytes)
        tasks.layer, first = step.label, len(tasks.entries)
        wired = {slot: Tensor(buffers[name], step.infos[slot]) for slot, name in step.wires.items()}
        lower(tasks, step.op, wired)
        if len(tasks.entries) == first + 1:
            pairs = ((buffers[source], buffers[target]) for source, target in step.in_place())
            tasks.entries[first].in_place = tuple(pairs)
    for slot, name in flow.copied.items():
        tasks.layer, dst = slot, tensors[slot]
        lower(tasks, ops.Reshape(dst.shape), {"src": Tensor(buffers[name], dst.info), "dst": dst})
    for improve in PASSES:
        improve(tasks)
    return tasks
