"""TFLite's resizing operators."""

from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32
from opslib._errors import ModelError
from opslib.ops.resampling import MAX_SIDE
from .._ir.values import Value, apply, constant
from .._source import supported
from .call import Call, Converter


def _nearest_from_centers(x: Value, size: list[int]) -> Value:
    """Resizes with both half_pixel_centers and align_corners, a grid that `ops.Resize` lacks."""
    for axis, count in enumerate(size, 1):
        supported("the size", count, range(1, MAX_SIDE + 1))
        cells = x.shape[axis]
        ratio = np.float32(cells - 1) / (count - 1) if count > 1 else np.float32(cells)
        positions = (np.arange(count, dtype=FLOAT32) + 0.5) * ratio
        nearest = np.minimum(np.floor(positions.astype(float) + 0.5), cells - 1)
        x = apply(ops.Gather(axis), x, indices=constant(nearest, INT32))
    return x


def _resize(mode: Any, call: Call) -> Value:
    size = call.integers(1, 2)
    aligns, centers = call.options["align_corners"], call.options["half_pixel_centers"]
    coordinates, nearest = "asymmetric", "floor"
    if aligns and centers and mode == "nearest":
        return _nearest_from_centers(call.ranked(0, 4), size)
    if aligns and centers:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    if aligns:
        coordinates, nearest = "align_corners", "round_prefer_ceil"
    elif centers:
        coordinates = "tf_half_pixel_for_nn" if mode == "nearest" else "half_pixel"
    settings: dict[str, Any] = {"mode": mode, "coordinates": coordinates, "nearest": nearest}
    op = ops.Resize(size, **settings, convention="tflite")
    return apply(op, call[0]) if call[0].info.quantization else call.on_codes(op)


CONVERTERS: dict[str, Converter] = {
    "RESIZE_BILINEAR": partial(_resize, "bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
}
