"""Running Dynamo's graph as it is, which is eager mode, and comparing a compiled one with it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from .memory import extent, storages_in


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def run_eagerly(function: Callable[..., Any], *inputs: Any) -> Any:
    """Calls ``function``. An error skips the graph's ``with`` exits, so this restores the modes."""
    has_gradients, depth = torch.is_grad_enabled(), _autocast_depth()
    casts, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        return function(*inputs)
    except BaseException:
        torch.set_grad_enabled(has_gradients)
        torch.set_autocast_enabled("cpu", casts)
        torch.set_autocast_dtype("cpu", dtype)
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


class _AliasCheck(Interpreter):  # type: ignore[misc]
    def __init__(self, module: GraphModule, aliases: Mapping[Node, bool]) -> None:
        super().__init__(module)
        self.extra_traceback, self._aliases, self.holds = False, aliases, True

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if node in self._aliases:
            operands = storages_in([self.env[x] for x in node.all_input_nodes])
            self.holds &= self._aliases[node] == bool(operands & storages_in(result))
        return result


def _copy(x: Any) -> Any:
    if not x.numel():
        return x
    size = x.storage_offset() + extent(x.shape, x.stride())
    storage = x.detach().as_strided([size], [1], 0).clone()
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _layouts(
    function: Callable[..., Any], inputs: Sequence[Any], written: Collection[int]
) -> object:
    """Returns the aliasing, dtypes and strides of a call's results. It writes only to copies."""
    copies = [_copy(x) if n in written else x for n, x in enumerate(inputs)]
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        tensors = [x for x in (*copies, *function(*copies)) if torch.is_tensor(x)]
    numbers: dict[int, int] = {}
    owners = [numbers.setdefault(x.untyped_storage()._cdata, len(numbers)) for x in tensors]
    return owners, [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in tensors]


def agrees_with_eager(
    compiled: Callable[..., Any],
    module: GraphModule,
    inputs: Sequence[Any],
    written: Collection[int],
    aliases: Mapping[Node, bool],
) -> bool:
    """Whether the compiled graph and eager mode give results the same dtypes, strides and aliasing.

    Tracing decides by fake strides whether `reshape` and `contiguous` copy, and those can be wrong.
    ``aliases`` says for some nodes whether they were traced as sharing an operand's memory.
    """
    actual, eager = _layouts(compiled, inputs, written), _AliasCheck(module, aliases)
    return actual == run_eagerly(_layouts, eager.run, inputs, written) and eager.holds
