"""Element-wise arithmetic on two tensors."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from .._arguments import choice
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import FLOATS, INT32, OutputInfo, TensorInfo
from ._rules import broadcast, require_type, result_like
from .activation import Fused, clamp_range, fused_form

Kind = Literal["add", "sub", "mul", "div", "min", "max", "squared_difference"]


@dataclass(frozen=True, repr=False)
class Binary(Operator):
    """``lhs`` and ``rhs`` combined element by element, broadcast as in NumPy."""

    kind: Kind = parameter(choice(get_args(Kind)))
    _: KW_ONLY
    activation: Fused = parameter(fused_form, None)

    _slots = Slots(inputs=("lhs", "rhs"), in_place=(("lhs", "dst"), ("rhs", "dst")))

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        require_type(self, "lhs", lhs, plain=(*FLOATS, INT32))
        if lhs.quantization:
            require_type(self, "rhs", rhs, plain=())
        else:
            require_type(self, "rhs", rhs, plain=(lhs.dtype,), quantized=())
        if lhs.dtype == INT32 and clamp_range(self.activation) is None:
            raise self._error("activation", expected="a clamp for int32", got=self.activation)
        if (shape := broadcast(lhs.shape, rhs.shape)) is None:
            raise self._error("rhs", expected=f"of a shape that broadcasts with {lhs}", got=rhs)
        selects = self.kind in ("min", "max") and lhs.quantization == rhs.quantization
        return {"dst": result_like(self, lhs, dst, shape, lhs.quantization if selects else None)}
