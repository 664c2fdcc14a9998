"""Convolution, fully connected and matrix products."""

import math
from typing import Any, NamedTuple

from ..._arrays import ceil_div
from ..._lowering.epilogues import widening
from ..._lowering.plan import Tensor, Written, temporary
from ..._lowering.tasks import Copy, Product
from ..._tensor_info import FLOATS, TensorInfo
from .._step import ClPlan
from .sliding import plan_depthwise, window_sizes

_SLAB = 16
_INDICES = {"single": "0", "filter": "filter", "element": "(pixel) * FILTERS + filter"}


class Tile(NamedTuple):
    """A work-item's sums, and the work-items across a group. ``speed`` is relative to the first."""

    rows: int
    columns: int
    across: int
    speed: float

    def shape(self, group: int) -> tuple[int, int]:
        across = min(self.across, group)
        return group // across * self.rows, across * self.columns


_SMALL = Tile(4, 4, 16, 0.65)
TILES = (Tile(8, 8, 16, 1), Tile(8, 4, 16, 0.85), _SMALL, Tile(4, 4, 8, 0.55), Tile(4, 4, 4, 0.4))


def plan_product(plan: ClPlan, task: Product) -> None:
    images, _, _, channels = task.src.shape
    filters = task.dst.shape[-1]
    operands = _operands(plan, task)
    if task.groups == channels > 1:
        plan_depthwise(plan, task, operands)
        return

    # Images that meet the same weights are one tall matrix.
    batch = task.batch if any(axis.weights_stride for axis in task.batch) else ()
    matrices = math.prod(axis.size for axis in batch)
    pixels = task.dst.info.size // (matrices * filters)
    tile = _choose_tile(plan, task, pixels, filters // task.groups, matrices * task.groups)
    high, wide = tile.shape(plan.device.group)
    tiles = ceil_div(pixels, high) * ceil_div(filters // task.groups, wide)
    set_size = task.weights.info.size // task.weights.shape[0]
    plan.step(
        f"implicit GEMM, {high}x{wide} tiles",
        "epilogue product",
        groups=matrices * task.groups * tiles,
        sizes=window_sizes(task.rows, task.columns)
        | {
            "PIXELS": pixels,
            "CHANNELS": channels,
            "FILTERS": filters,
            "PITCH": task.pitch or filters,
            "GROUPS": task.groups,
            "GROUP_CHANNELS": channels // task.groups,
            "GROUP_FILTERS": filters // task.groups,
            "RANK": len(batch),
            "SIZE": [axis.size for axis in batch],
            "SRC_STRIDE": [axis.src_stride * task.src.info.size // images for axis in batch],
            "WEIGHTS_STRIDE": [axis.weights_stride * set_size for axis in batch],
        },
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        ACROSS=min(tile.across, plan.device.group),
        # On a CPU device, unrolling costs much compile time and gains nothing.
        SLAB_UNROLLING=f'_Pragma("unroll {_SLAB if plan.device.is_gpu else 1}")',
        **operands,
    )


def _depth_first(plan: ClPlan, task: Product) -> Tensor:
    """The weights as (sets, depth, filters), in which neighbouring filters are neighbours."""
    if not task.depth_is_last or not task.weights.info.size:
        return task.weights
    sets, filters, depth = task.weights.shape
    packed = temporary(TensorInfo((sets, depth, filters), task.weights.dtype))
    with plan.packing():
        plan.add(Copy(task.weights, packed, (filters * depth, 1, depth)))
    return packed


def _operands(plan: ClPlan, task: Product) -> dict[str, Any]:
    """The arguments of a step that are the same for both kinds of convolution."""
    operands = {f"operand{n}": x for n, x in enumerate(task.epilogue.operands)}
    extents = zip(operands, task.epilogue.extents(task.dst.shape[-1]), strict=True)
    weights = _depth_first(plan, task)
    return {
        "tensors": {
            "src": task.src,
            "weights": weights,
            "bias": task.bias,
            "dst": Written(task.dst),
        }
        | operands,
        "formulas": {
            "widen_src": widening(task.src.dtype, task.src_zero_point),
            "widen_weight": widening(weights.dtype, task.weights_zero_point),
            "widen_bias": task.bias and widening(task.bias.dtype, 0),
            "finish": task.epilogue.formula,
        },
        "IS_FLOAT": int(task.src.dtype in FLOATS),
        "OPERANDS(pixel, filter)": "".join(f", {name}[{_INDICES[x]}]" for name, x in extents),
    }


def _choose_tile(plan: ClPlan, task: Product, pixels: int, filters: int, copies: int) -> Tile:
    """The tile with which the busiest compute unit is done first."""
    if not plan.specialises(max(task.src.info.size, task.dst.info.size)):
        return _SMALL

    def time(tile: Tile) -> float:
        high, wide = tile.shape(plan.device.group)
        if 4 * _SLAB * (high + 4 + wide) > plan.device.local_bytes:
            return math.inf
        tiles = copies * ceil_div(pixels, high) * ceil_div(filters, wide)
        return ceil_div(tiles, plan.device.compute_units) * high * wide / tile.speed

    return min(TILES, key=time)
