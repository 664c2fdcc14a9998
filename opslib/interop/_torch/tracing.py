"""What AOTAutograd would lose in turning Dynamo's graph into a functional graph of ATen operators.

Some of it is prevented here. Otherwise Dynamo's graph runs as it is, which is eager mode.
"""

import inspect
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from opslib._errors import ModelError
from .memory import is_plain, overlaps_itself, share_memory, storages_in

_DROPOUTS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
)
# These return their operand if there is nothing to do.
_IDLE_METHODS = "to", "contiguous", "float", "long", "bool", "type", "type_as", "cpu"
_OVERLAPPING = "it writes to a tensor whose elements may overlap"


def _tensors_of(node: Any) -> list[Any]:
    """The fake tensors that Dynamo got for a node, with writes and views as in eager mode."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return [x for x in tree_leaves(value) if torch.is_tensor(x)]


def _operands_of(node: Node) -> list[Any]:
    return [x for source in node.all_input_nodes for x in _tensors_of(source)]


def _is_alias(node: Node) -> bool:
    return bool(storages_in(_operands_of(node)) & storages_in(_tensors_of(node)))


def _hints(sizes: Iterable[Any]) -> list[int]:
    """Returns the sizes in the call being compiled, with 2 for any that depends on data."""
    hints = (size if isinstance(size, int) else size.node.hint for size in sizes)
    return [2 if hint is None else hint for hint in hints]


def _is_written(x: Any) -> bool:
    return x.is_inference() or bool(x._version)


def require_traceable(graph: Graph, inputs: Sequence[Any]) -> None:
    unusual = (
        "a tensor is of a subclass, sparse, nested, quantized, or lazily negated or conjugated"
    )
    given = [x for x in inputs if torch.is_tensor(x)]
    if not all(type(x) in (torch.Tensor, torch.nn.Parameter) and is_plain(x) for x in given):
        raise ModelError(unusual)
    for node in graph.nodes:
        for x in _tensors_of(node):
            if not is_plain(x):
                raise ModelError(unusual)
            # AOTAutograd's backward pass cannot be differentiated again.
            if torch.is_grad_enabled() and x.grad_fn is not None:
                raise ModelError(
                    "it needs gradients; use torch.no_grad() or torch.inference_mode()"
                )
            if _is_written(x) and "as_strided" in str(node.target):
                raise ModelError(_OVERLAPPING)
    _refuse_writes_through_overlaps(graph)


def _refuse_writes_through_overlaps(graph: Graph) -> None:
    """Tracing turns a write into a new tensor, which is wrong if elements can alias."""
    suspects: set[Node] = set()
    for node in graph.nodes:
        sources = suspects.intersection(node.all_input_nodes)
        if any(_is_written(x) for source in sources for x in _tensors_of(source)) and _may_write(
            node
        ):
            raise ModelError(_OVERLAPPING)
        overlaps = (overlaps_itself(_hints(x.shape), _hints(x.stride())) for x in _tensors_of(node))
        if any(overlaps) or (sources and _is_alias(node)):
            suspects.add(node)


def _may_write(node: Node) -> bool:
    """An operator that writes returns its operand or nothing, unless it is of another library."""
    if node.op == "output" or (node.op == "call_method" and node.target in _IDLE_METHODS):
        return False
    if (
        getattr(node.target, "namespace", "aten") != "aten"
        or node.meta.get("example_value") is None
    ):
        return True
    return isinstance(node.target, torch._ops.OpOverloadPacket) or any(
        x is y for x in _tensors_of(node) for y in _operands_of(node)
    )


def inactive_dropouts(graph: Graph) -> dict[Node, Node]:
    """Finds the dropouts that return their input itself, which tracing would turn into a copy.

    Gives the input of each such node, and counts a write to the result as a write to that input.
    """
    inputs = {}
    for node in [node for node in reversed(graph.nodes) if node.target in _DROPOUTS]:
        call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        if call.arguments["training"] is False or call.arguments["p"] == 0:
            inputs[node] = call.arguments["input"]
            if any(map(_is_written, _tensors_of(node))):
                torch.autograd.graph.increment_version(_tensors_of(inputs[node]))
    return inputs


def _is_discarded(node: Node) -> bool:
    """Whether the node computes new tensors that nothing reads."""
    is_tuple = isinstance(node.meta.get("example_value"), tuple | list)
    if any(not is_tuple or x.target is not operator.getitem or x.users for x in node.users):
        return False
    return bool(_operands_of(node) and _tensors_of(node)) and not _is_alias(node)


def return_discarded_results(graph: Graph) -> None:
    """Adds unused results to the outputs, or tracing would drop their operators' errors too."""
    kept = [next(iter(node.users), node) for node in graph.nodes if _is_discarded(node)]
    end = graph.output_node()
    end.args = ((*end.args[0], *(x for x in kept if torch.is_tensor(x.meta.get("example_value")))),)


def keeps_strides(graph: Graph, aten_outputs: Sequence[Any]) -> bool:
    """Whether the outputs keep their strides when tracing replaces writes with new tensors."""
    if not any(_is_written(x) for node in graph.nodes for x in _tensors_of(node)):
        return True
    for node, traced in zip(graph.output_node().args[0], aten_outputs, strict=False):
        for x in _tensors_of(node):
            if _hints(x.stride()) != _hints(traced.meta["val"].stride()):
                return False
    return True


def written_aliases(graph: Graph) -> dict[Node, bool]:
    """For each node that reads or makes a written tensor, whether it shares an operand's memory."""
    nodes = filter(_tensors_of, graph.nodes)
    touched = (x for x in nodes if any(map(_is_written, _operands_of(x) + _tensors_of(x))))
    return {node: _is_alias(node) for node in touched}


def can_defer_writes(inputs: Sequence[Any], written: Collection[int]) -> bool:
    """Whether writes to inputs can wait until the end, because no other element aliases them."""
    return not share_memory(inputs, written) and not any(
        overlaps_itself(inputs[n].shape, inputs[n].stride()) for n in written
    )
