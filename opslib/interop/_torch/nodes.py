"""The nodes of an ATen graph: which of them opslib takes, and as what."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from opslib._core.tensor_info import TensorInfo
from opslib._errors import ModelError, OpslibError
from .._ir.values import Value, placeholder
from .arguments import Arguments
from .converters import CONVERTERS, VIEWS
from .memory import DTYPES, Layout, overlaps_itself
from .symbols import Expression, expression_of, hint_of, symbols_in, value_at

# opslib writes out an expanded tensor, which in PyTorch takes no memory however large it is.
_MAX_EXPANDED_SIZE = 2**26


class Form(NamedTuple):
    """What tracing says of a tensor. It holds nothing of PyTorch's fake tensors."""

    dtype: Any
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]

    def info_at(self, known: dict[Any, Any]) -> TensorInfo:
        return TensorInfo([value_at(x, known) for x in self.shape], DTYPES[self.dtype])

    def layout_at(self, known: dict[Any, Any]) -> Layout:
        shape, strides = (tuple([value_at(x, known) for x in sizes]) for sizes in self[1:])
        return Layout.of(self.dtype, shape, strides)

    @property
    def symbols(self) -> set[Any]:
        return {symbol for x in self.shape + self.strides for symbol in symbols_in(x)}


def form_of(node: Node) -> Form:
    """That of the node's first result."""
    if "form" not in node.meta:
        x = node.meta.get("val")
        x = x[0] if isinstance(x, tuple | list) and x else x
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.is_cpu:
            raise ModelError("a tensor is not a dense one on the CPU, or a number comes from data")
        if x.dtype not in DTYPES:
            raise ModelError(f"the dtype {x.dtype} is not supported")
        sizes = (tuple(map(expression_of, each)) for each in (x.shape, x.stride()))
        node.meta["form"] = Form(x.dtype, *sizes)
    return node.meta["form"]  # type: ignore[no-any-return]


def name_of(node: Node) -> str:
    if not isinstance(node.target, torch._ops.OpOverload):
        return ""
    return str(node.target).removeprefix("aten.").removesuffix(".default")


def is_view(node: Node) -> bool:
    return name_of(node) in (*VIEWS, "as_strided")


def only_restrides(given: tuple[Any, ...], shape: Any, strides: Any) -> bool:
    """Whether an `as_strided` with these arguments leaves each element of its source where it is.

    PyTorch uses that to mark a tensor as channels-last, by the strides of its axes of size one.
    """
    if len(given) != 3 or tuple(given[1]) != tuple(shape):
        return False
    return all(n == 1 or new == old for n, new, old in zip(shape, given[2], strides, strict=True))


def converted(node: Node, value_of: Callable[[Node], Any], known: dict[Any, Any]) -> Any:
    """A Value, or a list of them for a node with several results. ``known`` has the symbols."""
    if node.target is operator.getitem:
        return value_of(node.args[0])[node.args[1]]
    if name_of(node) == "as_strided":
        return value_of(node.args[0])
    arguments = Arguments(node, value_of, form_of(node).info_at(known))
    result = CONVERTERS[name_of(node)](arguments)
    arguments.refuse_unread()
    first = result if isinstance(result, Value) else result[0]
    if first.info != arguments.result:
        raise ModelError(f"it would give {first.info}, where PyTorch gives {arguments.result}")
    return [result] if node.meta["has_several"] and result is first else result


class Support:
    """Tries each node's converter, at the sizes of the call that is being compiled."""

    def __init__(self, graph: Graph, symbols: Mapping[Any, Node], sizes: Collection[Node]) -> None:
        self._hints = {symbol: hint_of(node.meta["val"]) for symbol, node in symbols.items()}
        self._sizes = sizes
        for node in (x for x in sizes if "val" in x.meta):
            node.meta["size"] = expression_of(node.meta["val"])
        self.nodes: set[Node] = set()
        # Why each of PyTorch's operators is not among those.
        self.reasons: dict[Node, str] = {}
        for node in graph.nodes:
            if node in sizes or not (
                name_of(node) or isinstance(node.target, torch._ops.OperatorBase)
            ):
                continue
            try:
                self.nodes.update(self._tried(node))
            except OpslibError as error:
                self.reasons[node] = str(error)

    def _tried(self, node: Node) -> list[Node]:
        """The node, and those that pick its results."""
        if name_of(node) not in CONVERTERS and not is_view(node):
            raise ModelError("opslib lacks this operator")
        self._checked_info(node)
        # A cache that grows starts as an empty tensor.
        known, may_be_empty = dict(self._hints), name_of(node) == "cat"
        operands = {
            x: value_at(x.meta["size"], known)
            if x in self._sizes
            else placeholder("", self._checked_info(x, may_be_empty))
            for x in node.all_input_nodes
        }
        if name_of(node) == "as_strided":
            given = torch.fx.map_arg(node.args, lambda x: x.meta.get("size"))
            if node.kwargs or not only_restrides(given, *form_of(node.args[0])[1:]):
                raise ModelError("it reads the storage in its own way")
        node.meta["has_several"] = has_several = isinstance(node.meta["val"], tuple | list)
        results = converted(node, operands.__getitem__, known)
        picks = [*node.users] if has_several else []
        for pick in picks:
            if pick.target is not operator.getitem or not 0 <= pick.args[1] < len(results):
                raise ModelError(f"opslib gives only the first {len(results)} of its results")
            self._checked_info(pick)
        return [node, *picks]

    def _checked_info(self, node: Node, may_be_empty: bool = False) -> TensorInfo:
        form = form_of(node)
        if not form.symbols <= self._hints.keys():
            raise ModelError("a size depends on data")
        layout = form.layout_at(known := dict(self._hints))
        if not all(layout.shape) and not may_be_empty:
            raise ModelError("a tensor is empty")
        if math.prod(layout.shape) > _MAX_EXPANDED_SIZE and overlaps_itself(
            layout.shape, layout.strides
        ):
            raise ModelError("an expanded tensor is too large to write out")
        return form.info_at(known)
