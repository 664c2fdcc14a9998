"""ONNX's products, and its operators on images."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import FLOAT16, INT64, OutputInfo
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import TO_NHWC, permute, reshape, through_nhwc
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, counted, in_float32, require_broadcast
from ._movement import gathered


def in_plane(values: Sequence[Any] | None, default: Any) -> tuple[Any, ...]:
    """One value for each of two axes. A row is an image one cell high."""
    return (default, default, *(values or ()))[-2:]


def _per_axis(call: Call, name: str, default: int, each: int = 1) -> Sequence[int]:
    """An attribute with ``each`` numbers for each spatial axis, none below ``default``."""
    count = each * (call.ranked(0, 3).ndim - 2)
    values = counted(name, call.get(name) or [default] * count, count)
    if min(values) < default:
        raise ModelError(f"{name} must be at least {default}, got {values}")
    return values


def _auto_pad(call: Call) -> str:
    return call.choice("auto_pad", ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")) or "NOTSET"


def _halves(total: int, call: Call) -> tuple[int, int]:
    lesser = total // 2
    upper = _auto_pad(call) == "SAME_UPPER"
    return (lesser, total - lesser) if upper else (total - lesser, lesser)


def _geometry(call: Call, taps: Sequence[int]) -> tuple[dict[str, Any], list[int]]:
    """The stride, dilation and explicit padding of a window, and how far it reaches."""
    stride, dilation = (in_plane(_per_axis(call, name, 1), 1) for name in ("strides", "dilations"))
    if list(taps) != (stated := call.get("kernel_shape") or list(taps)):
        raise ModelError(f"kernel_shape is {stated}, but the weights have {list(taps)}")
    pads = _per_axis(call, "pads", 0, each=2)
    if any(pads) and _auto_pad(call) != "NOTSET":
        raise ModelError("pads cannot be given together with auto_pad")
    ends = in_plane(pads[: len(pads) // 2], 0), in_plane(pads[len(pads) // 2 :], 0)
    reaches = [d * (k - 1) + 1 for d, k in zip(dilation, in_plane(taps, 1), strict=True)]
    padding = list(zip(*ends, strict=True))
    return {"stride": stride, "dilation": dilation, "padding": padding}, reaches


def _is_same(call: Call) -> bool:
    return _auto_pad(call).startswith("SAME")


def _window(call: Call, x: Value, taps: Sequence[int]) -> dict[str, Any]:
    window, reaches = _geometry(call, taps)
    if _is_same(call):
        window["padding"] = [
            _halves(max(0, (ceil_div(size, step) - 1) * step + reach - size), call)
            for size, step, reach in zip(x.shape[1:3], window["stride"], reaches, strict=True)
        ]
    return window


def convolve(
    call: Call, x: Value, weights: Value, bias: Value | None, dst: OutputInfo | None = None
) -> Value:
    counted("the shape of the weights", weights.shape, x.ndim)

    def layer(images: Value) -> Value:
        op = ops.Conv2d(groups=call.get("group", 1), **_window(call, images, weights.shape[2:]))
        return apply(
            op, images, weights=permute(forms.as_planes(weights), TO_NHWC), bias=bias, dst=dst
        )

    return through_nhwc(layer, x)


def _transposed_convolution(call: Call) -> Value:
    rank = call[0].ndim

    def layer(images: Value) -> Value:
        groups, planes = call.get("group", 1), forms.as_planes(call.ranked(1, rank, rank))
        weights = forms.filters_first(planes, groups)
        window, reaches = _geometry(call, call[1].shape[2:])
        extra = list(in_plane(_per_axis(call, "output_padding", 0), 0))
        if (shape := call.get("output_shape")) or _is_same(call):
            # The shape may come with the batch and the channels before it.
            sizes = shape and counted("output_shape", shape[2 * (len(shape) == rank) :], rank - 2)
            if sizes and min(sizes) < 1:
                raise ModelError(f"output_shape must be positive, got {shape}")
            given = in_plane(sizes, None)
            for axis, (size, step) in enumerate(
                zip(images.shape[1:3], window["stride"], strict=True)
            ):
                excess = (
                    step * (size - 1) + extra[axis] + reaches[axis] - (given[axis] or size * step)
                )
                window["padding"][axis] = _halves(max(excess, 0), call)
                extra[axis] += max(-excess, 0)
        op = ops.ConvTranspose2d(groups=groups, output_padding=extra, **window)
        return apply(op, images, weights=weights, bias=call.optional(2))

    return through_nhwc(layer, call[0])


def _pool(kind: Any, call: Call) -> Value:
    # It orders MaxPool's indices, an output that is refused.
    call.ignore("storage_order")

    def layer(images: Value) -> Value:
        taps = counted("kernel_shape", call.get("kernel_shape"), call[0].ndim - 2)
        op = ops.Pool2d(
            kind,
            size=in_plane(taps, 1),
            ceil_mode=call.flag("ceil_mode") and not _is_same(call),
            exclude_padding=not call.flag("count_include_pad"),
            **_window(call, images, taps),
        )
        if images.dtype.kind == "f":
            return apply(op, images)
        return forms.quantized_as(apply(op, forms.quantized_as(images, forms.AS_STORED)), None)

    return through_nhwc(layer, call[0])


def _gemm(call: Call) -> Value:
    alpha, beta, term = call.get("alpha", 1), call.get("beta", 1), call.optional(2)
    lhs, rhs = call[0], call.ranked(1, 2, 2)
    flips = call.flag("transA"), call.flag("transB")
    is_layer = rhs.is_constant and lhs.ndim == 2 and lhs.dtype.kind == "f" and not flips[0]
    weights, bias = rhs if flips[1] else permute(rhs, (1, 0)), None
    if is_layer and term is not None and term.shape == weights.shape[:1] and alpha == beta == 1:
        bias, term = term, None
    if lhs.dtype == FLOAT16 and (alpha != 1 or term is not None):
        return in_float32(_gemm, call)
    if is_layer:
        product = apply(ops.FullyConnected(), lhs, weights=weights, bias=bias)
    else:
        product = apply(ops.MatMul(flips[0], transpose_rhs=flips[1]), lhs=lhs, rhs=rhs)
    if lhs.dtype.kind != "f" and any(x % 1 or abs(x) >= 2**31 for x in (alpha, beta)):
        raise ModelError(f"alpha and beta must be values of {lhs.dtype}, got {alpha} and {beta}")
    result = product if alpha == 1 else product * alpha
    if term is None or not beta:
        return result
    require_broadcast(term, product.shape)
    return result + (term if beta == 1 else term * beta)


def _image_numbers(call: Call, indices: Value) -> Value:
    """A column of ``indices`` as floats. One that names no image of the batch is an error."""
    numbers = constant(np.arange(call.ranked(0, 4, 4).shape[0]), call[1].dtype)
    return gathered(ops.Gather(), numbers, reshape(indices, (indices.info.size, 1)), False)


def _roi_align(call: Call) -> Value:
    call.choice("mode", ["avg"])
    mode = call.choice("coordinate_transformation_mode", ("output_half_pixel", "half_pixel"))
    op = ops.RoiAlign(
        (call.get("output_height", 1), call.get("output_width", 1)),
        spatial_scale=call.get("spatial_scale", 1),
        sampling_ratio=call.get("sampling_ratio", 0),
        aligned=mode == "half_pixel",
    )
    rois = forms.concat([_image_numbers(call, call[2]), call[1]], 1)
    return through_nhwc(partial(apply, op, rois=rois), call[0])


def _roi_pool(call: Call) -> Value:
    size = counted("pooled_shape", call.get("pooled_shape"), 2)
    op = ops.RoiPool(size, spatial_scale=call.get("spatial_scale", 1))
    images, boxes = forms.split(call[1], [1, 4], 1)
    rois = forms.concat([_image_numbers(call, forms.cast(images, INT64)), boxes], 1)
    return through_nhwc(partial(apply, op, rois=rois), call[0])


CONVERTERS: dict[str, Converter] = {
    "AveragePool": partial(_pool, "avg"),
    "Conv": lambda call: convolve(call, call[0], call[1], call.optional(2)),
    "ConvTranspose": _transposed_convolution,
    "Gemm": _gemm,
    "MatMul": lambda call: apply(ops.MatMul(), lhs=call[0], rhs=call[1]),
    "MaxPool": partial(_pool, "max"),
    "MaxRoiPool": partial(in_float32, _roi_pool),
    "RoiAlign": partial(in_float32, _roi_align),
}
