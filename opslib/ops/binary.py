"""Element-wise arithmetic on two tensors."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from .._arguments import choice
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import BOOL, FLOATS, QUANTIZED, OutputInfo, TensorInfo
from ._rules import broadcast, require_type, result_like
from .activation import INTEGERS, Fused, clamp_range, fused_form

Kind = Literal[
    "add",
    "sub",
    "mul",
    "div",
    "min",
    "max",
    "squared_difference",
    "pow",
    "prelu",
    "mod",
    "fmod",
    "trunc_div",
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right",
]

# The kinds that take no real numbers, and those that take bool.
INTEGER_KINDS = ("trunc_div", "and", "or", "xor", "shift_left", "shift_right")
BOOL_KINDS = ("and", "or", "xor", "min", "max")

PAIRWISE = Slots(inputs=("lhs", "rhs"), in_place=(("lhs", "dst"), ("rhs", "dst")))


@dataclass(frozen=True, repr=False)
class Binary(Operator):
    """``lhs`` and ``rhs`` combined element by element, broadcast as in NumPy."""

    kind: Kind = parameter(choice(get_args(Kind)))
    _: KW_ONLY
    activation: Fused = parameter(fused_form, None)

    _slots = PAIRWISE

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        floats, quantized = ((), ()) if self.kind in INTEGER_KINDS else (FLOATS, QUANTIZED)
        exact = (*INTEGERS, BOOL) if self.kind in BOOL_KINDS else INTEGERS
        require_type(self, "lhs", lhs, plain=floats + exact, quantized=quantized)
        shape = paired_shape(self, lhs, rhs)
        if lhs.dtype == BOOL and self.activation is not None:
            raise self._error("activation", expected="left out for bool", got=self.activation)
        if lhs.dtype in exact and not lhs.quantization and clamp_range(self.activation) is None:
            expected = f"a clamp for {lhs.dtype}"
            raise self._error("activation", expected=expected, got=self.activation)
        selects = self.kind in ("min", "max") and lhs.quantization == rhs.quantization
        return {"dst": result_like(self, lhs, dst, shape, lhs.quantization if selects else None)}


def paired_shape(op: Operator, lhs: TensorInfo, rhs: TensorInfo) -> tuple[int, ...]:
    """What both broadcast to. Either both are quantized, or they have the same dtype."""
    if lhs.quantization:
        require_type(op, "rhs", rhs, plain=())
    else:
        require_type(op, "rhs", rhs, plain=(lhs.dtype,), quantized=())
    if (shape := broadcast(lhs.shape, rhs.shape)) is None:
        raise op._error("rhs", expected=f"of a shape that broadcasts with {lhs}", got=rhs)
    return shape
