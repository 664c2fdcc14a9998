"""Matrix products."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from .._arguments import boolean
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import INT32, OutputInfo, TensorInfo
from ._products import product_result
from ._rules import Rounding, broadcast, require_rank, require_type, rounding_name
from .activation import Fused, fused_form


@dataclass(frozen=True, repr=False)
class FullyConnected(Operator):
    """``src @ weights.T + bias``, then ``activation``. ``src`` is flattened to (rows, in)."""

    activation: Fused = parameter(fused_form, None)
    _: KW_ONLY
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("src", "weights", "bias"), optional=("bias",))

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_rank(self, "weights", weights, 2, "(out, in)")
        outputs, depth = weights.shape
        if src.ndim < 2 or math.prod(src.shape[1:]) != depth:
            expected = f"(rows, ...) with {depth} elements a row, as weights are {weights.shape}"
            raise self._error("src", expected=expected, got=src)
        result = product_result(
            self,
            src,
            weights,
            bias,
            dst,
            shape=(src.shape[0], outputs),
            terms=depth,
            channel_axis=0,
            activation=self.activation,
        )
        return {"dst": result}


class Matrices(NamedTuple):
    """An operand of MatMul: a batch of matrices, each ``outer`` long and ``depth`` deep."""

    batch: tuple[int, ...]
    outer: int
    depth: int
    depth_is_last: bool


@dataclass(frozen=True, repr=False)
class MatMul(Operator):
    """``lhs @ rhs`` as in NumPy: batch axes broadcast, and a vector's axis is dropped."""

    transpose_lhs: bool = parameter(boolean, False)
    _: KW_ONLY
    transpose_rhs: bool = parameter(boolean, False)
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("lhs", "rhs"))

    def _operands(self, lhs: TensorInfo, rhs: TensorInfo) -> tuple[Matrices, Matrices]:
        def matrices(slot: str, info: TensorInfo, depth_is_last: bool) -> Matrices:
            if info.ndim == 0:
                raise self._error(slot, expected="of rank 1 or more", got=info)
            if info.ndim == 1:
                return Matrices((), 1, info.size, True)
            outer, depth = info.shape[-2:] if depth_is_last else info.shape[:-3:-1]
            return Matrices(info.shape[:-2], outer, depth, depth_is_last)

        return matrices("lhs", lhs, not self.transpose_lhs), matrices(
            "rhs", rhs, self.transpose_rhs
        )

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        left, right = self._operands(lhs, rhs)
        if left.depth != right.depth:
            expected = f"of inner size {left.depth}, to match lhs of shape {lhs.shape}"
            raise self._error("rhs", expected=expected, got=rhs)
        if (shape := broadcast(left.batch, right.batch)) is None:
            expected = f"of batch axes that broadcast with those of lhs, {left.batch}"
            raise self._error("rhs", expected=expected, got=rhs)
        shape += (left.outer,) * (lhs.ndim > 1) + (right.outer,) * (rhs.ndim > 1)
        if lhs.dtype == INT32:
            for slot, info in (("lhs", lhs), ("rhs", rhs)):
                require_type(self, slot, info, plain=(INT32,), quantized=())
            return {"dst": TensorInfo(shape, INT32)}
        channel_axis = rhs.ndim - 1 - self.transpose_rhs if rhs.ndim > 1 else None
        result = product_result(
            self, lhs, rhs, None, dst, shape=shape, terms=left.depth, channel_axis=channel_axis
        )
        return {"dst": result}
