"""The operators that a caller of `load` gives for a file's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opslib._core.arguments import ExpectedError
from opslib._core.operator import Operator, name_of
from opslib._core.tensor_info import OutputInfo
from opslib._errors import ModelError, OpslibError
from ._ir.values import Value, apply_all

# An operator, or what makes one from a node's attributes.
OwnConverter = Operator | Callable[..., Operator]
OwnOperators = Mapping[str, OwnConverter]


def own_operators(given: Any) -> dict[str, OwnConverter]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and (isinstance(x, Operator) or callable(x))
        for name, x in given.items()
    ):
        raise ExpectedError("a mapping from names to operators, or to functions that make them")
    return dict(given)


def applied(
    converter: OwnConverter,
    attributes: Mapping[str, Any],
    inputs: Sequence[Value | None],
    requests: Sequence[OutputInfo | None] = (),
) -> list[Value]:
    """A node's inputs and outputs are the operator's, in order."""
    op = _operator(converter, attributes)
    slots = op._slots
    if any(inputs[len(slots.inputs) :]):
        raise ModelError(f"{name_of(op)} takes {len(slots.inputs)} inputs, got {len(inputs)}")
    given = dict(zip(slots.inputs, inputs, strict=False))
    return apply_all(op, **given, **dict(zip(slots.outputs, requests, strict=False)))


def _operator(converter: OwnConverter, attributes: Mapping[str, Any]) -> Operator:
    if isinstance(converter, Operator):
        if attributes:
            raise ModelError(
                f"the attribute {min(attributes)!r} would be ignored by {converter}; "
                "give load a class or a function, which is called with the attributes"
            )
        return converter
    try:
        op = converter(**attributes)
    except OpslibError:
        raise
    except Exception as error:
        raise ModelError(f"its converter raised {error!r}") from error
    if not isinstance(op, Operator):
        raise ModelError(f"its converter must give an operator, got {op!r}")
    return op
