"""ONNX's convolutions and matrix products."""

from typing import Any

from onnx import AttributeProto

from opslib import ops
from opslib._core.tensor_info import HALVES, OutputInfo, kind_of
from opslib._errors import ModelError
from .._ir import forms
from .._ir.einsum import einsum
from .._ir.forms import permute, through_nhwc
from .._ir.values import Value, apply
from ._call import Call, Converter, counted, in_float32, require_broadcast
from ._schemas import Attribute, Schema, runtime_schema, standard_schema
from ._windows import (
    explicit_window,
    in_plane,
    padded_window,
    pads_to_same,
    per_axis,
    split_padding,
)


def convolve(
    call: Call, x: Value, weights: Value, bias: Value | None, dst: OutputInfo | None = None
) -> Value:
    counted("the shape of the weights", weights.shape, x.ndim)

    def layer(images: Value) -> Value:
        op = (ops.Conv3d if x.ndim == 5 else ops.Conv2d)(
            groups=call.get("group", 1), **padded_window(call, images, weights.shape[2:])
        )
        filters = forms.channels_last(forms.as_planes(weights))
        return apply(op, images, weights=filters, bias=bias, dst=dst)

    return through_nhwc(layer, x)


def _transposed_convolution(call: Call) -> Value:
    rank = call.ranked(0, 3, 4).ndim

    def layer(images: Value) -> Value:
        groups, planes = call.get("group", 1), forms.as_planes(call.ranked(1, rank, rank))
        weights = forms.filters_first(planes, groups)
        window, extents = explicit_window(call, call[1].shape[2:])
        extra = list(in_plane(per_axis(call, "output_padding", 0), 0))
        if (shape := call.get("output_shape")) or pads_to_same(call):
            # output_shape may start with the batch size and the channels, which are skipped.
            sizes = shape and counted("output_shape", shape[2 * (len(shape) == rank) :], rank - 2)
            if sizes and min(sizes) < 1:
                raise ModelError(f"output_shape must be positive, got {shape}")
            given = in_plane(sizes, None)
            for axis, step in enumerate(window["stride"]):
                size = images.shape[1 + axis]
                unpadded = step * (size - 1) + extra[axis] + extents[axis]
                excess = unpadded - (given[axis] or size * step)
                window["padding"][axis] = split_padding(max(excess, 0), call)
                extra[axis] += max(-excess, 0)
        op = ops.ConvTranspose2d(groups=groups, output_padding=extra, **window)
        return apply(op, images, weights=weights, bias=call.optional(2))

    return through_nhwc(layer, call[0])


def gemm(call: Call) -> Value:
    alpha, beta, term = call.get("alpha", 1), call.get("beta", 1), call.optional(2)
    lhs, rhs = call[0], call.ranked(1, 2, 2)
    flips = call.flag("transA"), call.flag("transB")
    is_layer = rhs.is_constant and lhs.ndim == 2 and kind_of(lhs.dtype) == "f" and not flips[0]
    weights, bias = rhs if flips[1] else permute(rhs, (1, 0)), None
    if is_layer and term is not None and term.shape == weights.shape[:1] and alpha == beta == 1:
        bias, term = term, None
    if lhs.dtype in HALVES and (alpha != 1 or term is not None):
        return in_float32(gemm, call)
    if is_layer:
        product = apply(ops.FullyConnected(), lhs, weights=weights, bias=bias)
    else:
        product = apply(ops.MatMul(flips[0], transpose_rhs=flips[1]), lhs=lhs, rhs=rhs)
    if kind_of(lhs.dtype) != "f" and any(x % 1 or abs(x) >= 2**31 for x in (alpha, beta)):
        raise ModelError(f"alpha and beta must be values of {lhs.dtype}, got {alpha} and {beta}")
    result = product if alpha == 1 else product * alpha
    if term is None or not beta:
        return result
    require_broadcast(term, product.shape)
    return result + (term if beta == 1 else term * beta)


_FUSED: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Clip": ("clamp", ("min", "max")),
    "HardSigmoid": ("hard_sigmoid", ("alpha", "beta")),
    "LeakyRelu": ("leaky_relu", ("alpha",)),
    "Relu": ("relu", ()),
    "Sigmoid": ("logistic", ()),
    "Tanh": ("tanh", ()),
}


def _fused_convolution(call: Call) -> Value:
    result = convolve(call, call[0], call[1], call.optional(2))
    if (term := call.optional(3)) is not None:
        require_broadcast(term, result.shape)
        result += term
    function, names = _FUSED.get(call.choice("activation", ["", *_FUSED]), ("identity", ()))
    numbers = counted("activation_params", call.get("activation_params", []), len(names))
    return forms.activate(function, result, **dict(zip(names, numbers, strict=True)))


def _fused_schema() -> Schema:
    attributes = {
        **standard_schema("Conv", 11).attributes,
        "activation": Attribute(AttributeProto.STRING),
        "activation_params": Attribute(AttributeProto.FLOATS),
    }
    return Schema(runtime_schema(2, "X W B Z").inputs, attributes)


CONTRIB: dict[str, tuple[Converter, Schema]] = {"FusedConv": (_fused_convolution, _fused_schema())}

CONVERTERS: dict[str, Converter] = {
    "Einsum": lambda call: einsum(call.get("equation"), call.operands),
    "Conv": lambda call: convolve(call, call[0], call[1], call.optional(2)),
    "ConvTranspose": _transposed_convolution,
    "Gemm": gemm,
    "MatMul": lambda call: forms.matmul(call[0], call[1]),
}
