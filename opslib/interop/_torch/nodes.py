"""The nodes of an ATen graph whose shapes are known: which of them opslib takes, and as what."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._errors import ModelError, OpslibError
from ..._tensor_info import FLOAT32, TensorInfo
from .._values import Value, placeholder
from .converters import CONVERTERS


def example_of(node: Node) -> Any:
    """A tensor without data, like the node's first result."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def info_of(node: Node) -> TensorInfo:
    x = example_of(node)
    is_plain = isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_cpu
    if not is_plain or x.dtype != torch.float32 or not all(type(n) is int and n for n in x.shape):
        raise ModelError(f"{node} is not a float32 tensor of a known, non-empty shape")
    return TensorInfo(tuple(x.shape), FLOAT32)


def _is_first_result(node: Node) -> bool:
    return node.target is operator.getitem and node.args[1] == 0


def _only_restrides(node: Node) -> bool:
    """PyTorch marks a tensor as channels-last by the strides of its axes of size one."""

    def places(x: Any) -> object:
        steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if size != 1]
        return x.shape, steps, x.storage_offset()

    return _name_of(node) == "as_strided" and places(example_of(node)) == places(
        example_of(node.args[0])
    )


def converted(node: Node, value_of: Callable[[Node], Value]) -> Value:
    if _is_first_result(node) or _only_restrides(node):
        return value_of(node.args[0])
    parameters = node.target._schema.arguments
    rest = (node.kwargs.get(x.name, x.default_value) for x in parameters[len(node.args) :])
    return CONVERTERS[_name_of(node)](*map_arg([*node.args, *rest], value_of))


def _name_of(node: Node) -> str:
    if not isinstance(node.target, torch._ops.OpOverload):
        return ""
    return str(node.target).removeprefix("aten.").removesuffix(".default")


def _converts(node: Node) -> bool:
    if _name_of(node) not in CONVERTERS and not _only_restrides(node):
        return False
    if not isinstance(node.meta.get("val"), torch.Tensor) and not all(
        map(_is_first_result, node.users)
    ):
        return False
    try:
        return converted(node, lambda x: placeholder("", info_of(x))).info == info_of(node)
    except (OpslibError, TypeError):
        return False


def _is_view(node: Node) -> bool:
    return bool(node.target.is_view) or _name_of(node) == "_unsafe_view"


def supported_nodes(graph: Graph) -> set[Node]:
    supported: set[Node] = set()
    for node in reversed(graph.nodes):
        # A view that PyTorch gets to see must share its base's memory, so PyTorch makes it.
        if _converts(node) and (not _is_view(node) or supported.issuperset(node.users)):
            supported |= {node, *filter(_is_first_result, node.users)}
    return supported
