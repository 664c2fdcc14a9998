"""The strategies and tolerances of tensors that are made from parameters."""

from typing import get_args

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import (
    DTYPES,
    FLOAT32,
    FLOATS,
    INT64,
    UINT64,
    DType,
    TensorInfo,
    kind_of,
)
from opslib.ops.creation import Distribution
from .._case import Case, strategy_for, tolerance_for
from .._strategies import shapes, tensor_infos, tensors
from .intervals import FUNCTION_ERROR, Interval, within


@strategy_for(ops.Fill, DTYPES)
def fill(draw: st.DrawFn, dtype: DType) -> Case:
    dst = draw(tensor_infos([dtype]))
    values = [1, -2.5, float("inf")] if dst.quantization or kind_of(dtype) in "fc" else [1, 0]
    return Case(ops.Fill(dst.shape, draw(st.sampled_from(values)), dtype=dtype), {}, dst=dst)


@strategy_for(ops.Random, (INT64, UINT64))
def random(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.Random(
        draw(st.sampled_from(get_args(Distribution))),
        draw(shapes()),
        offset=draw(st.sampled_from([0, -1.5])),
        scale=draw(st.sampled_from([1, 3, 0])),
        dtype=draw(st.sampled_from(FLOATS)),
    )
    return Case(op, {"seed": draw(tensors(TensorInfo((), dtype)))})


@strategy_for(ops.PriorBoxes, (FLOAT32,))
def prior_boxes(draw: st.DrawFn, dtype: DType) -> Case:
    sizes = draw(st.lists(st.integers(4, 60), min_size=1, max_size=2))
    op = ops.PriorBoxes(
        (draw(st.integers(1, 9)), draw(st.integers(1, 9))),
        (draw(st.integers(64, 300)), 128),
        min_sizes=sizes,
        max_sizes=[2 * size for size in sizes] * draw(st.booleans()),
        aspect_ratios=draw(st.lists(st.sampled_from([2, 3, 1, 0.5]), max_size=3)),
        flip=draw(st.booleans()),
        clip=draw(st.booleans()),
        variances=draw(st.sampled_from([(0.1,) * 4, (0.1, 0.1, 0.2, 0.2)])),
        steps=draw(st.sampled_from([None, (8, 16)])),
    )
    return Case(op, {})


@tolerance_for(ops.Random, ops.PriorBoxes)
def tolerance(case: Case, slot: str) -> Interval:
    scale = abs(getattr(case.op, "scale", 1)) + abs(getattr(case.op, "offset", 0))
    return within(case, slot, FUNCTION_ERROR * scale)
