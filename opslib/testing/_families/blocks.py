"""The strategies and tolerances for weights that are quantized in blocks."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import BYTES, FLOATS, INT8, UINT8, DType, OutputInfo, TensorInfo
from opslib.ops.blocks import Blocks
from opslib.reference._values import Value
from opslib.reference.blocks import real_src, real_weights
from .._case import Case, strategy_for, tolerance_for
from .._strategies import rarely, shapes, tensors
from .common import fused_activations
from .indexing import any_indices
from .intervals import EPSILON, NEGLIGIBLE, Interval, activated, magnitude, within
from .products import any_size

_depths = st.one_of(st.sampled_from([64, 256]), st.integers(1, 300))
_blocks = st.sampled_from([32, 16, None, 128, 17, 24, 100])


def _format(draw: st.DrawFn) -> dict[str, Any]:
    return {"bits": draw(st.sampled_from([4, 8])), "block": draw(_blocks)}


def _weights(draw: st.DrawFn, op: Blocks, dtype: DType, rows: int, depth: int) -> dict[str, Array]:
    blocks = ceil_div(depth, op._block_for(depth))
    length = ceil_div(draw(st.sampled_from([depth, blocks * (op.block or depth)])) * op.bits, 8)
    weights = draw(tensors(TensorInfo((rows, length), dtype)))
    numbers = TensorInfo((rows, blocks), draw(st.sampled_from(FLOATS)))
    inputs = {"weights": weights, "scales": draw(tensors(numbers, extremes=False))}
    if draw(st.booleans()):
        zeros = draw(tensors(TensorInfo(numbers.shape, dtype))) >> (8 - op.bits)
        inputs["zero_points"] = (zeros + 0.5).astype(numbers.dtype) if rarely(draw) else zeros
    return inputs


@strategy_for(ops.BlockFullyConnected, FLOATS)
def block_fully_connected(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.BlockFullyConnected(
        draw(fused_activations), quantize_src=draw(st.booleans()), **_format(draw)
    )
    depth, filters = draw(_depths), any_size(draw)
    src = TensorInfo((*draw(shapes(0, 2, most=300)), depth), dtype)
    codes = INT8 if op.bits == 8 and draw(st.booleans()) else UINT8
    inputs = {"src": draw(tensors(src, extremes=rarely(draw)))}
    inputs |= _weights(draw, op, codes, filters, depth)
    if draw(st.booleans()):
        inputs["bias"] = draw(tensors(TensorInfo((filters,), dtype), extremes=False))
    return Case(op, inputs)


@tolerance_for(ops.BlockFullyConnected)
def block_product_tolerance(case: Case, slot: str) -> Interval:
    op, values = case.op, {name: Value(x, case.infos[name]) for name, x in case.inputs.items()}
    assert isinstance(op, ops.BlockFullyConnected)
    src, bias = (
        real_src(op, values["src"]),
        values["bias"].real if "bias" in values else np.zeros(1),
    )
    depth, parts = src.shape[-1], (values["weights"], values["scales"], values.get("zero_points"))
    weights = real_weights(op, depth, *parts).T
    sizes = magnitude(src) @ magnitude(weights) + magnitude(bias)
    error = max(depth, 32) * EPSILON * sizes + NEGLIGIBLE
    return activated(src @ weights + bias, error, op.activation, case)


@strategy_for(ops.BlockGather, BYTES)
def block_gather(draw: st.DrawFn, dtype: DType) -> Case:
    form: dict[str, Any] = _format(draw) | ({"bits": 8} if dtype == INT8 else {})
    rows, width = any_size(draw), draw(_depths)
    op = ops.BlockGather(width=width, **form)
    indices = any_indices(draw, draw(shapes(0, 2, most=40)), rows)
    dst = OutputInfo(draw(st.sampled_from([None, *FLOATS])))
    return Case(op, _weights(draw, op, dtype, rows, width) | {"indices": indices}, dst=dst)


@tolerance_for(ops.BlockGather)
def block_gather_tolerance(case: Case, slot: str) -> Interval | None:
    """Only a zero point that is a float makes the difference from a code inexact."""
    zero_points = case.infos.get("zero_points")
    return within(case, slot, 0) if zero_points and zero_points.dtype in FLOATS else None


@strategy_for(ops.BlockQuantize, FLOATS)
def block_quantize(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensors(TensorInfo((any_size(draw), draw(_depths)), dtype), extremes=rarely(draw)))
    scales = OutputInfo(draw(st.sampled_from([None, *FLOATS])))
    return Case(ops.BlockQuantize(**_format(draw)), {"src": src}, scales=scales)
