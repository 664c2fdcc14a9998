"""The arguments of one call of an ATen operator, with a record of those that were read."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from opslib._core.tensor_info import TensorInfo
from opslib._errors import ModelError
from .._ir.values import Value


class Arguments:
    """Has an attribute for each parameter of the operator's schema. Tensors come as values.

    ``result`` is the info that PyTorch gives the first result.
    """

    def __init__(self, node: Node, value_of: Callable[[Node], Any], result: TensorInfo) -> None:
        self.result = result
        parameters = node.target._schema.arguments
        self._defaults = {x.name: x.default_value for x in parameters if x.has_default_value()}
        positional = {x.name: given for x, given in zip(parameters, node.args, strict=False)}
        self._given = self._defaults | positional | dict(node.kwargs)
        self._unread, self._value_of = set(self._given), value_of

    def __getattr__(self, name: str) -> Any:
        self._unread.discard(name)
        return map_arg(self._given[name], self._value_of)

    def ignore(self, *names: str) -> None:
        """Declares that these arguments have no effect on the result's elements."""
        self._unread -= set(names)

    def refuse_unread(self) -> None:
        """A converter that overlooks an argument is right only for that argument's default."""
        for name in sorted(self._unread):
            if name not in self._defaults or self._given[name] != self._defaults[name]:
                raise ModelError(f"{name}={self._given[name]!r} is not supported")


Converter = Callable[[Arguments], Value | list[Value]]
