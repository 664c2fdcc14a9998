"""ONNX's products, and its operators on images."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ..._arrays import ceil_div
from ..._errors import ModelError
from ..._tensor_info import OutputInfo
from .. import _forms as forms
from .._forms import TO_NHWC, axis_in, permute, reshape, through_nhwc
from .._source import supported
from .._values import Value, apply
from ._call import Call, Converter


def _in_plane(values: Sequence[Any] | None, default: Any) -> tuple[Any, ...]:
    """One value for each of two axes. A row is an image one cell high."""
    return (default, default, *(values or ()))[-2:]


def _halves(total: int, call: Call) -> tuple[int, int]:
    lesser = total // 2
    upper = call.get("auto_pad") == "SAME_UPPER"
    return (lesser, total - lesser) if upper else (total - lesser, lesser)


def _geometry(call: Call, taps: Sequence[int]) -> tuple[dict[str, Any], list[int]]:
    """The stride, dilation and explicit padding of a window, and how far it reaches."""
    stride, dilation = (_in_plane(call.get(name), 1) for name in ("strides", "dilations"))
    pads = call.get("pads", []) if call.get("auto_pad", "NOTSET") in ("NOTSET", "") else []
    ends = _in_plane(pads[: len(pads) // 2], 0), _in_plane(pads[len(pads) // 2 :], 0)
    reaches = [d * (k - 1) + 1 for d, k in zip(dilation, _in_plane(taps, 1), strict=True)]
    padding = list(zip(*ends, strict=True))
    return {"stride": stride, "dilation": dilation, "padding": padding}, reaches


def _is_same(call: Call) -> bool:
    return bool(call.get("auto_pad", "").startswith("SAME"))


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
    def layer(images: Value) -> Value:
        op = ops.Conv2d(groups=call.get("group", 1), **_window(call, images, weights.shape[2:]))
        return apply(
            op, images, weights=permute(forms.as_planes(weights), TO_NHWC), bias=bias, dst=dst
        )

    return through_nhwc(layer, x)


def _transposed_convolution(call: Call) -> Value:
    def layer(images: Value) -> Value:
        groups, planes = call.get("group", 1), forms.as_planes(call[1])
        weights = forms.filters_first(planes, groups)
        window, reaches = _geometry(call, planes.shape[2:])
        extra = list(_in_plane(call.get("output_padding"), 0))
        if _is_same(call) or "output_shape" in call.attributes:
            given = _in_plane(call.get("output_shape", [])[2 - call[0].ndim :], None)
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
    def layer(images: Value) -> Value:
        taps = call.get("kernel_shape")
        op = ops.Pool2d(
            kind,
            size=_in_plane(taps, 1),
            ceil_mode=call.get("ceil_mode", 0) and call.get("auto_pad", "NOTSET") == "NOTSET",
            exclude_padding=not call.get("count_include_pad"),
            **_window(call, images, taps),
        )
        if images.dtype.kind == "f":
            return apply(op, images)
        return forms.quantized_as(apply(op, forms.quantized_as(images, forms.AS_STORED)), None)

    return through_nhwc(layer, call[0])


def _gemm(call: Call) -> Value:
    alpha, beta, term = call.get("alpha", 1), call.get("beta", 1), call.optional(2)
    lhs, rhs, flips = call[0], call[1], (call.get("transA", 0), call.get("transB", 0))
    if rhs.is_constant and lhs.ndim == rhs.ndim == 2 and lhs.dtype.kind == "f" and not flips[0]:
        weights, bias = rhs if flips[1] else permute(rhs, (1, 0)), None
        if term is not None and term.shape == weights.shape[:1] and alpha == beta == 1:
            bias, term = term, None
        result = apply(ops.FullyConnected(), lhs, weights=weights, bias=bias)
    else:
        result = apply(ops.MatMul(flips[0], transpose_rhs=flips[1]), lhs=lhs, rhs=rhs)
    if result.dtype.kind != "f" and (alpha % 1 or beta % 1):
        raise ModelError("a fractional alpha or beta is not supported on integers")
    result = result if alpha == 1 else result * alpha
    return result if term is None or not beta else result + (term if beta == 1 else term * beta)


def _resize(call: Call) -> Value:
    x, mode = call[0], call.get("mode", "nearest")
    supported("mode", mode, ("nearest", "linear", "bilinear"))
    supported("antialias", call.get("antialias", 0), [0])
    is_old = call.opset < 11
    coordinates = call.get(
        "coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"
    )
    axes = [axis_in(axis, x.ndim) for axis in call.get("axes", range(x.ndim))]
    sizes, scales = _resized_sizes(call, axes, call.setting(1 if is_old else 2, "scales"))
    region = call.setting(1) if coordinates == "tf_crop_and_resize" else None
    spans = {n: tuple(region[i :: len(axes)]) for i, n in enumerate(axes)} if region else {}
    if region and not call.setting(3):
        sizes = {n: math.floor(x.shape[n] * (spans[n][1] - spans[n][0]) * scales[n]) for n in axes}

    def settings(*plane: int) -> dict[str, Any]:
        return {
            "size": _in_plane([sizes[n] for n in plane], 1),
            "scale": _in_plane([scales[n] for n in plane], 1) if scales else None,
            "region": _in_plane([spans[n] for n in plane], (0, 1)) if spans else None,
            "mode": "nearest" if mode == "nearest" else "bilinear",
            "coordinates": coordinates,
            "nearest": call.get(
                "nearest_mode", _old_rounding(scales) if is_old else "round_prefer_floor"
            ),
            "fill": call.get("extrapolation_value", 0) if spans else 0,
        }

    changed = sorted(
        n
        for n in axes
        if (sizes[n], scales.get(n, 1), spans.get(n, (0, 1))) != (x.shape[n], 1, (0, 1))
    )
    if x.ndim == 4 and changed == [2, 3]:
        return through_nhwc(partial(apply, ops.Resize(**settings(2, 3))), x)
    # Both modes are separable, so any other axes can go one at a time.
    for axis in changed:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = reshape(x, (math.prod(before), 1, x.shape[axis], math.prod(after)))
        x = reshape(apply(ops.Resize(**settings(axis)), rows), (*before, sizes[axis], *after))
    return x


def _old_rounding(scales: dict[int, float]) -> str:
    return "ceil" if any(scale < 1 for scale in scales.values()) else "floor"


def _resized_sizes(
    call: Call, axes: list[int], factors: list[float] | None
) -> tuple[dict[int, int], dict[int, float]]:
    """By axis. There are no scales if they are just the ratios of the sizes."""
    shape, policy = call[0].shape, call.get("keep_aspect_ratio_policy", "stretch")
    if factors:
        scales = dict(zip(axes, factors, strict=True))
        return {n: int(np.float32(shape[n]) * np.float32(scales[n])) for n in axes}, scales
    sizes = dict(zip(axes, call.setting(3), strict=True))
    if policy == "stretch":
        return sizes, {}
    scale = (min if policy == "not_larger" else max)(sizes[n] / shape[n] for n in axes)
    return {n: int(scale * shape[n] + 0.5) for n in axes}, dict.fromkeys(axes, scale)


def _roi_align(call: Call) -> Value:
    supported("mode", call.get("mode", "avg"), ["avg"])
    mode = call.get("coordinate_transformation_mode", "half_pixel" if call.opset >= 16 else "")
    op = ops.RoiAlign(
        (call.get("output_height", 1), call.get("output_width", 1)),
        spatial_scale=call.get("spatial_scale", 1),
        sampling_ratio=call.get("sampling_ratio", 0),
        aligned=mode == "half_pixel",
    )
    rois = forms.concat([reshape(forms.cast(call[2], call[1].dtype), (-1, 1)), call[1]], 1)
    return through_nhwc(partial(apply, op, rois=rois), call[0])


def _roi_pool(call: Call) -> Value:
    op = ops.RoiPool(call.get("pooled_shape"), spatial_scale=call.get("spatial_scale", 1))
    return through_nhwc(partial(apply, op, rois=call[1]), call[0])


CONVERTERS: dict[str, Converter] = {
    "AveragePool": partial(_pool, "avg"),
    "Conv": lambda call: convolve(call, call[0], call[1], call.optional(2)),
    "ConvTranspose": _transposed_convolution,
    "Gemm": _gemm,
    "MatMul": lambda call: apply(ops.MatMul(), lhs=call[0], rhs=call[1]),
    "MaxPool": partial(_pool, "max"),
    "MaxRoiPool": _roi_pool,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _resize,
}
