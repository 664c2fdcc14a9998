"""Comparing two tensors, and choosing between them."""

from dataclasses import dataclass
from typing import Literal, get_args

from .._arguments import choice
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import BOOL, FLOATS, REALS, OutputInfo, TensorInfo
from ._rules import broadcast, require_type, result_like
from .activation import INTEGERS
from .binary import PAIRWISE, paired_shape

Relation = Literal["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


@dataclass(frozen=True, repr=False)
class Compare(Operator):
    """Whether ``lhs`` stands in ``relation`` to ``rhs``, broadcast as in NumPy.

    Quantized elements compare by their real values. Only ``"not_equal"`` holds for NaN.
    """

    relation: Relation = parameter(choice(get_args(Relation)))

    _slots = PAIRWISE

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        require_type(self, "lhs", lhs, plain=(*FLOATS, *INTEGERS, BOOL))
        return {"dst": TensorInfo(paired_shape(self, lhs, rhs), BOOL)}


@dataclass(frozen=True, repr=False)
class Select(Operator):
    """``lhs`` where ``condition`` is true and ``rhs`` elsewhere, broadcast as in NumPy."""

    _slots = Slots(
        inputs=("condition", "lhs", "rhs"), in_place=(("condition", "dst"), *PAIRWISE.in_place)
    )

    def _infer(
        self, condition: TensorInfo, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo
    ) -> Infos:
        require_type(self, "condition", condition, plain=(BOOL,), quantized=())
        require_type(self, "lhs", lhs, plain=REALS)
        if (shape := broadcast(condition.shape, paired_shape(self, lhs, rhs))) is None:
            expected = f"of a shape that broadcasts with {lhs} and {rhs}"
            raise self._error("condition", expected=expected, got=condition)
        alike = (lhs.dtype, lhs.quantization) == (rhs.dtype, rhs.quantization)
        return {"dst": result_like(self, lhs, dst, shape, lhs.quantization if alike else None)}
