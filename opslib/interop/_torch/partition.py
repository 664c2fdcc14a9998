"""Cutting a functional ATen graph into parts for opslib, with PyTorch's operators between them.

Each node goes into the earliest stage that its inputs allow. A stage is one part, followed by the
nodes that PyTorch runs. Views belong to no stage: whoever reads one makes it from its base. So a
part only ever returns new tensors, and every view that PyTorch sees shares its base's memory.
Sizes are computed before the first stage, and parts take them as inputs.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .binding import Symbol
from .nodes import Support, form_of, is_view, name_of
from .part import Part
from .report import Report
from .simplifying import compute_sizes_first, separate_splits, symbol_nodes
from .symbols import symbols_in
from .weights import worth_preparing

_PURE_NAMESPACES = "aten", "prims", "opslib"


def has_effects(node: Node) -> bool:
    """Whether the node may do more than compute its result, such as draw random numbers."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace not in _PURE_NAMESPACES or bool(node.is_impure())
    return getattr(node.target, "__module__", None) not in ("_operator", "math", "torch")


def _stages(
    graph: Graph, taken: Collection[Node], bases: Mapping[Node, Node], sizes: Collection[Node]
) -> dict[Node, int]:
    stages: dict[Node, int] = {}
    latest = barrier = 0
    for node in graph.nodes:
        sources = [bases.get(x, x) for x in node.all_input_nodes]
        if node in sizes or node.op == "get_attr":
            stages[node] = 0
        elif node in taken:
            stages[node] = max((stages[x] + (x not in taken) for x in sources), default=1)
        elif node not in bases:
            stages[node] = max([barrier, *(stages[x] for x in sources)])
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


def _reached(nodes: Sequence[Node], views: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes with the views that they read, and the inputs of all those."""
    inside, pending = dict.fromkeys(nodes), list(nodes)
    inputs: dict[Node, None] = {}
    for node in pending:
        for x in (x for x in node.all_input_nodes if x not in inside):
            if x in views:
                inside[x] = None
                pending.append(x)
            else:
                inputs[x] = None
    return list(inside), list(inputs)


def _symbols_of(nodes: Iterable[Node]) -> list[Any]:
    each = (symbols_in(x.meta["size"]) if "size" in x.meta else form_of(x).symbols for x in nodes)
    return sorted(set().union(*each), key=str)


def _symbol(name: Any, position: int, node: Node) -> Symbol:
    allowed = node.meta["val"].node.shape_env.bound_sympy(name)
    return Symbol(name, position, float(allowed.lower), float(allowed.upper))


def _part_of(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], views: Collection[Node]
) -> GraphModule:
    part = _Copy(views)
    for n, x in enumerate(inputs):
        part.nodes[x] = part.graph.placeholder(f"input_{n}")
        part.nodes[x].meta = dict(x.meta)
    for node in nodes:
        part.of(node)
    part.graph.output(tuple(map(part.of, outputs)))
    return GraphModule({}, part.graph)


def _caches(graph: Graph, written: Mapping[int, int]) -> dict[Node, Node]:
    """The next value of each input that only has rows replaced, and that nothing else reads.

    Writing those rows in place can be repeated, as it is when eager mode runs after an error.
    """
    inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    pairs = ((results[result], inputs[position]) for result, position in written.items())
    return {
        new: old
        for new, old in pairs
        if name_of(new) in ("index_copy", "index_put")
        and [*old.users] == [new]
        and [n for n, x in enumerate(tree_leaves(new.args)) if x is old] == [0]
    }


def partitioned(
    module: GraphModule,
    weights: Collection[int],
    written: Mapping[int, int],
    backend: Any,
    report: Report,
) -> GraphModule:
    """``weights`` are the positions of the inputs that are not expected to change.

    ``written`` maps the position of a result to that of the input which it is copied into.
    """
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    separate_splits(graph)
    symbols = symbol_nodes(graph)
    sizes = compute_sizes_first(graph, symbols)
    support = Support(graph, symbols, sizes)
    for node, reason in support.reasons.items():
        report._leave_node(node, reason)
    placeholders = graph.find_nodes(op="placeholder")
    prepared = worth_preparing(graph).intersection(placeholders[n] for n in weights)

    bases: dict[Node, Node] = {}
    for view in (x for x in graph.nodes if x in support.nodes and is_view(x)):
        bases[view] = bases.get(view.args[0], view.args[0])
    taken = support.nodes - bases.keys()
    stages = _stages(graph, taken, bases, sizes)
    ours: dict[int, list[Any]] = defaultdict(list)
    theirs: dict[int, list[Any]] = defaultdict(list)
    exported = set()
    for node, stage in stages.items():
        (ours if node in taken else theirs)[stage].append(node)
        sources = (bases.get(x, x) for x in node.all_input_nodes)
        exported |= {x for x in sources if node not in taken or stages[x] != stage}

    whole, caches = _Copy(bases), _caches(graph, written)
    for stage in sorted(ours.keys() | theirs.keys()):
        if outputs := [node for node in ours[stage] if node in exported]:
            inside, inputs = _reached(ours[stage], bases)
            names = _symbols_of(inside + inputs)
            inputs = list(dict.fromkeys([*(symbols[name] for name in names), *inputs]))
            part = Part(
                _part_of(ours[stage], inputs, outputs, bases),
                [_symbol(name, n, symbols[name]) for n, name in enumerate(names)],
                [n for n, x in enumerate(inputs) if x in prepared and not form_of(x).symbols],
                {n: inputs.index(caches[x]) for n, x in enumerate(outputs) if x in caches},
                backend,
                report,
            )
            module.add_module(name := f"part_{stage}", part)
            report.parts += 1
            call = whole.graph.call_module(name, tuple(map(whole.of, inputs)))
            for n, node in enumerate(outputs):
                whole.nodes[node] = whole.graph.call_function(operator.getitem, (call, n))
        for node in theirs[stage]:
            whole.of(node)
    return GraphModule(module, whole.graph)
