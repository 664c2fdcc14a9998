"""The strategies and the tolerance of sampling."""

from typing import get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import FLOATS, INT32, QUANTIZED, DType, TensorInfo
from opslib.ops._checks import in_layout
from opslib.ops.sampling import Interpolation, Outside
from .._case import Case, strategy_for, tolerance_for
from .._strategies import sizes, tensor_infos, tensors
from .common import image_count, layouts
from .indexing import any_indices
from .intervals import FUNCTION_ERROR, Interval, real_magnitude, within

_sides = st.integers(1, 7)


@strategy_for(ops.GridSample, FLOATS)
def grid_sample(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.GridSample(
        draw(st.sampled_from(get_args(Interpolation))),
        padding=draw(st.sampled_from(get_args(Outside))),
        align_corners=draw(st.booleans()),
        layout=draw(layouts),
    )
    rank, images = draw(st.sampled_from([2, 2, 3, 1])), image_count(draw)
    cells, outputs = ([draw(_sides) for _ in range(rank)] for _ in range(2))
    src = TensorInfo(in_layout((images, *cells, draw(sizes)), op.layout), dtype)
    grid = TensorInfo((images, *outputs, rank), dtype)
    return Case(
        op, {"src": draw(tensors(src, extremes=op.mode != "cubic")), "grid": draw(tensors(grid))}
    )


@strategy_for(ops.CropResize, (*FLOATS, *QUANTIZED, INT32))
def crop_resize(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.CropResize(
        (draw(_sides), draw(_sides)),
        mode=draw(st.sampled_from(["bilinear", "nearest"])),
        fill=draw(st.sampled_from([0, -2.5])),
        layout=draw(layouts),
    )
    shape, count = (
        in_layout((image_count(draw), draw(_sides), draw(_sides), draw(sizes)), op.layout),
        draw(st.integers(0, 9)),
    )
    src = draw(tensor_infos([dtype], shape, quantized=False if dtype == INT32 else None))
    inputs = {
        "src": draw(tensors(src)),
        "boxes": np.abs(draw(tensors(TensorInfo((count, 4), "float32")))) / 2,
        "images": np.abs(any_indices(draw, (count,), shape[0])),
    }
    return Case(op, inputs, src=src)


@tolerance_for(ops.GridSample, ops.CropResize)
def sampling_tolerance(case: Case, slot: str) -> Interval:
    return within(case, slot, FUNCTION_ERROR * real_magnitude(case, "src").max(initial=0))
