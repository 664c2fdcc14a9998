"""Cases of element-wise operators."""

from typing import Any, get_args

from hypothesis import strategies as st

from ... import ops
from ..._tensor_info import (
    FLOATS,
    INT32,
    QUANTIZED,
    REALS,
    DType,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
)
from ...ops.binary import Kind
from .._case import Case
from .._strategies import quantizations, shapes, tensor_infos, tensors
from .common import activations, fused_activations, fused_clamps, numeric, requantized


def activation(draw: st.DrawFn, dtype: DType) -> Case:
    src = numeric(draw, dtype)
    if dtype == INT32:
        functions: list[Any] = ["abs", "square", "relu", "relu6", "identity"]
        return Case(ops.Activation(draw(st.sampled_from(functions))), {"src": draw(tensors(src))})
    return Case(
        draw(activations()), {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src)
    )


def binary(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes())

    def operand() -> TensorInfo:
        kept = [1 if draw(st.integers(0, 3)) == 3 else size for size in shape]
        dropped = draw(st.one_of(st.just(0), st.integers(0, len(shape))))
        return numeric(draw, dtype, kept[dropped:])

    lhs, rhs = operand(), operand()
    fused = fused_clamps if dtype == INT32 else fused_activations
    op = ops.Binary(draw(st.sampled_from(get_args(Kind))), activation=draw(fused))
    inputs = {"lhs": draw(tensors(lhs)), "rhs": draw(tensors(rhs))}
    return Case(op, inputs, lhs=lhs, rhs=rhs, dst=requantized(draw, lhs, required=True))


def _any_quantization(draw: st.DrawFn, dtype: DType, shape: tuple[int, ...]) -> QuantizationInfo:
    axis = draw(st.sampled_from([None, None, *range(len(shape))]))
    return draw(quantizations(dtype, shape, axis))


def quantize(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes())
    src = TensorInfo(
        shape, dtype, None if dtype in FLOATS else _any_quantization(draw, dtype, shape)
    )
    stored = draw(st.sampled_from(QUANTIZED))
    dst = OutputInfo(stored, _any_quantization(draw, stored, shape))
    return Case(ops.Quantize(), {"src": draw(tensors(src))}, src=src, dst=dst)


def dequantize(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes())
    src = TensorInfo(shape, dtype, _any_quantization(draw, dtype, shape))
    dst = OutputInfo(draw(st.sampled_from(FLOATS)))
    return Case(ops.Dequantize(), {"src": draw(tensors(src))}, src=src, dst=dst)


def cast(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype]))
    return Case(ops.Cast(draw(st.sampled_from(REALS))), {"src": draw(tensors(src))}, src=src)
