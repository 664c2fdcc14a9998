"""ONNX's operators on regions of interest."""

from functools import partial

import numpy as np

from opslib import ops
from opslib._core.tensor_info import INT64
from .._ir import forms
from .._ir.forms import reshape, through_nhwc
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, counted, in_float32
from ._indexing import gathered


def _on_regions(op: ops.Operator, x: Value, indices: Value, boxes: Value) -> Value:
    """Pools each box from the image at its index, which a gather checks against the batch."""
    batch = constant(np.arange(x.shape[0]), boxes.dtype)
    numbers = gathered(ops.Gather(), batch, reshape(indices, (indices.info.size, 1)), False)
    return through_nhwc(partial(apply, op, rois=forms.concat([numbers, boxes], 1)), x)


def _roi_align(call: Call) -> Value:
    call.choice("mode", ["avg"])
    mode = call.choice("coordinate_transformation_mode", ("output_half_pixel", "half_pixel"))
    op = ops.RoiAlign(
        (call.get("output_height", 1), call.get("output_width", 1)),
        spatial_scale=call.get("spatial_scale", 1),
        sampling_ratio=call.get("sampling_ratio", 0),
        aligned=mode == "half_pixel",
    )
    return _on_regions(op, call.ranked(0, 4, 4), call[2], call[1])


def _roi_pool(call: Call) -> Value:
    size = counted("pooled_shape", call.get("pooled_shape"), 2)
    op = ops.RoiPool(size, spatial_scale=call.get("spatial_scale", 1))
    images, boxes = forms.split(call[1], [1, 4], 1)
    return _on_regions(op, call.ranked(0, 4, 4), forms.cast(images, INT64), boxes)


CONVERTERS: dict[str, Converter] = {
    "MaxRoiPool": partial(in_float32, _roi_pool),
    "RoiAlign": partial(in_float32, _roi_align),
}
