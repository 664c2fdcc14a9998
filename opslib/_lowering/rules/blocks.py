"""The rules for weights that are quantized in blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div, round_up
from opslib._core.tensor_info import FLOAT32, INT8, INT32, UINT8, UINT16, TensorInfo
from ..ir.formulas.quantization import stored_value, zero_if_nan
from ..ir.formulas.tracing import Expr, clamp, setting, trace, where
from ..ir.plan import Plan
from ..ir.strides import dense_strides
from ..ir.tasks.blocks import BlockProduct
from ..ir.tasks.movement import Border, Copy
from ..ir.tasks.products import Epilogue
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for
from .elementwise import map_into, mapped
from .indexing import check_range, rows_at
from .reductions import reduced


@rule_for(ops.BlockFullyConnected)
def lower_block_fully_connected(
    plan: Plan[Any],
    op: ops.BlockFullyConnected,
    src: Tensor,
    weights: Tensor,
    scales: Tensor,
    dst: Tensor,
    zero_points: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    filters, depth = weights.shape[0], src.shape[-1]
    rows = src.info.size // depth
    if weights.dtype == INT8:
        with plan.packing():
            weights = mapped(plan, _unsigned, weights)
            zero_points = zero_points and mapped(plan, _unsigned, zero_points)
    task = BlockProduct(
        src.viewed((rows, depth)),
        weights.viewed((filters, weights.info.size // filters)),
        *(scales, zero_points, bias),
        dst=dst.viewed((rows, filters)),
        epilogue=Epilogue(trace(lambda x: stored_value(x, dst.info, op.activation), FLOAT32)),
        bits=op.bits,
        block=op._block_for(depth),
        quantizes_src=op.quantize_src,
    )
    plan.add(task)


def _unsigned(code: Expr) -> Expr:
    return code.to(UINT8) ^ 128 if code.dtype == INT8 else code.to(FLOAT32) + 128


def _resized(plan: Plan[Any], src: Tensor, width: int, fill: int = 0) -> Tensor:
    """A matrix with its rows cut or padded to ``width``."""
    if width == src.shape[1]:
        return src
    dst = temporary(TensorInfo((src.shape[0], width), src.dtype))
    if width < src.shape[1]:
        plan.add(Copy(src, dst, dense_strides(src.shape)))
    else:
        plan.add(Border(src, dst, (0, 0), "constant", np.array(fill, src.dtype)))
    return dst


def _map_blocks(
    plan: Plan[Any], function: Callable[..., Expr], sources: Sequence[Tensor], dst: Tensor
) -> None:
    """Maps (rows, blocks, block) into the matrix ``dst``, whose last block may be partial."""
    rows, blocks, block = shape = sources[0].shape
    if dst.shape[1] == blocks * block:
        map_into(plan, function, sources, dst.viewed(shape))
    else:
        whole = mapped(plan, function, *sources)
        plan.add(Copy(whole.viewed((rows, blocks * block)), dst, (blocks * block, 1)))


@rule_for(ops.BlockGather)
def lower_block_gather(
    plan: Plan[Any],
    op: ops.BlockGather,
    weights: Tensor,
    scales: Tensor,
    indices: Tensor,
    dst: Tensor,
    zero_points: Tensor | None = None,
) -> None:
    (table_rows, blocks), rows, width = scales.shape, indices.info.size, dst.shape[-1]
    block = op._block_for(width)
    if op.out_of_range == "error":
        check_range(plan, op, indices, (table_rows,))

    def two_bytes(byte: Expr) -> Expr:
        return (byte.to(UINT16) & 15) | (byte.to(UINT16) >> 4 << 8)

    def real(code: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
        middle = setting(op._middle(weights.info), FLOAT32) if zero is None else zero.to(FLOAT32)
        return ((code.to(FLOAT32) - middle) * scale.to(FLOAT32)).to(dst.dtype)

    codes = rows_at(plan, weights, indices)
    if op.bits == 4:
        codes = mapped(plan, two_bytes, codes).viewed((rows, 2 * codes.shape[1]), UINT8)
    codes = _resized(plan, codes, blocks * block).viewed((rows, blocks, block))
    numbers = [
        rows_at(plan, x, indices).viewed((rows, blocks, 1)) for x in (scales, zero_points) if x
    ]
    _map_blocks(plan, real, [codes, *numbers], dst.viewed((rows, width)))


@rule_for(ops.BlockQuantize)
def lower_block_quantize(
    plan: Plan[Any], op: ops.BlockQuantize, src: Tensor, weights: Tensor, scales: Tensor
) -> None:
    (rows, depth), middle = src.shape, op._middle(weights.info)
    block = op._block_for(depth)
    blocks = ceil_div(depth, block)
    values = _resized(plan, src, blocks * block).viewed((rows, blocks, block))
    steps = scales.viewed((rows, blocks, 1))

    def step(high: Expr, low: Expr) -> Expr:
        high, low = high.to(FLOAT32), low.to(FLOAT32)
        return (where(high > -low, high, low) * (-1 / middle)).to(scales.dtype)

    def code(x: Expr, scale: Expr) -> Expr:
        scale = scale.to(FLOAT32)
        exact = zero_if_nan(where(scale.eq(0), 0, x.to(FLOAT32) / scale))
        return (clamp(exact, -middle, middle - 1).apply("round").to(INT32) + middle).to(UINT8)

    map_into(plan, step, [reduced(plan, kind, values, 2) for kind in ("max", "min")], steps)
    codes = weights if op.bits == 8 else temporary(TensorInfo((rows, depth), UINT8))
    _map_blocks(plan, code, [values, steps], codes)
    if op.bits == 4:
        pairs = _resized(plan, codes, round_up(depth, 2), middle).viewed(weights.shape, UINT16)
        map_into(plan, lambda pair: (pair | pair >> 4).to(UINT8), [pairs], weights)
