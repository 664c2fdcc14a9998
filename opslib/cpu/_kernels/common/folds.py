"""The ways in which pooling and reductions combine elements."""

import operator
from collections.abc import Callable, Sequence

from opslib._core.tensor_info import INT32
from opslib.cpu._codegen import Index, Scalar, Var, Vec, VectorFormula, concat, where
from opslib.cpu._codegen.elementary import strict_maximum, strict_minimum
from opslib.cpu._codegen.values import scalar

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


def fold_each(totals: Sequence[Vec], fold: str) -> Vec:
    """Reduces each vector to one lane of the result. Doing them together saves shuffles."""
    joined, lanes = concat(totals), totals[0].lanes
    while lanes > 1:
        halves = (
            [n for n in range(joined.lanes) if (n % lanes >= lanes // 2) == upper]
            for upper in (False, True)
        )
        joined, lanes = COMBINE[fold](*map(joined.shuffle, halves)), lanes // 2
    return joined


class RunningBest:
    """For argmax and argmin: the best element so far in each lane, and its position."""

    def __init__(self, beats: VectorFormula, element: Vec, position: Index) -> None:
        self.beats, self.element = beats, Var(element)
        self.position = Var(scalar(position).to(INT32).broadcast(element.lanes))

    def update(self, element: Vec, position: Scalar) -> None:
        wins = self.beats(element, self.element.value)
        self.element.value = where(wins, element, self.element.value)
        self.position.value = where(wins, position.to(INT32), self.position.value)
