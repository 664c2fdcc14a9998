"""A matrix product whose depth or width varies, as a batch of products of a fixed size."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest, size_max, varies
from opslib._core.tensor_info import FLOAT32, TensorInfo
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.movement import Border, Copy
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._checks import broadcast
from opslib.ops.products import Matrices
from ..dispatch import applied
from ..elementwise import as_float32, written_as_float32
from ..movement import permuted

_TILE_DEPTH, _TILE_WIDTH = 96, 48


def _cut(size: int, tile: int) -> tuple[int, int]:
    """The number of tiles, and their size."""
    tile = min(tile, largest(size))
    return (size_max(ceil_div(size, tile), 1), tile) if varies(size) else (1, size)


def multiply_in_tiles(
    plan: Plan[Any], left: Matrices, right: Matrices, lhs: Tensor, rhs: Tensor, dst: Tensor
) -> None:
    rows, depth, width = left.outer, left.depth, right.outer
    down, across = _cut(depth, _TILE_DEPTH), _cut(width, _TILE_WIDTH)

    def tiles(x: Tensor, side: Matrices, outer: tuple[int, int], order: str) -> Tensor:
        """The axes are the batch, o and d for the tiles, and O and D within one."""
        axes, cuts = ("boOdD", (outer, down)) if side.depth_is_last else ("bdDoO", (down, outer))
        count, sizes = (
            math.prod(side.batch),
            (side.outer, depth)[:: 1 if side.depth_is_last else -1],
        )
        x = as_float32(plan, x).viewed((count, *sizes))
        if (shape := (count, *map(math.prod, cuts))) != x.shape:
            padded = temporary(TensorInfo(shape, FLOAT32))
            plan.add(Border(x, padded, (0, 0, 0), "constant", np.zeros((), FLOAT32)))
            x = padded
        x = permuted(plan, x.viewed((count, *cuts[0], *cuts[1])), [axes.index(n) for n in order])
        return x.viewed((*side.batch, *x.shape[1:]))

    operands = {
        "lhs": tiles(lhs, left, (1, rows), "bdoOD"),
        "rhs": tiles(rhs, right, across, "bdoDO"),
    }
    sums = applied(plan, ops.MatMul(), **operands)
    if down[0] != 1:
        sums = applied(plan, ops.Reduce("sum", axes=-4), src=sums)
    count, pitch = math.prod(broadcast(left.batch, right.batch) or ()), math.prod(across)
    lines = permuted(plan, sums.viewed((count, across[0], rows, across[1])), (0, 2, 1, 3))
    with written_as_float32(plan, dst) as reals:
        plan.add(Copy(lines, reals.viewed((count * rows, width)), (pitch, 1)))
