"""The ways in which pooling and reductions combine elements."""

import operator
from collections.abc import Callable, Sequence

from ..codegen import Vec
from ..codegen.elementary import strict_maximum, strict_minimum

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": strict_maximum,
    "min": strict_minimum,
}


def combine_all(combine: Callable[[Vec, Vec], Vec], values: Sequence[Vec]) -> Vec:
    """Combines in a tree, whose branches the CPU can work on at once."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(combine_all(combine, values[:half]), combine_all(combine, values[half:]))
