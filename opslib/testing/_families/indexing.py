"""The strategies of the gathers and TopK, whose results are exact."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import Operator
from opslib._core.tensor_info import DTYPES, INT32, INT64, DType, TensorInfo
from opslib.ops.indexing import RANKED
from .._case import Case, strategy_for
from .._strategies import shapes, sizes, tensor_infos, tensors


def _axis(draw: st.DrawFn, info: TensorInfo) -> int:
    return draw(st.integers(-info.ndim, info.ndim - 1))


def any_indices(draw: st.DrawFn, shape: Sequence[int], extents: int | Sequence[int]) -> Array:
    """Positive and negative indices. Some are just out of range, and a few are extreme."""
    dtype = draw(st.sampled_from([INT32, INT64]))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    reach = np.maximum(np.add(extents, draw(st.sampled_from([0, 0, 1]))), 1)
    indices = np.array(rng.integers(-reach, reach, shape), dtype)
    codes = np.iinfo(dtype)
    if indices.size:
        far = st.sampled_from([codes.min, codes.max, 2 ** (codes.bits // 2)])
        for index in draw(st.lists(far, max_size=2)):
            indices.flat[rng.integers(indices.size)] = index
    return indices


def _case(draw: st.DrawFn, op: Operator, src: TensorInfo, indices: Array) -> Case:
    return Case(op, {"src": draw(tensors(src)), "indices": indices}, src=src)


@strategy_for(ops.Gather, DTYPES)
def gather(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(1, most=2000)))
    axis = _axis(draw, src)
    batch_dims = draw(st.integers(0, axis % src.ndim))
    own = draw(shapes(0, 2, most=40))
    op = ops.Gather(axis, batch_dims=draw(st.sampled_from([batch_dims, -len(own) or batch_dims])))
    return _case(draw, op, src, any_indices(draw, src.shape[:batch_dims] + own, src.shape[axis]))


@strategy_for(ops.GatherElements, DTYPES)
def gather_elements(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(1, most=2000)))
    axis = _axis(draw, src)
    shape = [max(size - draw(st.sampled_from([0, 0, 1])), min(size, 1)) for size in src.shape]
    shape[axis] = draw(sizes)
    return _case(draw, ops.GatherElements(axis), src, any_indices(draw, shape, src.shape[axis]))


@strategy_for(ops.GatherNd, DTYPES)
def gather_nd(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(1, most=2000)))
    batch_dims = draw(st.integers(0, src.ndim - 1))
    extents = src.shape[batch_dims : draw(st.integers(batch_dims + 1, src.ndim))]
    shape = *src.shape[:batch_dims], *draw(shapes(0, 2, most=40)), len(extents)
    return _case(draw, ops.GatherNd(batch_dims), src, any_indices(draw, shape, extents))


@strategy_for(ops.TopK, RANKED)
def top_k(draw: st.DrawFn, dtype: DType) -> Case:
    long_rows = st.tuples(st.integers(1, 3), st.integers(120, 3000))
    src = draw(tensor_infos([dtype], st.one_of(shapes(1, most=3000), long_rows)))
    axis = draw(st.sampled_from([-1, _axis(draw, src)]))
    length = src.shape[axis]
    k = min(draw(st.one_of(sizes, st.integers(0, length))), length)
    values = draw(tensors(src))
    if dtype.itemsize == 8:
        # 64-bit values are ranked by halves, so make the high halves tie often and the low decide.
        values = values % 3 << 32 ^ values << 22
    return Case(ops.TopK(k, axis=axis, largest=draw(st.booleans())), {"src": values}, src=src)
