"""The strategies of stacks, shuffles and blocks in the batch, whose results are exact."""

from typing import Any

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import DTYPES, INT32, DType
from opslib.ops._checks import in_layout
from .._case import Case, strategy_for
from .._strategies import shapes, tensor_infos, tensors
from .common import any_axis, layouts


def _case(draw: st.DrawFn, op: ops.Operator, dtype: DType, shape: Any) -> Case:
    info = draw(tensor_infos([dtype], shape, quantized=False if dtype == INT32 else None))
    slots = op._slots.inputs
    return Case(op, {slot: draw(tensors(info)) for slot in slots}, **dict.fromkeys(slots, info))


@strategy_for(ops.Stack, DTYPES)
def stack(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes(most=600))
    return _case(
        draw, ops.Stack(any_axis(draw, len(shape) + 1), count=draw(st.integers(1, 3))), dtype, shape
    )


@strategy_for(ops.Unstack, DTYPES)
def unstack(draw: st.DrawFn, dtype: DType) -> Case:
    shape = list(draw(shapes(1, most=600)))
    shape[axis := any_axis(draw, len(shape))] = count = draw(st.integers(1, 3))
    return _case(draw, ops.Unstack(count, axis=axis), dtype, shape)


@strategy_for(ops.ChannelShuffle, DTYPES)
def shuffle(draw: st.DrawFn, dtype: DType) -> Case:
    shape = list(draw(shapes(1, most=600)))
    op = ops.ChannelShuffle(draw(st.sampled_from([2, 3, 1, 8])), axis=any_axis(draw, len(shape)))
    shape[op.axis] *= op.groups
    return _case(draw, op, dtype, shape)


_blocks = st.tuples(st.integers(1, 3), st.integers(1, 3))


def _margins(draw: st.DrawFn, sizes: Any) -> list[tuple[int, int]]:
    ends = [st.integers(0, min(size // 2, 2)) for size in sizes]
    return [(draw(end), draw(end)) for end in ends]


@strategy_for(ops.SpaceToBatch, DTYPES)
def space_to_batch(draw: st.DrawFn, dtype: DType) -> Case:
    (images, height, width, channels), block = draw(shapes(4, 4, most=400)), draw(_blocks)
    padding = _margins(draw, padded := (height * block[0], width * block[1]))
    plane = [size - sum(ends) for size, ends in zip(padded, padding, strict=True)]
    op = ops.SpaceToBatch(block, padding=padding, layout=draw(layouts))
    return _case(draw, op, dtype, in_layout((images, *plane, channels), op.layout))


@strategy_for(ops.BatchToSpace, DTYPES)
def batch_to_space(draw: st.DrawFn, dtype: DType) -> Case:
    (images, height, width, channels), (high, wide) = draw(shapes(4, 4, most=400)), draw(_blocks)
    crop = _margins(draw, (height * high, width * wide))
    op = ops.BatchToSpace((high, wide), crop=crop, layout=draw(layouts))
    return _case(
        draw, op, dtype, in_layout((images * high * wide, height, width, channels), op.layout)
    )
