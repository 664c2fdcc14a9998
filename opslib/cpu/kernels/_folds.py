"""The ways in which pooling and reductions combine elements."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ..._tensor_info import DType
from ..codegen import Vec
from ..codegen.elementary import strict_maximum, strict_minimum

COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": strict_maximum,
    "min": strict_minimum,
}


def identity(fold: str, dtype: DType) -> float:
    """The value that changes nothing when it is combined with another."""
    if fold in ("sum", "prod"):
        return int(fold == "prod")
    if dtype.kind == "f":
        return -math.inf if fold == "max" else math.inf
    return np.iinfo(dtype).min if fold == "max" else np.iinfo(dtype).max


def combine_all(fold: str, values: Sequence[Vec]) -> Vec:
    """Combines in a tree, whose branches the CPU can work on at once."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return COMBINE[fold](combine_all(fold, values[:half]), combine_all(fold, values[half:]))
