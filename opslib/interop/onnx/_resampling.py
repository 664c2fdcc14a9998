"""ONNX's GridSample and Resize, and Upsample, which came before that."""

import math
import operator
from functools import partial
from typing import Any, get_args

import numpy as np

from opslib import ops
from opslib._core.sizes import exact_quotient, largest, varies
from opslib._core.tensor_info import FLOAT32, HALVES, INT64, QUANTIZED
from opslib._errors import ModelError, VaryingSizeError
from opslib.ops.resampling import MAX_SIDE, Coordinates, Nearest
from opslib.ops.sampling import Outside
from .._ir import forms
from .._ir.forms import (
    AS_STORED,
    activate,
    cast,
    channels_first,
    channels_last,
    quantized_as,
    reshape,
    through_nhwc,
)
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, counted, distinct_axes
from ._windows import in_plane

_MODES = {
    "nearest": "nearest",
    "linear": "bilinear",
    "bilinear": "bilinear",
    "cubic": "cubic",
    "bicubic": "cubic",
}
_SHIFTS = {"asymmetric": 0.0, "half_pixel": 0.5}


def _resize(call: Call) -> Value:
    x, is_old = call[0], call.opset < 11
    mode: Any = _MODES[call.choice("mode", [*_MODES])]
    is_linear = mode != "nearest"
    filtering: dict[str, Any] = {name: call.flag(name) for name in ("antialias", "exclude_outside")}
    filtering["cubic_coefficient"] = call.get("cubic_coeff_a", -0.75)
    grids = "asymmetric", *get_args(Coordinates)
    coordinates = call.choice("coordinate_transformation_mode", grids)
    rounding, fill = call.choice("nearest_mode", get_args(Nearest)), call.get("extrapolation_value")
    axes = distinct_axes(call.get("axes") or range(x.ndim), x.ndim)
    spans = _spans(call, axes, coordinates == "tf_crop_and_resize")
    sizes, scales = _resized_sizes(call, axes, call.setting(1 if is_old else 2, "scales"), spans)
    # Before opset 11, "nearest" rounds up along an axis that shrinks, and down otherwise.
    roundings = {n: ("ceil" if scales[n] < 1 else "floor") if is_old else rounding for n in axes}

    def layer(plane: list[int], images: Value) -> Value:
        op = ops.Resize(
            in_plane([sizes[n] for n in plane], 1),
            scale=in_plane([scales[n] for n in plane], 1) if scales else None,
            region=in_plane([spans[n] for n in plane], (0, 1)) if spans else None,
            mode=mode,
            **filtering,
            coordinates=coordinates,
            nearest=roundings[plane[0]],  # type: ignore[arg-type]
            fill=fill if spans else 0,
        )
        if is_linear and images.dtype in QUANTIZED:
            return quantized_as(apply(op, quantized_as(images, AS_STORED)), None)
        return apply(op, images)

    settings = {n: (sizes[n], scales.get(n, 1), spans.get(n, (0, 1))) for n in axes}
    changed = sorted(n for n in axes if settings[n] != (x.shape[n], 1, (0, 1)))
    if (
        x.ndim == 4
        and changed == [2, 3]
        and not varies(x.shape[2:])
        and (is_linear or roundings[2] == roundings[3])
    ):
        return through_nhwc(partial(layer, changed), x)
    # All modes are separable, so axes are resized one by one, in float32 to round only once.
    is_widened = is_linear and len(changed) > 1 and x.dtype in (*HALVES, *QUANTIZED)
    y = cast(x, FLOAT32) if is_widened else x
    for axis in changed:
        if varies(y.shape[axis]) and scales and not spans and not filtering["antialias"]:
            y = _stretched(y, axis, sizes[axis], scales[axis], (mode, coordinates, roundings[axis]))
            continue
        before, after = y.shape[:axis], y.shape[axis + 1 :]
        rows = reshape(y, (math.prod(before), 1, y.shape[axis], math.prod(after)))
        y = reshape(layer([axis], rows), (*before, sizes[axis], *after))
    return cast(activate("round", y) if is_widened and x.dtype not in HALVES else y, x.dtype)


def _stretched(x: Value, axis: int, size: int, scale: float, form: tuple[str, ...]) -> Value:
    """Resizes a length that varies, so each run works out the positions that a kernel tabulates."""
    mode, coordinates, rounding = form
    is_floor = mode == "nearest" and rounding == "floor" and coordinates == "asymmetric"
    if (not is_floor and (mode, x.dtype) != ("bilinear", FLOAT32)) or coordinates not in _SHIFTS:
        raise VaryingSizeError(x.shape[axis])
    shift, last = _SHIFTS[coordinates], constant(x.shape[axis] - 1, INT64)
    positions = ((forms.counting(size, FLOAT32) + shift) / scale - shift).combined("max", 0)
    below = activate("floor", positions)
    first, second = (
        apply(ops.Gather(axis), x, indices=cast(cells, INT64).combined("min", last))
        for cells in (below, activate("ceil", positions))
    )
    if is_floor:
        return first
    share = forms.along(positions - below, axis, x.ndim)
    blend = first * (constant(1, FLOAT32) - share) + second * share
    return forms.select(forms.compare("equal", share, 0), first, blend)


def _scaled_length(size: int, scale: float) -> int:
    """A length that varies, times a whole number or over one, if float32 always gives just that."""
    if not 2**-20 < scale < 2**20 or size > int(2**24 / max(scale, 1)):
        raise VaryingSizeError(size)
    times, parts = max(round(scale), 1), max(round(1 / scale), 1)
    step = parts if exact_quotient(size, parts) is not None else 1
    lengths = np.arange(0, largest(size) + 1, step)
    if not np.array_equal(
        np.floor(lengths.astype(FLOAT32) * np.float32(scale)), lengths * times // parts
    ):
        raise VaryingSizeError(size)
    return size * times // parts


def _spans(call: Call, axes: list[int], is_cropped: bool) -> dict[int, tuple[float, ...]]:
    """Maps each axis to the start and end of the region of interest, as fractions of its size."""
    call.ignore(1)
    if not is_cropped or not (region := call.setting(1)):
        return {}
    counted("roi", region, 2 * len(axes))
    return {n: tuple(region[i :: len(axes)]) for i, n in enumerate(axes)}


def _resized_sizes(
    call: Call, axes: list[int], factors: list[float] | None, spans: dict[int, tuple[float, ...]]
) -> tuple[dict[int, int], dict[int, float]]:
    """Returns output sizes and scales by axis. Scales are omitted if the sizes imply them."""
    shape = call[0].shape
    policy = call.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    if factors or call.opset < 11:
        scales = dict(zip(axes, counted("scales", factors or [], len(axes)), strict=True))
        kept = {n: shape[n] for n in axes if scales[n] == 1 and n not in spans}
        kept |= {
            n: _scaled_length(shape[n], scales[n])
            for n in axes
            if varies(shape[n]) and n not in {*kept, *spans}
        }
        with np.errstate(all="ignore"):
            others = (n for n in axes if n not in kept)
            exact = {n: float(np.float32(shape[n]) * np.float32(scales[n])) for n in others}
        exact |= {n: shape[n] * (end - start) * scales[n] for n, (start, end) in spans.items()}
        if not all(scales[n] > 0 and 0 <= exact[n] <= max(MAX_SIDE, shape[n]) for n in exact):
            raise ModelError(f"the shape {shape} cannot be scaled by {factors}")
        return kept | {n: int(size) for n, size in exact.items()}, scales
    sizes = dict(zip(axes, counted("sizes", call.setting(3, "", []), len(axes)), strict=True))
    if policy == "stretch":
        return sizes, {}
    if not axes or not all(shape[n] for n in axes):
        raise ModelError(f"the shape {shape} has no aspect ratio to keep")
    scale = (min if policy == "not_larger" else max)(sizes[n] / shape[n] for n in axes)
    return {n: int(scale * shape[n] + 0.5) for n in axes}, dict.fromkeys(axes, scale)


def _grid_sample(call: Call) -> Value:
    mode: Any = _MODES[call.choice("mode", [*_MODES])]
    padding = call.choice("padding_mode", get_args(Outside))
    op = ops.GridSample(mode, padding=padding, align_corners=call.flag("align_corners"))
    return channels_first(apply(op, channels_last(call.ranked(0, 3)), grid=call[1]))


def _affine_grid(call: Call) -> Value:
    """ONNX's own definition of this fails for a batch of one."""
    theta = call.ranked(0, 3, 3)
    sides = [operator.index(n) for n in counted("size", call.setting(1), theta.shape[1] + 2)[2:]]
    if min(sides, default=0) < 1:
        raise ModelError(f"the sides must be positive, got {sides}")
    reaches = [1 if call.flag("align_corners") else 1 - 1 / n for n in sides]
    axes = (np.linspace(-reach, reach, n) for reach, n in zip(reaches, sides, strict=True))
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sides)], -1)
    rows = constant(points.reshape(-1, len(sides) + 1), theta.dtype)
    grid = forms.matmul(rows, forms.permute(theta, (0, 2, 1)))
    return forms.reshape(grid, (theta.shape[0], *sides, len(sides)))


CONVERTERS: dict[str, Converter] = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "Upsample": _resize,
}
