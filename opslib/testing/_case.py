"""One test case, and the decorators that give an operator its strategy and its tolerance."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from hypothesis.strategies import DrawFn

from opslib import reference
from opslib._core.arrays import Array
from opslib._core.operator import Infos, Operator, Request, resolve
from opslib._core.registry import Registry
from opslib._core.tensor_info import DType, TensorInfo


class Case:
    """Takes the arguments of `reference.run`. ``infos`` then describes every slot in full."""

    op: Operator
    inputs: dict[str, Array]
    infos: Infos

    def __init__(self, op: Operator, inputs: Mapping[str, Array], /, **infos: Request) -> None:
        arrays = {slot: np.array(array, order="C") for slot, array in inputs.items()}
        described = {slot: TensorInfo.of(array) for slot, array in arrays.items()}
        self.op, self.inputs, self.infos = op, arrays, resolve(op, described | infos)

    @cached_property
    def expected(self) -> dict[str, Array]:
        """The reference's outputs."""
        return reference.run(self.op, self.inputs, **self.infos)

    def __repr__(self) -> str:
        with np.printoptions(threshold=40, edgeitems=2):
            inputs = "".join(f"\n  {slot} = {array!r}" for slot, array in self.inputs.items())
        infos = "".join(f"\n  {slot}: {info}" for slot, info in self.infos.items())
        return f"Case of {self.op}{infos}{inputs}"


Draw = Callable[[DrawFn, DType], Case]


class Strategy(NamedTuple):
    """How to draw a case for a dtype of the operator's first input, and which dtypes those are."""

    draw: Draw
    dtypes: Sequence[DType]


STRATEGIES: dict[type[Operator], Strategy] = {}


def strategy_for(kind: type[Operator], dtypes: Sequence[DType]) -> Callable[[Draw], Draw]:
    return lambda draw: STRATEGIES.setdefault(kind, Strategy(draw, dtypes)).draw


# A tolerance takes a case and an output slot. It gives the interval that each element must lie in,
# or None if the output must equal the reference's, as it must for an operator without a tolerance.
tolerance_for = Registry({Operator: lambda case, slot: None})
