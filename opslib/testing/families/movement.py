"""Cases of operators that only move elements."""

from typing import get_args

from hypothesis import strategies as st

from ... import ops
from ..._tensor_info import DType, TensorInfo
from ...ops.pad import Mode
from .._case import Case
from .._strategies import shapes, tensor_infos, tensors


def _case(draw: st.DrawFn, op: ops.Operator, src: TensorInfo) -> Case:
    return Case(op, {"src": draw(tensors(src))}, src=src)


def reshape(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype]))
    shape = [*draw(st.permutations(src.shape)), *[1] * draw(st.integers(0, 1))]
    if src.size and draw(st.booleans()):
        shape[:2] = [-1]
    return _case(draw, ops.Reshape(shape), src)


def flatten(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype]))
    return _case(draw, ops.Flatten(draw(st.integers(-src.ndim, src.ndim))), src)


def permute(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], st.one_of(shapes(2, 5, most=30_000), shapes())))
    order = draw(st.permutations(range(src.ndim)[::-1]))
    return _case(draw, ops.Permute(order), src)


def pad(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(most=1500)))
    mode = draw(st.sampled_from(get_args(Mode)))
    limits = [
        3 if mode == "constant" else max(0, min(size - (mode == "reflect"), 4))
        for size in src.shape
    ]
    widths = [draw(st.tuples(st.integers(0, most), st.integers(0, most))) for most in limits]
    values = [0, 1, -2.5, float("inf")] if src.quantization or dtype.kind in "fc" else [0, 1]
    value = draw(st.sampled_from(values)) if mode == "constant" else 0
    return _case(draw, ops.Pad(widths, mode=mode, value=value), src)
