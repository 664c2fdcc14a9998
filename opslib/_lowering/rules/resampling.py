"""Resize, as tables of the cells that each output row and column reads."""

from dataclasses import replace
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.sizes import largest, require_fixed
from opslib._core.tensor_info import FLOAT32, INT32, TensorInfo, scales, zero_points
from opslib.ops._checks import channels_last, in_layout, stored_alike
from opslib.ops.resampling import Samples
from ..ir.formulas.quantization import code_of, round_to_code
from ..ir.formulas.tracing import Expr, literal, setting, trace
from ..ir.plan import Plan
from ..ir.strides import as_lines
from ..ir.tasks.resampling import Mixing, Resampling, Taps
from ..ir.tasks.sampling import WeightedRows
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for
from .elementwise import as_float32, lower_quantization, tabulated, written_as_float32
from .movement import lower_pad, permute_into, permuted

_SHORT_ROW = 3


@rule_for(ops.Resize)
def lower_resize(plan: Plan[Any], op: ops.Resize, src: Tensor, dst: Tensor) -> None:
    require_fixed(src.shape[1:])
    rows, columns = op._samples(src.info)
    images, height, width, channels = channels_last(dst.shape, op.layout)
    shape = in_layout((images, len(rows.outputs), len(columns.outputs), channels), op.layout)
    inside = dst if shape == dst.shape else temporary(replace(dst.info, shape=shape))
    if largest(inside.info.size) and op._is_filtered:
        _filter(plan, op, src, inside, rows, columns)
    elif largest(inside.info.size):
        _resample(plan, op, src, inside, rows.positions, columns.positions)
    if inside is not dst:
        down, across = (
            (outputs.start, size - outputs.stop)
            for outputs, size in ((rows.outputs, height), (columns.outputs, width))
        )
        widths = [(0, 0), down, across, (0, 0)]
        ordered = [widths[axis] for axis in in_layout(range(4), op.layout)]
        lower_pad(plan, ops.Pad(ordered, value=op.fill), inside, dst)


def _filter(plan: Plan[Any], op: ops.Resize, src: Tensor, dst: Tensor, *samples: Samples) -> None:
    """Filters one axis and then the other. Each is moved to the front if its rows are too short."""
    x = as_float32(plan, src)
    with written_as_float32(plan, dst) as reals:
        for n, own in enumerate(samples):
            axis = op.layout.index("h") + n
            cells, weights = op._filter(n, x.shape[axis], own)
            tables = np.where(weights == 0, -1, cells).astype(INT32), weights.astype(FLOAT32)
            rows, shares = (tabulated(plan, table) for table in tables)
            (outer, size, inner), count = as_lines(x.shape, axis), len(own.outputs)
            shape = *x.shape[:axis], count, *x.shape[axis + 1 :]
            result = reals if n else temporary(TensorInfo(shape, FLOAT32))
            source, target = x.viewed((outer, size, inner)), result.viewed((outer, count, inner))
            if inner >= _SHORT_ROW:
                plan.add(WeightedRows(source, rows, shares, target))
            else:
                lines = permuted(plan, source, (1, 0, 2)).viewed((1, size, outer * inner))
                sums = temporary(TensorInfo((1, count, outer * inner), FLOAT32))
                plan.add(WeightedRows(lines, rows, shares, sums))
                permute_into(plan, sums.viewed((count, outer, inner)), target, (1, 0, 2))
            x = result


def _resample(plan: Plan[Any], op: ops.Resize, src: Tensor, dst: Tensor, *positions: Array) -> None:
    def planes(tensor: Tensor) -> Tensor:
        images, channels, *plane = tensor.shape
        return tensor if op.layout == "nhwc" else tensor.viewed((images * channels, *plane, 1))

    if op.mode == "bilinear" and any((axis % 1).any() for axis in positions):
        rows, columns = map(_neighbours, positions)
        plan.add(Resampling(planes(src), planes(dst), rows, columns, _mixing(src.info, dst.info)))
        return

    rows, columns = (_nearest(axis, op.nearest) for axis in positions)

    def select(source: Tensor, target: Tensor) -> None:
        plan.add(Resampling(planes(source), planes(target), rows, columns, None))

    # Requantize whichever is smaller, the input or the output.
    if stored_alike(src.info, dst.info):
        select(src, dst)
    elif largest(src.info.size) <= largest(dst.info.size):
        converted = temporary(replace(dst.info, shape=src.shape))
        lower_quantization(plan, ops.Quantize(), src, converted)
        select(converted, dst)
    else:
        selected = temporary(replace(src.info, shape=dst.shape))
        select(src, selected)
        lower_quantization(plan, ops.Quantize(), selected, dst)


def _nearest(positions: Array, rounding: str) -> Taps:
    fractions, wholes = np.modf(positions)
    rounds_up = {
        "floor": False,
        "ceil": fractions > 0,
        "round_prefer_floor": fractions > 0.5,
        "round_prefer_ceil": fractions >= 0.5,
    }[rounding]
    return Taps((wholes + rounds_up).astype(np.int32)[:, None], np.zeros_like(fractions))


def _neighbours(positions: Array) -> Taps:
    # An exact hit blends the cell with itself, because a weight of zero would turn inf into NaN.
    fractions, wholes = np.modf(positions)
    cells = np.stack([wholes, np.ceil(positions)], axis=1).astype(np.int32)
    return Taps(cells, np.where(fractions > 0, fractions, np.float32(0.5)))


def _mixing(src: TensorInfo, dst: TensorInfo) -> Mixing:
    def blend(first: Expr, second: Expr, weight: Expr) -> Expr:
        if src.quantization is None:
            return second.apply("multiply_add", weight, first * (1 - weight))
        # No multiply-add here, so that quantized results are the same with and without FMA.
        return first + (second - first) * weight

    def finish(mixed: Expr) -> Expr:
        if src.quantization is None:
            return mixed.to(dst.dtype)
        if stored_alike(src, dst):
            return round_to_code(mixed, literal(0, INT32), dst.dtype)
        # An infinite ratio would turn a real zero into NaN.
        ratio = min(float(scales(src)) / float(scales(dst)), 2.0**64)
        return code_of((mixed - setting(zero_points(src), FLOAT32)) * setting(ratio, FLOAT32), dst)

    return Mixing(
        trace(lambda stored: stored.to(FLOAT32), src.dtype),
        trace(blend, FLOAT32, FLOAT32, FLOAT32),
        trace(finish, FLOAT32),
    )
