"""Symbolic sizes. Any question to a SymInt adds a guard, so only its expression is read."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from opslib._core.sizes import size_max, size_min
from opslib._errors import ModelError

# An int, or a sympy expression of Symbols.
Expression = Any
Operations = Mapping[str, Callable[[Any, Any], Any]]

_OPERATIONS: Operations = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, exponent: math.prod([base] * exponent),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": size_max,
    "Min": size_min,
}
ON_PROXIES: Operations = {**_OPERATIONS, "Max": torch.sym_max, "Min": torch.sym_min}


def expression_of(size: Any) -> Expression:
    if type(size) is int:
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def hint_of(size: Any) -> int | None:
    """The size in the call that is being compiled, unless it depends on data."""
    return size if type(size) is int else size.node.hint


def symbols_in(expression: Expression) -> Iterator[Any]:
    """It raises for an expression that `value_at` cannot compute."""
    if type(expression) is int or expression.is_Integer:
        return
    if expression.is_Symbol:
        yield expression
        return
    is_root = expression.is_Pow and not (expression.exp.is_Integer and expression.exp > 0)
    if type(expression).__name__ not in _OPERATIONS or is_root:
        raise ModelError(f"the size {expression} is not supported")
    for operand in expression.args:
        yield from symbols_in(operand)


def value_at(
    expression: Expression, known: dict[Any, Any], operations: Operations = _OPERATIONS
) -> Any:
    """``known`` has an int or a Size for each symbol, and gains all that is found."""
    if type(expression) is int:
        return expression
    if (value := known.get(expression)) is None:
        if isinstance(expression, sympy.Integer):
            return int(expression)
        operands = [value_at(x, known, operations) for x in expression.args]
        known[expression] = value = reduce(operations[type(expression).__name__], operands)
    return value
