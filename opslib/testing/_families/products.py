"""The strategies and tolerances of convolutions, fully connected layers and matrix products."""

import math
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops, reference
from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    BYTES,
    FLOAT32,
    FLOATS,
    INT8,
    INT32,
    DType,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
)
from opslib.ops._checks import Rounding, channels_last, in_layout
from opslib.ops._product_types import WINOGRAD_CHANNELS
from opslib.ops.elementwise import clamp_range
from opslib.reference._values import Value
from opslib.reference.products import dynamic_sums
from .._case import Case, strategy_for, tolerance_for
from .._strategies import quantizations, rarely, shapes, sizes, tensors
from .common import fused_activations, image_count, layouts, numeric, spanning
from .intervals import EPSILON, Interval, activated, in_float32, is_float, magnitude, within

_roundings = st.sampled_from(get_args(Rounding))


def any_size(draw: st.DrawFn) -> int:
    return 0 if rarely(draw) and draw(st.booleans()) else draw(sizes)


def product_case(
    draw: st.DrawFn,
    op: Any,
    dtype: DType,
    src_shape: tuple[int, ...],
    weights_shape: tuple[int, ...],
    channel_axis: int | None,
) -> Case:
    src_slot, weights_slot, *optional = op._slots.inputs
    src = numeric(draw, dtype, src_shape)
    weights = _weights(draw, dtype, weights_shape, channel_axis)
    infos = {src_slot: src, weights_slot: weights}
    if optional and draw(st.booleans()):
        infos["bias"] = TensorInfo(weights_shape[:1], dtype if dtype in FLOATS else INT32)
    if isinstance(op, ops.FullyConnected) and dtype == FLOAT32:
        infos[weights_slot] = TensorInfo(weights_shape, draw(st.sampled_from([dtype, *FLOATS])))
    # Weights stay finite: whether padding multiplies them by zero is up to the kernel.
    inputs = {slot: draw(tensors(info, extremes=slot == src_slot)) for slot, info in infos.items()}

    if dtype == INT32 or (dtype in BYTES and rarely(draw)):
        return Case(op, inputs, **infos, dst=OutputInfo(INT32))
    dst = None if dtype in FLOATS else spanning(draw, op, inputs, **infos)
    if dtype in BYTES and draw(st.integers(0, 5)) == 5:
        dst = OutputInfo(draw(st.sampled_from(FLOATS)))
    settings = {} if dtype in FLOATS else {"rounding": draw(_roundings)}
    if optional:
        settings["activation"] = draw(fused_activations)
    return Case(replace(op, **settings), inputs, **infos, dst=dst)


def _weights(draw: st.DrawFn, dtype: DType, shape: tuple[int, ...], axis: int | None) -> TensorInfo:
    if dtype not in BYTES:
        return TensorInfo(shape, dtype)
    stored = draw(st.sampled_from(BYTES[::-1]))
    quantization = draw(quantizations(stored, shape, draw(st.sampled_from([axis, None]))))
    if not draw(st.booleans()):
        symmetric = 0 if stored == INT8 else 128
        quantization = QuantizationInfo(quantization.scale, symmetric, quantization.axis)
    return TensorInfo(shape, stored, quantization)


def window_geometry(draw: st.DrawFn, *, pooling: bool = False) -> tuple[Any, Any, dict[str, Any]]:
    """A plane, a window that fits it, and the stride, dilation and padding between them."""
    plane, window, stride, dilation, padding = [], [], [], [], []
    same = draw(st.integers(0, 3)) == 3
    for longest in (7, 36):
        taps = draw(st.sampled_from([1, 3, 2, 3, 5, 7, 13]))
        spacing = draw(st.sampled_from([1, 1, 1, 2, 3, 9]))
        reach = spacing * (taps - 1) + 1
        ends = [draw(st.integers(0, reach - 1 if pooling else reach)) for _ in range(2)]
        # A plane as large as the dilation leaves no pooling window without a cell.
        smallest = max(spacing if pooling else 1, 1 if same else reach - sum(ends))
        plane.append(smallest + draw(st.integers(0, longest)))
        window.append(taps)
        stride.append(draw(st.sampled_from([1, 1, 2, 3])))
        dilation.append(spacing)
        padding.append(ends)
    geometry = {"stride": stride, "dilation": dilation, "padding": "same" if same else padding}
    return plane, window, geometry


@strategy_for(ops.Conv2d, FLOATS + BYTES)
def conv(draw: st.DrawFn, dtype: DType) -> Case:
    style = draw(st.sampled_from(["dense", "depthwise", "pointwise", "grouped", "3x3"]))
    plane, window, geometry = window_geometry(draw)
    if style == "pointwise":
        plane, window = [min(size, 12) for size in plane], [1, 1]
        geometry = {"stride": draw(st.integers(1, 2))}
    if style == "3x3":
        plane, window = [draw(st.integers(3, 14)) for _ in range(2)], [3, 3]
        geometry = {"padding": draw(st.sampled_from([1, 0, ((2, 0), (1, 3))]))}
    if style == "depthwise":
        groups, depth, each = draw(sizes), 1, draw(st.sampled_from([1, 1, 1, 2, 3, 8, 17]))
        groups = min(groups, 130 // each)
    else:
        groups = draw(st.integers(2, 3)) if style == "grouped" else 1
        depth, each = min(any_size(draw), 300 // (window[0] * window[1]) + 1), any_size(draw)
    layout = draw(layouts)
    src = in_layout((image_count(draw), *plane, groups * depth), layout)
    weights = in_layout((groups * each, *window, depth), layout)
    return product_case(
        draw, ops.Conv2d(groups=groups, layout=layout, **geometry), dtype, src, weights, 0
    )


@strategy_for(ops.ConvTranspose2d, FLOATS + BYTES)
def conv_transpose(draw: st.DrawFn, dtype: DType) -> Case:
    plane, window, stride, dilation, extra, padding = [], [], [], [], [], []
    for longest in (5, 17):
        plane.append(draw(st.integers(1, longest)))
        stride.append(draw(st.sampled_from([2, 2, 1, 3, 4])))
        window.append(draw(st.sampled_from([stride[-1], 3, 2 * stride[-1], 1, 2, 5])))
        dilation.append(draw(st.sampled_from([1, 1, 1, 2, 3, 9])))
        extra.append(draw(st.sampled_from([0, 0, 0, 1, 6])))
        reach = dilation[-1] * (window[-1] - 1) + 1
        spare = (plane[-1] - 1) * stride[-1] + reach + extra[-1] - 1
        before = draw(st.integers(0, min(spare, reach + 2)))
        padding.append((before, draw(st.integers(0, min(spare - before, reach + 2)))))

    style = draw(st.sampled_from(["dense", "dense", "depthwise", "grouped"]))
    if style == "depthwise":
        groups, depth, each = min(draw(sizes), 33), 1, draw(st.sampled_from([1, 1, 2, 3]))
    else:
        groups = draw(st.integers(2, 3)) if style == "grouped" else 1
        depth, each = min(any_size(draw), 33), min(any_size(draw), 33)
    layout = draw(layouts)
    op = ops.ConvTranspose2d(
        stride,
        padding=draw(st.sampled_from([padding, padding, "same", "valid"])),
        output_padding=extra,
        dilation=dilation,
        groups=groups,
        layout=layout,
    )
    src = in_layout((image_count(draw), *plane, groups * depth), layout)
    return product_case(draw, op, dtype, src, in_layout((groups * each, *window, depth), layout), 0)


@strategy_for(ops.FullyConnected, FLOATS + BYTES)
def fully_connected(draw: st.DrawFn, dtype: DType) -> Case:
    row = draw(shapes(1, 3, most=1200))
    depth = TensorInfo(row, dtype).size
    return product_case(
        draw, ops.FullyConnected(), dtype, (any_size(draw), *row), (any_size(draw), depth), 0
    )


@strategy_for(ops.DynamicFullyConnected, FLOATS)
def dynamic_fully_connected(draw: st.DrawFn, dtype: DType) -> Case:
    per, symmetric = draw(st.sampled_from(["row", "tensor"])), draw(st.booleans())
    shape, codes = (draw(sizes), draw(sizes)), draw(st.sampled_from(BYTES[::-1]))
    is_reduced = codes.kind == "i" and draw(st.booleans())
    op = ops.DynamicFullyConnected(
        draw(fused_activations), per=per, symmetric=symmetric, reduce_range=is_reduced
    )
    axis = draw(st.sampled_from([0, None]))
    weights = TensorInfo(shape, codes, draw(quantizations(codes, shape=shape, axis=axis)))
    src = TensorInfo((*draw(shapes(0, 2, most=100)), shape[1]), dtype)
    inputs = {"src": draw(tensors(src, extremes=rarely(draw))), "weights": draw(tensors(weights))}
    if draw(st.booleans()):
        inputs["bias"] = draw(tensors(TensorInfo(shape[:1], dtype), extremes=False))
    return Case(op, inputs, weights=weights)


@tolerance_for(ops.DynamicFullyConnected)
def dynamic_tolerance(case: Case, slot: str) -> Interval:
    op, values = case.op, {name: Value(x, case.infos[name]) for name, x in case.inputs.items()}
    assert isinstance(op, ops.DynamicFullyConnected)
    sums = dynamic_sums(op, values["src"], values["weights"])
    bias = values["bias"].real if "bias" in values else np.zeros(1)
    error = 3 * EPSILON * (magnitude(sums) + magnitude(bias))
    return activated(sums + bias, error, op.activation, case)


@strategy_for(ops.MatMul, (*FLOATS, *BYTES, INT32))
def matmul(draw: st.DrawFn, dtype: DType) -> Case:
    batch, depth = draw(st.lists(st.integers(1, 3), max_size=3)), any_size(draw)
    op = ops.MatMul(draw(st.booleans()), transpose_rhs=draw(st.booleans()))

    def operand(depth_is_last: bool) -> tuple[int, ...]:
        if rarely(draw):
            return (depth,)
        own = [draw(st.sampled_from([size, 1])) for size in batch]
        matrix = (any_size(draw), depth)[:: 1 if depth_is_last else -1]
        return *own[draw(st.integers(0, len(batch))) :], *matrix

    lhs, rhs = operand(not op.transpose_lhs), operand(op.transpose_rhs)
    return product_case(
        draw, op, dtype, lhs, rhs, len(rhs) - 1 - op.transpose_rhs if len(rhs) > 1 else None
    )


@tolerance_for(ops.Conv2d, ops.Conv3d, ops.ConvTranspose2d, ops.FullyConnected, ops.MatMul)
def product_tolerance(case: Case, slot: str) -> Interval | None:
    fused = getattr(case.op, "activation", None)
    if not is_float(case):
        return None if clamp_range(fused) else within(case, slot, 1)
    if case.infos[case.op._slots.inputs[0]].dtype in BYTES:
        bare = replace(case.op, activation=None) if fused else case.op  # type: ignore[call-arg]
        infos = case.infos | {"dst": OutputInfo("float32")}
        exact = reference.run(bare, case.inputs, **infos)["dst"].astype(np.float64)
        return activated(exact, 3 * EPSILON * magnitude(exact), fused, case)
    if isinstance(case.op, ops.MatMul):
        terms = case.op._operands(case.infos["lhs"], case.infos["rhs"])[0].depth
    else:
        terms = math.prod(case.infos["weights"].shape[1:])
    sizes = in_float32(case, magnitude)
    error = max(terms, 32) * EPSILON * sizes
    if _may_use_winograd(case) and (finite := sizes[np.isfinite(sizes)]).size:
        # Rounding follows the largest values in a patch, up to what the guard lets through.
        nearby = max(terms, 32) * EPSILON * _largest_in_a_patch(sizes, case)
        error = np.fmin(nearby, error + 1e-4 * np.fmax(sizes, np.median(finite)))
    return activated(in_float32(case), error, fused, case)


def _may_use_winograd(case: Case) -> bool:
    op = case.op
    if not isinstance(op, ops.Conv2d) or (op.stride, op.dilation, op.groups) != ((1, 1), (1, 1), 1):
        return False
    filters, *window, channels = channels_last(case.infos["weights"].shape, op.layout)
    return window == [3, 3] and min(filters, channels) >= WINOGRAD_CHANNELS


def _largest_in_a_patch(values: Array, case: Case) -> Array:
    """The maximum within three cells of each output, which covers any Winograd patch it is in."""
    assert isinstance(case.op, ops.Conv2d)
    nearby = ops.Pool2d("max", size=7, stride=1, padding=3, layout=case.op.layout)
    return reference.run(nearby, {"src": values.astype(np.float32)})["dst"]
