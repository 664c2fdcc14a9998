"""ONNX's operators that make constants, or move elements."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest, size_max, size_min, varies
from opslib._core.tensor_info import FLOAT32, INT64, TensorInfo, kind_of
from opslib._errors import ModelError
from opslib.ops._checks import broadcast
from .._ir import forms
from .._ir.forms import axis_in, reshape
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, counted, distinct_axes
from ._tensors import constant_of, dtype_of


def _constant(call: Call) -> Value:
    (name,) = counted("its list of attributes", list(call.attributes), 1)
    value = call.get(name)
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
    height, width = call.ranked(0, 2, 2).shape
    return constant(np.eye(height, width, call.get("k"), dtype))


def _reshape(call: Call) -> Value:
    x, sizes = call[0], call.setting(1)
    keeps = not call.flag("allowzero")
    if keeps and not all(sizes[x.ndim :]):
        raise ModelError(f"the shape {sizes} copies a size that {x.shape} does not have")
    pairs = zip(sizes, (*x.shape, *sizes[x.ndim :]), strict=False)
    return reshape(x, [old if new == old or (keeps and not new) else new for new, old in pairs])


def _expand(call: Call) -> Value:
    if (shape := broadcast(call[0].shape, sizes := call.setting(1))) is None:
        raise ModelError(f"the shape {call[0].shape} does not broadcast with {sizes}")
    return call[0] if shape == call[0].shape else apply(ops.BroadcastTo(shape), call[0])


def _squeeze(call: Call) -> Value:
    x, axes = call[0], call.setting(1, "axes")
    if any(x.shape[axis_in(axis, x.ndim)] != 1 for axis in axes or ()):
        raise ModelError(f"the axes {axes} of {x.shape} are not all of size 1")
    return forms.squeeze(x, axes)


def _unsqueeze(call: Call) -> Value:
    axes = call.setting(1, "axes")
    return forms.unsqueeze(call[0], distinct_axes(axes, call[0].ndim + len(axes)))


def _slice(call: Call) -> Value:
    x, starts = call[0], call.setting(1, "starts")
    count, slices = len(starts), {}
    stops = counted("ends", call.setting(2, "ends"), count)
    axes = distinct_axes(counted("axes", call.setting(3, "axes", range(count)), count), x.ndim)
    steps = counted("steps", call.setting(4, "", [1] * count), count)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        # With a negative step from before the start, NumPy gives nothing but ONNX element 0.
        size = x.shape[axis]
        step = max(step, -largest(size) - 1)
        slices[axis] = slice(_clamped(start, -size, size), _clamped(stop, -size - 1, size), step)
    return forms.sliced(x, slices)


def _clamped(index: int, low: int, high: int) -> int:
    """Where sizes vary, comparing them splits their range, and keeps ``min`` out of the shapes."""
    if index < 0 and index <= low:
        return low
    return index if index <= high else high


def _split(call: Call) -> list[Value]:
    axis, count = axis_in(call.get("axis"), call[0].ndim), len(call.outputs)
    if call.get("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {call.get('num_outputs')}, but it has {count} outputs")
    length = call[0].shape[axis]
    each = ceil_div(length, count)
    sizes = call.setting(1, "split") or [size_min(each, length - n * each) for n in range(count)]
    return forms.split(call[0], counted("split", sizes, count), axis)


def _pad(call: Call) -> Value:
    x, mode = call[0], call.choice("mode", ("constant", "reflect", "edge", "wrap"))
    axes = distinct_axes(call.setting(3, "", range(x.ndim)), x.ndim)
    pads = counted("pads", call.setting(1, "pads"), 2 * len(axes))
    ends = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    # Constructing the info refuses a result with a negative size, or one too large to index.
    TensorInfo([size + sum(ends.get(axis, ())) for axis, size in enumerate(x.shape)], x.dtype)
    crops = {axis: slice(max(-a, 0), b if b < 0 else None) for axis, (a, b) in ends.items()}
    widths = [[size_max(width, 0) for width in ends.get(axis, (0, 0))] for axis in range(x.ndim)]
    if mode == "constant":
        return forms.sliced(apply(ops.Pad(widths, value=call.number(2, "value", 0)), x), crops)
    call.ignore(2, "value")
    x = forms.sliced(x, crops)
    if mode != "reflect" or all(
        not any(pair) or max(pair) < n for pair, n in zip(widths, x.shape, strict=True)
    ):
        return apply(ops.Pad(widths, mode=mode), x)
    for axis, pair in enumerate(widths):
        if any(pair):
            if not x.shape[axis] or max(pair) >= 2**31:
                raise ModelError(f"an axis of size {x.shape[axis]} cannot be padded by {pair}")
            x = apply(ops.Gather(axis), x, indices=_reflected_positions(x.shape[axis], pair))
    return x


def _reflected_positions(size: int, widths: Sequence[int]) -> Value:
    positions = forms.counting(size + widths[1], start=-widths[0])
    phase = positions.combined("mod", period := size_max(2 * size - 2, 1))
    return phase.combined("min", constant(period, INT64) - phase)


def _blocks(kind: Any, call: Call) -> Value:
    op = kind(call.get("blocksize"), order=call.choice("mode", ("DCR", "CRD")))
    return forms.through_nhwc(partial(apply, op), call.ranked(0, 4, 4))


def _triangle(call: Call) -> Value:
    x, diagonal = call.ranked(0, 2), call.number(1, "", 0)
    rows, columns = (apply(ops.Range(0, size)) for size in x.shape[-2:])
    relation = "greater_equal" if call.flag("upper") else "less_equal"
    return forms.select(
        forms.compare(relation, columns - reshape(rows, (x.shape[-2], 1)), diagonal), x, 0
    )


def _whole_if_cast(x: Value) -> Value:
    """Looks through the cast of a size to a float32 that holds it exactly."""
    size = x.made_by(ops.Cast).get("src", x)
    is_exact = (
        x.dtype == FLOAT32 and size.node.sizes is not None and largest(size.numbers.item()) <= 2**24
    )
    return size if is_exact else x


def _range(call: Call) -> Value:
    # stash_type is not needed: the elements are computed in float64, and rounded once.
    call.ignore("stash_type")
    first, end, gap = (_whole_if_cast(reshape(x, ())).numbers.item() for x in call.operands)
    if varies(first, end):
        first, end, gap = (
            int(x) if isinstance(x, float) and x % 1 == 0 else x for x in (first, end, gap)
        )
        return forms.cast(apply(ops.Range(first, end, gap)), call[0].dtype)
    if not gap or not abs((end - first) / gap) < 2**40:
        raise ModelError(f"cannot count from {first} to {end} in steps of {gap}")
    count = (
        -((first - end) // gap) if kind_of(call[0].dtype) != "f" else math.ceil((end - first) / gap)
    )
    return constant(first + gap * np.arange(max(count, 0)), call[0].dtype)


def _reverse_sequence(call: Call) -> Value:
    x, time = call.ranked(0, 2), call.choice("time_axis", (0, 1))
    call.choice("batch_axis", [1 - time])
    order, steps = (1 - time, time, *range(2, x.ndim)), forms.counting(x.shape[time])
    lengths = reshape(call[1], (x.shape[1 - time], 1))
    indices = forms.select(forms.compare("less", steps, lengths), lengths - 1 - steps, steps)
    result = apply(
        ops.Gather(1, batch_dims=1, **forms.CHECKED), forms.permute(x, order), indices=indices
    )
    return forms.permute(result, order)


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: forms.concat(call.operands, call.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": partial(_blocks, ops.DepthToSpace),
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": lambda call: reshape(
        call[0], apply(ops.Flatten(call.get("axis", 1)), call[0]).shape
    ),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "Shape": lambda call: constant(call[0].shape[call.get("start") : call.get("end")], INT64),
    "Size": lambda call: constant(call[0].info.size, INT64),
    "Slice": _slice,
    "SpaceToDepth": partial(_blocks, ops.SpaceToDepth),
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: apply(ops.Tile(call.setting(1)), call[0]),
    "Transpose": lambda call: forms.permute(call[0], call.get("perm", range(call[0].ndim)[::-1])),
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
