"""The strategies of writing by index, whose results are exact."""

from dataclasses import replace
from typing import Any, get_args

from hypothesis import strategies as st

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import DTYPES, FLOATS, DType, TensorInfo
from opslib.ops.elementwise import INTEGERS
from opslib.ops.scatter import Reduction
from .._case import Case, strategy_for
from .._strategies import shapes, sizes, tensor_infos, tensors
from .common import any_axis, layouts
from .indexing import any_indices


def _reduction(draw: st.DrawFn, src: TensorInfo) -> Any:
    can_reduce = src.dtype in FLOATS + INTEGERS and src.quantization is None
    return draw(st.sampled_from(get_args(Reduction))) if can_reduce else "none"


def _case(draw: st.DrawFn, op: ops.Operator, src: TensorInfo, indices: Array, shape: Any) -> Case:
    updates = replace(src, shape=shape)
    inputs = {"src": draw(tensors(src)), "indices": indices, "updates": draw(tensors(updates))}
    return Case(op, inputs, src=src, updates=updates)


@strategy_for(ops.ScatterNd, DTYPES)
def scatter_nd(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(1, most=2000)))
    depth, outer = draw(st.integers(1, src.ndim)), draw(shapes(0, 2, most=24))
    indices = any_indices(draw, (*outer, depth), src.shape[:depth])
    return _case(
        draw,
        ops.ScatterNd(reduction=_reduction(draw, src)),
        src,
        indices,
        outer + src.shape[depth:],
    )


@strategy_for(ops.ScatterElements, DTYPES)
def scatter_elements(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(1, most=300)))
    op = ops.ScatterElements(any_axis(draw, src.ndim), reduction=_reduction(draw, src))
    shape = [max(size - draw(st.sampled_from([0, 0, 1])), min(size, 1)) for size in src.shape]
    shape[op.axis] = min(draw(sizes), 17)
    return _case(draw, op, src, any_indices(draw, shape, src.shape[op.axis]), shape)


@strategy_for(ops.MaxUnpool2d, DTYPES)
def unpool(draw: st.DrawFn, dtype: DType) -> Case:
    src, size = draw(tensor_infos([dtype], shapes(4, 4, most=600))), (draw(st.integers(1, 9)), 4)
    inputs = {"src": draw(tensors(src)), "indices": any_indices(draw, src.shape, size[0] * size[1])}
    return Case(ops.MaxUnpool2d(size, layout=draw(layouts)), inputs, src=src)
