"""ONNX's operators that make constants, or move elements."""

import math
from functools import partial
from typing import Any

import numpy as np

from ... import ops
from ..._arrays import ceil_div
from ..._errors import ModelError
from ..._tensor_info import FLOAT32, INT64
from .. import _forms as forms
from .._forms import axis_in, reshape
from .._values import Value, apply, constant
from ._call import Call, Converter, constant_of, dtype_of


def _constant(call: Call) -> Value:
    ((name, value),) = call.attributes.items()
    if name == "value":
        return constant_of(value)
    if not name.startswith(("value_int", "value_float")):
        raise ModelError(f"the attribute {name} is not supported")
    return constant(value, INT64 if "int" in name else FLOAT32)


def _constant_of_shape(call: Call) -> Value:
    element = constant_of(call.get("value")) if "value" in call.attributes else constant(0, FLOAT32)
    return forms.filled(call.setting(0), element)


def _eye_like(call: Call) -> Value:
    dtype = dtype_of(call.get("dtype")) if "dtype" in call.attributes else call[0].dtype
    height, width = call[0].shape
    return constant(np.eye(height, width, call.get("k", 0)), dtype)


def _reshape(call: Call) -> Value:
    x, sizes = call[0], call.setting(1)
    keeps = not call.get("allowzero")
    return reshape(x, [x.shape[n] if keeps and not size else size for n, size in enumerate(sizes)])


def _slice(call: Call) -> Value:
    x, starts, stops = call[0], call.setting(1, "starts"), call.setting(2, "ends")
    axes, steps = (
        call.setting(3, "axes", range(len(starts))),
        call.setting(4, "", [1] * len(starts)),
    )
    slices = {}
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        # Going down from before the first element, NumPy gives nothing and ONNX that element.
        size = x.shape[axis]
        slices[axis] = slice(max(start, -size), max(stop, -size - 1), max(step, -size - 1))
    return forms.sliced(x, slices)


def _split(call: Call) -> list[Value]:
    axis, count = call.get("axis", 0), call.get("num_outputs", call.outputs)
    length = call[0].shape[axis]
    each = ceil_div(length, count)
    sizes = call.setting(1, "split") or [min(each, length - n * each) for n in range(count)]
    return forms.split(call[0], sizes, axis)


def _pad(call: Call) -> Value:
    x, pads, mode = call[0], call.setting(1, "pads"), call.get("mode", "constant")
    axes = [axis_in(axis, x.ndim) for axis in call.setting(3, "", range(x.ndim))]
    ends = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    crops = {axis: slice(max(-a, 0), min(b, 0) or None) for axis, (a, b) in ends.items()}
    widths = [[max(width, 0) for width in ends.get(axis, (0, 0))] for axis in range(x.ndim)]
    if mode == "constant":
        return forms.sliced(apply(ops.Pad(widths, value=call.number(2, "value", 0)), x), crops)
    x = forms.sliced(x, crops)
    if mode == "reflect" and all(max(pair) < n for pair, n in zip(widths, x.shape, strict=True)):
        return apply(ops.Pad(widths, mode=mode), x)
    for axis, pair in enumerate(widths):
        if any(pair):
            x = apply(
                ops.Gather(axis), x, indices=constant(np.pad(range(x.shape[axis]), pair, mode))
            )
    return x


def _blocks(kind: Any, call: Call) -> Value:
    op = kind(call.get("blocksize"), order=call.get("mode", "dcr"))
    return forms.through_nhwc(partial(apply, op), call[0])


def _triangle(call: Call) -> Value:
    x, diagonal = call[0], call.number(1, "", 0)
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    kept = offsets >= diagonal if call.get("upper", 1) else offsets <= diagonal
    return forms.select(constant(kept), x, 0)


def _one_hot(call: Call) -> Value:
    indices, depth = forms.cast(call[0], INT64), math.trunc(call.number(1))
    off, on = (reshape(value, ()) for value in forms.split(call[2], 2, 0))
    wrapped = forms.select(forms.compare("less", indices, 0), indices + depth, indices)
    return forms.one_hot(wrapped, depth, on, off, call.get("axis", -1))


def _gather(kind: Any, attribute: str, call: Call) -> Value:
    return apply(kind(call.get(attribute, 0)), call[0], indices=call[1])


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: forms.concat(call.operands, call.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": partial(_blocks, ops.DepthToSpace),
    "Expand": lambda call: apply(
        ops.BroadcastTo(np.broadcast_shapes(call[0].shape, call.setting(1))), call[0]
    ),
    "EyeLike": _eye_like,
    "Flatten": lambda call: reshape(
        call[0], apply(ops.Flatten(call.get("axis", 1)), call[0]).shape
    ),
    "Gather": partial(_gather, ops.Gather, "axis"),
    "GatherElements": partial(_gather, ops.GatherElements, "axis"),
    "GatherND": partial(_gather, ops.GatherNd, "batch_dims"),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": lambda call: forms.counting(*call.operands),
    "Reshape": _reshape,
    "Shape": lambda call: constant(call[0].shape[call.get("start") : call.get("end")], INT64),
    "Size": lambda call: constant(call[0].info.size, INT64),
    "Slice": _slice,
    "SpaceToDepth": partial(_blocks, ops.SpaceToDepth),
    "Split": _split,
    "Squeeze": lambda call: forms.squeeze(call[0], call.setting(1, "axes")),
    "Tile": lambda call: apply(ops.Tile(call.setting(1)), call[0]),
    "Transpose": lambda call: forms.permute(call[0], call.get("perm", range(call[0].ndim)[::-1])),
    "Trilu": _triangle,
    "Unsqueeze": lambda call: forms.unsqueeze(call[0], np.ravel(call.setting(1, "axes")).tolist()),
}
