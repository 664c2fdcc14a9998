"""Products with very few rows or filters, as dot products.

Lanes run along the depth, so none is wasted on filters that do not exist. Both sides are read where
they lie, except for a few filters in columns, which are transposed first.
"""

from opslib._core.arrays import ceil_div, even_share
from opslib._core.sizes import largest, smallest
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Written
from opslib._lowering.rules.movement import permuted
from opslib.cpu._codegen import (
    Ptr,
    Span,
    Strip,
    Target,
    Var,
    Vec,
    current_target,
    loop,
    minimum,
    multiply_add,
    strips,
)
from opslib.cpu._codegen.dot import INDEPENDENT_SUMS
from opslib.cpu._kernels.common.coordinates import coordinates
from opslib.cpu._kernels.common.epilogue import Finish, Piece, finish_of
from opslib.cpu._kernels.common.folds import fold_each
from opslib.cpu._plan import CpuPlan, MayVary, Units
from .matrices import Matrices

_FEW_ROWS = 8
_MAX_SHORT_SIDE = 4
_LEAST_VECTORS = 4


def suits_dots(task: Product, target: Target) -> bool:
    """Whether the depth repays adding up the lanes of each sum."""
    if (shape := Matrices.of(task)) is None:
        return False
    if 2 * shape.filters <= target.lanes:
        return shape.depth >= (2 * shape.filters - 1) * target.lanes
    # Packed weights are quicker for all but one row, but a batch of them is rarely constant.
    has_few_rows = largest(shape.rows) <= _FEW_ROWS and not task.packs_once
    return task.depth_is_last and has_few_rows and shape.depth >= _LEAST_VECTORS * target.lanes


def most_rows(plan: CpuPlan, task: Product) -> int:
    """The most rows for which raw weights are better read as they are."""
    shape = Matrices.of(task)
    is_deep = shape is not None and shape.depth >= _LEAST_VECTORS * plan.target.lanes
    return int(is_deep and task.packs_once)


def partial_sums(height: int, width: int) -> int:
    """Each sum of a tile is split among this many lanes."""
    return current_target().lanes << ((INDEPENDENT_SUMS // (height * width)).bit_length() - 1)


def plan_raw(plan: CpuPlan, task: Product) -> None:
    shape = Matrices.of(task)
    assert shape is not None
    weights = task.weights
    if not task.depth_is_last and shape.filters > 1:
        with plan.packing():
            weights = permuted(plan, weights, (0, 2, 1))
    rows = max(smallest(shape.rows), 1)
    if rows < shape.filters:
        height = even_share(rows, _MAX_SHORT_SIDE)
        width = min(shape.filters, INDEPENDENT_SUMS // height)
    else:
        width = even_share(shape.filters, _MAX_SHORT_SIDE)
        height = min(rows, INDEPENDENT_SUMS // width)
    tiles = ceil_div(shape.rows, height) * ceil_div(shape.filters, width)
    cycles = task.dst.info.size * (shape.depth / plan.target.lanes + 3)
    cycles += task.weights.info.nbytes / plan.machine.l3_bandwidth
    plan.step(
        f"dot products, {height}x{width} at a time",
        multiply,
        src=task.src,
        weights=weights,
        bias=task.bias,
        dst=Written(task.dst),
        finish=finish_of(task),
        units=Units(task.dst.shape[0] * tiles, cycles),
        shape=MayVary(shape),
        height=height,
        width=width,
    )


def multiply(
    src: Ptr,
    weights: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    finish: Finish,
    units: Span,
    *,
    shape: Matrices,
    height: int,
    width: int,
) -> None:
    """A unit is a tile. The last one on either axis steps back rather than stick out."""
    depth = shape.depth
    padded = 1 << (width - 1).bit_length()
    lanes = partial_sums(height, width)
    grid = 0, ceil_div(shape.rows, height), ceil_div(shape.filters, width)
    with loop(units) as unit:
        image, down, across = coordinates(unit, grid)
        top = minimum(down * height, shape.rows - height)
        own = Strip(minimum(across * width, shape.filters - width), width, padded)
        x, w = shape.operands(image, src, weights)
        rows = [x + (top + n) * shape.src_steps[1] for n in range(height)]
        filters = [w + (own.offset + n) * depth for n in range(width)]
        sums = [[Var(Vec.full(0, lanes=lanes)) for _ in filters] for _ in rows]
        for strip in strips(depth, lanes):
            columns = [start.load(strip) for start in filters]
            for row, totals in zip(rows, sums, strict=True):
                cells = row.load(strip)
                for total, column in zip(totals, columns, strict=True):
                    total.value = multiply_add(cells, column, total.value)

        lined_up = [totals[min(n, width - 1)].value for totals in sums for n in range(padded)]
        results, pieces = fold_each(lined_up, "sum"), []
        for n in range(height):
            result = results.part(n * padded, padded)
            result = result if bias is None else result + bias.load(own)
            pieces.append(Piece(image * shape.rows + top + n, own, result))
        finish.store(pieces, dst, shape.pitch)
