"""ONNX Runtime's operators for weights that are quantized in blocks."""

import math

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import UINT8
from opslib._errors import ModelError
from .._ir import forms
from .._ir.blocks import narrowest, packed_codes, unpacked_nibbles
from .._ir.forms import axis_in, reshape
from .._ir.values import Value, apply, constant
from ._call import Call, Converter
from ._schemas import Schema, runtime_schema

# At this accuracy level, a model permits its activations to be quantized.
_INT8_LEVEL = 4


def _zero_points(given: Value | None, bits: int, shape: tuple[int, int]) -> Value | None:
    """Those that are codes come packed as the weights do, each row in whole bytes."""
    if given is None:
        return None
    if given.dtype != UINT8 or bits == 8:
        return reshape(given, shape)
    return unpacked_nibbles(reshape(given, (shape[0], ceil_div(shape[1], 2))), shape[1])


def _product(call: Call) -> Value:
    bits, filters, depth = call.choice("bits", (4, 8)), call.get("N"), call.get("K")
    quantizes = call.choice("accuracy_level", range(5)) == _INT8_LEVEL
    op = ops.BlockFullyConnected(bits=bits, block=call.get("block_size"), quantize_src=quantizes)
    if call.ranked(0, 1).shape[-1] != depth:
        raise ModelError(f"K is {depth}, but the input has the shape {call[0].shape}")
    shape = filters, ceil_div(depth, call.get("block_size"))
    zeros = _zero_points(call.optional(3), bits, shape)
    return apply(
        op,
        call[0],
        weights=reshape(call[1], (filters, -1)),
        scales=reshape(call[2] if zeros and zeros.dtype != UINT8 else narrowest(call[2]), shape),
        zero_points=zeros,
        bias=call.optional(5),
    )


def _gather(call: Call) -> Value:
    data, indices, scales, zero_points = call.ranked(0, 2), call[1], call[2], call.optional(3)
    bits, block = call.choice("bits", (4, 8)), call.get("block_size")
    axis, along = (axis_in(call.get(name), data.ndim) for name in ("gather_axis", "quantize_axis"))
    if axis == along or scales.ndim != data.ndim or (not call.has_nibbles and data.dtype != UINT8):
        raise ModelError("it needs blocks across the gathered axis, of 4-bit integers or of uint8")
    # Each line along the quantized axis becomes a row, and the rows of one index are neighbours.
    order = [axis, *(n for n in range(data.ndim) if n not in (axis, along)), along]
    data, scales = (forms.permute(x, order) for x in (data, scales))
    size, *inner, width = data.shape
    shape = size * math.prod(inner), scales.shape[-1]
    weights, zero_points = (
        reshape(data, (shape[0], width)),
        zero_points and forms.permute(zero_points, order),
    )
    if call.has_nibbles:
        zeros = (
            np.zeros(shape, data.dtype) if zero_points is None else zero_points.data.reshape(shape)
        )
        bits, weights, zero_points = packed_codes(weights.data, zeros)
    else:
        width, zero_points = width * 8 // bits, _zero_points(zero_points, bits, shape)
    if inner:
        # Clamping keeps an index that is out of range so, and its product within int64.
        bounded = forms.cast(indices, "int64").combined("max", -size - 1).combined("min", size)
        offsets = constant(np.arange(math.prod(inner)).reshape(inner), bounded.dtype)
        indices = reshape(bounded, (*indices.shape, *[1] * len(inner))) * math.prod(inner) + offsets
    op = ops.BlockGather(bits=bits, block=block, width=width)
    slots = {"weights": weights, "scales": reshape(scales, shape), "zero_points": zero_points}
    rows, rank = apply(op, **slots, indices=indices), call[1].ndim
    places = [
        [*range(rank)] if n == axis else [rank - 1 + order.index(n)] for n in range(len(order))
    ]
    return forms.permute(rows, [n for place in places for n in place])


CONTRIB: dict[str, tuple[Converter, Schema]] = {
    "GatherBlockQuantized": (
        _gather,
        runtime_schema(
            3,
            "data:byte indices:index scales zero_points:byte",
            bits=4,
            block_size=128,
            gather_axis=0,
            quantize_axis=1,
        ),
    ),
    "MatMulNBits": (
        _product,
        runtime_schema(
            3,
            "A B:uint8 scales zero_points:any g_idx:int32 bias",
            K=int,
            N=int,
            block_size=int,
            bits=4,
            accuracy_level=0,
            weight_prepacked=0,
        ),
    ),
}
