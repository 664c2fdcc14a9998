"""Cutting a functional ATen graph into parts for opslib, with PyTorch's operators between them.

Each node goes into the earliest stage that its inputs allow. A stage is one part, followed by the
nodes that PyTorch runs. Views belong to no stage: whoever reads one makes it from its base. So a
part only ever returns new tensors, and every view that PyTorch sees shares its base's memory.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .nodes import is_view, supported_nodes

# Builds a part's module from its graph and the nodes of the whole graph that are its inputs.
MakePart = Callable[[GraphModule, Sequence[Node]], torch.nn.Module]


def has_effects(node: Node) -> bool:
    """Whether the node may do more than compute its result, such as draw random numbers."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace not in ("aten", "prims") or bool(node.is_impure())
    return getattr(node.target, "__module__", None) not in ("_operator", "math", "torch")


def _base(node: Node, views: Collection[Node]) -> Node:
    while node in views:
        node = node.args[0]
    return node


def _stages(graph: Graph, taken: Collection[Node], views: Collection[Node]) -> dict[Node, int]:
    stages: dict[Node, int] = {}
    latest = barrier = 0
    for node in graph.nodes:
        bases = [_base(x, views) for x in node.all_input_nodes]
        if node in taken:
            stages[node] = max((stages[x] + (x not in taken) for x in bases), default=1)
        elif node not in views:
            stages[node] = max([barrier, *(stages[x] for x in bases)])
            latest = max(latest, stages[node])
            # No other node of PyTorch's may move past one that has effects.
            if has_effects(node) or node.op == "output":
                stages[node] = barrier = latest
    return stages


class _Copy:
    """A new graph, in which a view is made just before its first reader."""

    def __init__(self, views: Collection[Node]) -> None:
        self.graph, self._views = Graph(), views
        self.nodes: dict[Node, Node] = {}

    def of(self, node: Node) -> Node:
        missing = [node]
        while missing[-1] in self._views and missing[-1] not in self.nodes:
            missing.append(missing[-1].args[0])
        for x in reversed(missing):
            if x not in self.nodes:
                self.nodes[x] = self.graph.node_copy(x, self.of)
        return self.nodes[node]


def _part_of(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], views: Collection[Node]
) -> GraphModule:
    part = _Copy(views)
    part.nodes = {x: part.graph.placeholder(f"input_{n}") for n, x in enumerate(inputs)}
    for node in nodes:
        part.of(node)
    part.graph.output(tuple(map(part.of, outputs)))
    return GraphModule({}, part.graph)


def partitioned(module: GraphModule, make_part: MakePart) -> GraphModule:
    supported = supported_nodes(module.graph)
    views = set(filter(is_view, supported))
    taken = supported - views
    stages = _stages(module.graph, taken, views)
    ours: dict[int, list[Any]] = defaultdict(list)
    theirs: dict[int, list[Any]] = defaultdict(list)
    exported = set()
    for node, stage in stages.items():
        (ours if node in taken else theirs)[stage].append(node)
        bases = (_base(x, views) for x in node.all_input_nodes)
        exported |= {x for x in bases if node not in taken or stages[x] != stage}

    whole = _Copy(views)
    for stage in sorted(ours.keys() | theirs.keys()):
        if outputs := [node for node in ours[stage] if node in exported]:
            bases = (_base(x, views) for node in ours[stage] for x in node.all_input_nodes)
            inputs = [x for x in dict.fromkeys(bases) if x not in taken or stages[x] != stage]
            part = make_part(_part_of(ours[stage], inputs, outputs, views), inputs)
            module.add_module(name := f"part_{stage}", part)
            call = whole.graph.call_module(name, tuple(map(whole.of, inputs)))
            for n, node in enumerate(outputs):
                whole.nodes[node] = whole.graph.call_function(operator.getitem, (call, n))
        for node in theirs[stage]:
            whole.of(node)
    return GraphModule(module, whole.graph)
