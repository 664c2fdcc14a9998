"""Rewrites an ATen graph so that parts pass no tuples of views, and no tensors for their sizes."""

import operator
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy

from opslib._errors import ModelError
from .nodes import name_of
from .symbols import ON_PROXIES, expression_of, symbols_in, value_at

_aten = torch.ops.aten
_SPLITS = "split.Tensor", "unsafe_split.Tensor", "split_with_sizes", "unbind.int"


def separate_splits(graph: Graph) -> None:
    """Each piece that is used becomes a slice or a selection of its own."""
    for node in [x for x in graph.nodes if name_of(x) in _SPLITS]:
        if node.kwargs or len(node.all_input_nodes) > 1:
            continue
        if any(user.target is not operator.getitem for user in node.users):
            continue
        source, *rest = node.args
        is_unbound = name_of(node) == "unbind.int"
        sizes = 1 if is_unbound else rest.pop(0)
        axis, count = (*rest, 0)[0], len(node.meta["val"])
        starts = [0, *accumulate([sizes] * count if isinstance(sizes, int) else sizes)]
        for user in list(node.users):
            number = user.args[1] % count
            user.target = _aten.select.int if is_unbound else _aten.slice.Tensor
            user.args = source, axis, *starts[number : number + 2 - is_unbound]
        graph.erase_node(node)


def symbol_nodes(graph: Graph) -> dict[Any, Node]:
    """Finds or makes a node for each symbol that the graph's inputs tell."""
    inputs = graph.find_nodes(op="placeholder")
    found: dict[Any, Node] = {}
    for node in inputs:
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            found.setdefault(expression_of(value), node)
    for node in (x for x in inputs if torch.is_tensor(x.meta.get("val"))):
        x = node.meta["val"]
        for ask, sizes in (_aten.sym_size.int, x.shape), (_aten.sym_stride.int, x.stride()):
            for axis, size in enumerate(sizes):
                symbol = expression_of(size)
                if getattr(symbol, "is_Symbol", False) and symbol not in found:
                    with graph.inserting_after(inputs[-1]):
                        found[symbol] = graph.call_function(ask, (node, axis))
                    found[symbol].meta["val"] = size
    return {x: node for x, node in found.items() if getattr(x, "is_Symbol", False)}


def compute_sizes_first(graph: Graph, symbols: dict[Any, Node]) -> set[Node]:
    """Computes each size from the symbols, before anything else. Gives the nodes that do so."""
    originals, sizes = list(graph.nodes), set(symbols.values())
    first = next(x for x in originals if x.op != "placeholder" and x not in sizes)
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    known: dict[Any, Any] = {symbol: Proxy(node, tracer) for symbol, node in symbols.items()}
    replaced = []
    for node in originals:
        if not isinstance(value := node.meta.get("val"), torch.SymInt) or node in sizes:
            continue
        try:
            if not symbols.keys() >= set(symbols_in(expression := expression_of(value))):
                continue
        except ModelError:
            continue
        if node.op != "placeholder" and not node.is_impure():
            with graph.inserting_before(first):
                size = value_at(expression, known, ON_PROXIES)
                own = graph.call_function(operator.pos, (getattr(size, "node", size),))
            own.meta["val"] = value
            node.replace_all_uses_with(own)
            replaced.append(node)
        elif node.op == "placeholder":
            sizes.add(node)
    for node in replaced:
        graph.erase_node(node)
    return sizes | set(graph.nodes).difference(originals)
