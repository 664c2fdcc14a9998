"""The strategies of the operators that only move elements, whose results are exact."""

from functools import partial
from typing import get_args

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import DTYPES, FLOATS, INT16, INT32, INT64, DType, TensorInfo, kind_of
from opslib.ops._checks import in_layout
from opslib.ops.movement import Mode, Order
from .._case import Case, strategy_for
from .._strategies import shapes, sizes, tensor_infos, tensors
from .common import layouts, numeric, requantized


def _case(draw: st.DrawFn, op: ops.Operator, src: TensorInfo) -> Case:
    return Case(op, {"src": draw(tensors(src))}, src=src)


@strategy_for(ops.Reshape, DTYPES)
def reshape(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype]))
    shape = [*draw(st.permutations(src.shape)), *[1] * draw(st.integers(0, 1))]
    if src.size and draw(st.booleans()):
        shape[:2] = [-1]
    return _case(draw, ops.Reshape(shape), src)


@strategy_for(ops.Flatten, DTYPES)
def flatten(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype]))
    return _case(draw, ops.Flatten(draw(st.integers(-src.ndim, src.ndim))), src)


@strategy_for(ops.Permute, DTYPES)
def permute(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], st.one_of(shapes(2, 5, most=30_000), shapes())))
    order = draw(st.permutations(range(src.ndim)[::-1]))
    return _case(draw, ops.Permute(order), src)


@strategy_for(ops.Pad, DTYPES)
def pad(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(most=1500)))
    mode = draw(st.sampled_from(get_args(Mode)))
    limits = [
        3
        if mode == "constant" or (mode in ("edge", "wrap") and size)
        else max(0, min(size - (mode == "reflect"), 4))
        for size in src.shape
    ]
    widths = [draw(st.tuples(st.integers(0, most), st.integers(0, most))) for most in limits]
    values = [0, 1, -2.5, float("inf")] if src.quantization or kind_of(dtype) in "fc" else [0, 1]
    value = draw(st.sampled_from(values)) if mode == "constant" else 0
    return _case(draw, ops.Pad(widths, mode=mode, value=value), src)


@strategy_for(ops.Slice, DTYPES)
def slice_of(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(most=6000)))
    bounds = st.one_of(st.none(), st.integers(-3, 3), st.integers(-80, 80))
    slices = st.builds(slice, bounds, bounds, st.sampled_from([1, 1, -1, 2, 3, -2, 7]))
    some = st.lists(st.one_of(slices, st.slices(9)), min_size=src.ndim // 2, max_size=src.ndim)
    return _case(draw, ops.Slice(draw(some)), src)


def _parts(draw: st.DrawFn) -> tuple[int, list[list[int]]]:
    """An axis, and shapes that differ only on it."""
    shape = draw(shapes(1, most=600))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    before, after = shape[:axis], shape[axis:][1:]
    lengths = st.lists(st.one_of(st.integers(0, 3), sizes), min_size=1, max_size=3)
    return axis, [[*before, min(length, 40), *after] for length in draw(lengths)]


@strategy_for(ops.Concat, DTYPES)
def concat(draw: st.DrawFn, dtype: DType) -> Case:
    axis, parts = _parts(draw)
    first = draw(tensor_infos([dtype], parts[0]))
    mixed = first.quantization is not None and dtype != INT32 and draw(st.booleans())
    kept = None if dtype == INT32 else first.quantization
    infos = {
        f"src{n}": numeric(draw, dtype, shape) if mixed else TensorInfo(shape, dtype, kept)
        for n, shape in enumerate(parts)
    }
    inputs = {slot: draw(tensors(info)) for slot, info in infos.items()}
    dst = requantized(draw, infos["src0"], required=mixed)
    return Case(ops.Concat(axis, count=len(parts)), inputs, **infos, dst=dst)


@strategy_for(ops.Split, DTYPES)
def split(draw: st.DrawFn, dtype: DType) -> Case:
    axis, parts = _parts(draw)
    lengths, shape = [part[axis] for part in parts], parts[0]
    shape[axis] = sum(lengths)
    op = ops.Split(len(lengths) if len(set(lengths)) == 1 else lengths, axis=axis)
    return _case(draw, op, draw(tensor_infos([dtype], shape)))


@strategy_for(ops.Tile, DTYPES)
def tile(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype], shapes(most=300)))
    repeats = [
        draw(st.sampled_from([1, 2, 1, 3, 0] if size > 1 else [1, 2, 19])) for size in src.shape
    ]
    return _case(draw, ops.Tile(repeats), src)


@strategy_for(ops.BroadcastTo, DTYPES)
def broadcast(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes())
    own = [draw(st.sampled_from([size, 1])) for size in shape][draw(st.integers(0, 1)) :]
    return _case(draw, ops.BroadcastTo(shape), draw(tensor_infos([dtype], own)))


def blocks(kind: type[ops.DepthToSpace | ops.SpaceToDepth], draw: st.DrawFn, dtype: DType) -> Case:
    op = kind(
        draw(st.sampled_from([2, 3, 1, 4])),
        order=draw(st.sampled_from(get_args(Order))),
        layout=draw(layouts),
    )
    images, height, width, channels = draw(shapes(4, 4, most=400))
    side, depth = (1, op.size**2) if kind is ops.DepthToSpace else (op.size, 1)
    shape = in_layout((images, height * side, width * side, channels * depth), op.layout)
    return _case(draw, op, draw(tensor_infos([dtype], shape)))


for _kind in (ops.DepthToSpace, ops.SpaceToDepth):
    strategy_for(_kind, DTYPES)(partial(blocks, _kind))


@strategy_for(ops.Range, (*FLOATS, INT16, INT32, INT64))
def range_of(draw: st.DrawFn, dtype: DType) -> Case:
    # Quarters are exact in every float type.
    unit = 0.25 if dtype in FLOATS and draw(st.booleans()) else 1
    start, step = draw(st.integers(-9, 9)), draw(st.sampled_from([1, 1, 2, -1, -3]))
    stop = start + draw(st.one_of(sizes, st.integers(-2, 2))) * step + draw(st.integers(0, 1))
    return Case(ops.Range(start * unit, stop * unit, step * unit, dtype=dtype), {})
