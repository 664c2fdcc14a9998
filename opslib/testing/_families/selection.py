"""The strategies of finding positions, whose results are exact."""

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import FLOATS, INT32, QUANTIZED, REALS, DType, TensorInfo, zero_points
from opslib.ops._checks import in_layout
from .._case import Case, strategy_for
from .._strategies import shapes, sizes, tensor_infos, tensors
from .common import image_count, layouts, numeric
from .indexing import any_indices
from .products import any_size, window_geometry


@strategy_for(ops.NonZero, REALS)
def nonzero(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], quantized=False if dtype == INT32 else None))
    values = draw(tensors(src))
    values[draw(tensors(TensorInfo(src.shape, "bool")))] = zero_points(src)
    return Case(ops.NonZero(), {"src": values}, src=src)


@strategy_for(ops.NonMaxSuppression, FLOATS)
def suppression(draw: st.DrawFn, dtype: DType) -> Case:
    images, classes, rows = image_count(draw), draw(st.integers(1, 3)), any_size(draw)
    op = ops.NonMaxSuppression(
        draw(st.sampled_from([3, 200, 1, 0])),
        iou_threshold=draw(st.sampled_from([0.5, 0, 0.25, 1])),
        score_threshold=draw(st.sampled_from([None, 0, 0.5])),
        centered=draw(st.booleans()),
    )
    # Small whole coordinates have exact areas.
    boxes = np.random.default_rng(draw(st.integers(0, 255))).integers(0, 9, (images, rows, 4))
    scores = draw(tensors(TensorInfo((images, classes, rows), dtype)))
    return Case(op, {"boxes": boxes.astype(dtype), "scores": scores})


@strategy_for(ops.InTopK, (*FLOATS, *QUANTIZED, INT32))
def in_top_k(draw: st.DrawFn, dtype: DType) -> Case:
    scores = numeric(draw, dtype, shapes(2, 2))
    inputs = {
        "scores": draw(tensors(scores)),
        "targets": any_indices(draw, scores.shape[:1], scores.shape[1]),
    }
    return Case(ops.InTopK(draw(sizes)), inputs, scores=scores)


@strategy_for(ops.ArgMaxPool2d, FLOATS + QUANTIZED)
def arg_pool(draw: st.DrawFn, dtype: DType) -> Case:
    plane, window, geometry = window_geometry(draw, pooling=True)
    op = ops.ArgMaxPool2d(window, ceil_mode=draw(st.booleans()), layout=draw(layouts), **geometry)
    src = numeric(
        draw, dtype, in_layout((draw(st.integers(1, 2)), *plane, min(draw(sizes), 17)), op.layout)
    )
    return Case(op, {"src": draw(tensors(src))}, src=src)
