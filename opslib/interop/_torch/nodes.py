"""The nodes of an ATen graph whose shapes are known: which of them opslib takes, and as what."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from opslib._core.tensor_info import FLOAT32, TensorInfo
from opslib._errors import ModelError, OpslibError
from .._ir.values import Value, placeholder
from .arguments import Arguments
from .converters import CONVERTERS, VIEWS
from .memory import overlaps_itself

# opslib writes out an expanded tensor, which in PyTorch takes no memory however large it is.
_MAX_EXPANDED_SIZE = 2**26


def example_of(node: Node) -> Any:
    """Returns a fake tensor with the shape, strides and dtype of the node's first result."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def info_of(node: Node) -> TensorInfo:
    x = example_of(node)
    is_plain = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_cpu
    if not is_plain or x.dtype != torch.float32 or not all(type(n) is int and n for n in x.shape):
        raise ModelError(f"{node} is not a float32 tensor of a known, non-empty shape")
    if not all(type(n) is int for n in x.stride()):
        raise ModelError(f"{node} has strides that depend on data")
    if x.numel() > _MAX_EXPANDED_SIZE and overlaps_itself(x.shape, x.stride()):
        raise ModelError(f"{node} is too large to write out")
    return TensorInfo(tuple(x.shape), FLOAT32)


def name_of(node: Node) -> str:
    if not isinstance(node.target, torch._ops.OpOverload):
        return ""
    return str(node.target).removeprefix("aten.").removesuffix(".default")


def is_view(node: Node) -> bool:
    return name_of(node) in (*VIEWS, "as_strided")


def only_restrides(node: Node, x: Any) -> bool:
    """Whether the node is an `as_strided` that leaves each element of ``x`` where it is.

    PyTorch uses that to mark a tensor as channels-last, by the strides of its axes of size one.
    """
    if name_of(node) != "as_strided" or len(node.args) != 3 or node.kwargs:
        return False
    _, shape, strides = node.args
    axes = zip(shape, strides, x.stride(), strict=True)
    return tuple(shape) == x.shape and all(size == 1 or new == old for size, new, old in axes)


def _is_first_result(node: Node) -> bool:
    return node.target is operator.getitem and node.args[1] == 0


def converted(node: Node, value_of: Callable[[Node], Value]) -> Value:
    if _is_first_result(node) or name_of(node) == "as_strided":
        return value_of(node.args[0])
    arguments = Arguments(node, value_of)
    result = CONVERTERS[name_of(node)](arguments)
    arguments.refuse_unread()
    return result


def _converts(node: Node) -> bool:
    if name_of(node) not in CONVERTERS and not is_view(node):
        return False
    is_single = isinstance(node.meta["val"], torch.Tensor)
    if not is_single and not all(map(_is_first_result, node.users)):
        return False
    try:
        info, operands = info_of(node), {x: info_of(x) for x in node.all_input_nodes}
        if name_of(node) == "as_strided":
            return only_restrides(node, example_of(node.args[0]))
        return converted(node, lambda x: placeholder("", operands[x])).info == info
    except OpslibError:
        return False


def supported_nodes(graph: Graph) -> set[Node]:
    nodes = set(filter(_converts, graph.nodes))
    return nodes | {user for node in nodes for user in node.users if _is_first_result(user)}
