"""One test case: an operator, its infos and its input data."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from .. import reference
from .._arrays import Array
from .._operator import Infos, Operator, Request, resolve
from .._tensor_info import TensorInfo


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
