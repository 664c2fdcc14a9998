"""3x3 convolution by Winograd's algorithm, which takes up to four times fewer multiplications.

The output is cut into square *patches*. Once transformed, each of a patch's positions is a matrix
product of its own. A block of patches goes through all three stages while it is in the cache.
"""

from typing import NamedTuple

import numpy as np

from ...._arrays import CACHE_LINE, ceil_div
from ...._lowering.epilogues import Extent
from ...._lowering.plan import Written
from ...._lowering.tasks import Product
from ...._tensor_info import INT64
from ..._step import CpuPlan, Scratch, Units
from ...codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    cases,
    current_target,
    loop,
    minimum,
    strips,
    when,
    where,
)
from .._epilogue import Finish, Piece
from .._indexing import rows_of
from . import transforms
from .arithmetic import centred_arithmetic
from .patches import TRANSFORM_CYCLES, Patches, choose_patches
from .registers import add_products, unrolling
from .winograd_weights import plan_weights


def plan_winograd(plan: CpuPlan, task: Product, side: int) -> None:
    arithmetic = centred_arithmetic(task)
    patches = choose_patches(task, side, arithmetic, plan.target, plan.threads)
    with plan.packing():
        weights = plan_weights(plan, task, arithmetic, patches)

    positions, width, blocks = patches.reach**2, patches.panel_width, patches.blocks
    steps = blocks.size * positions * (patches.words + 2 * TRANSFORM_CYCLES * patches.slabs)
    plan.step(
        f"Winograd {side}x{side}, {patches.tile_height}x{width} {arithmetic.name} tiles",
        convolve,
        *(task.src, np.full(patches.channels, task.src_zero_point, task.src.dtype)),
        *(weights, task.bias, Written(task.dst), arithmetic.convert_src),
        *task.epilogue,
        Scratch(positions * patches.plane(patches.depth) * patches.word, weights.dtype),
        Scratch(positions * patches.plane(width), arithmetic.total),
        Scratch(side**2 * width * (blocks.largest if patches.slabs > 1 else 1), arithmetic.total),
        Units(
            blocks.parts * patches.panels,
            steps * patches.filters / (2 * patches.lanes),
            blocks.largest * positions * patches.words / patches.lanes * TRANSFORM_CYCLES,
        ),
        patches=patches,
        extents=task.epilogue.extents(patches.filters),
        pitch=task.pitch or patches.filters,
    )


def convolve(
    src: Ptr,
    zeros: Ptr,
    weights: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    convert: VectorFormula,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    cells: Ptr,
    products: Ptr,
    totals: Ptr,
    units: Span,
    *,
    patches: Patches,
    extents: tuple[Extent, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one block."""
    width, filters = patches.panel_width, patches.filters
    finish, depth = Finish(formula, operands, extents, filters), patches.depth * patches.word
    with rows_of(units, patches.panels) as (block, panels):
        first, count = patches.blocks.bounds(block)
        with loop(count) as n:
            _transform_input(src, zeros, convert, cells + n * depth, first + n, patches)
        with loop(panels) as panel:
            start = panel * width
            own = weights + start * (patches.reach**2 * patches.words * patches.word)
            for used in cases(
                minimum(filters - start, width), (min(width, filters), filters % width or width)
            ):
                ends = _Ends(bias and bias + start, finish.moved(0, start), dst + start, pitch)
                with loop(patches.slabs) as number:
                    slab = number if patches.slabs > 1 else 0
                    _multiply(cells, own, products, count, used, slab, patches)
                    with loop(count) as n:
                        kept = totals + (n * (patches.side**2 * width) if patches.slabs > 1 else 0)
                        own_products = products + n * width
                        _transform_output(
                            own_products, kept, first + n, used, number, ends, patches
                        )


def _transform_input(
    src: Ptr, zeros: Ptr, convert: VectorFormula, cells: Ptr, patch: Scalar, patches: Patches
) -> None:
    rows, columns, reach = patches.rows, patches.columns, patches.reach
    lanes = patches.lanes * patches.word
    plane = patches.plane(patches.depth) * patches.word
    image, top, left = patches.corner(patch)
    addresses = Ptr.on_stack(INT64, reach * reach)
    with loop(reach) as row:
        y = top + row - rows.before
        for n in range(reach):
            x = left + (n - columns.before)
            cell = src + ((image * rows.size + y) * columns.size + x) * patches.channels
            inside = (y >= 0) & (y < rows.size) & (x >= 0) & (x < columns.size)
            addresses[row * reach + n] = where(inside, cell.address, zeros.address)

    halfway = Ptr.on_stack(cells.dtype, reach * reach * lanes)
    for strip in strips(patches.channels, lanes):
        with loop(reach) as row:
            line = [Ptr.at(addresses[row * reach + n], src.dtype).load(strip) for n in range(reach)]
            for n, value in enumerate(transforms.of_cells(list(map(convert, line)))):
                halfway.store(Strip.whole((row + n * reach) * lanes, lanes), value)
        with loop(reach) as column:
            line = [
                halfway.load(Strip.whole((column * reach + n) * lanes, lanes)) for n in range(reach)
            ]
            out = (cells + (column * plane + strip.offset)).opaque()
            for n, value in enumerate(transforms.of_cells(line)):
                out.store(Strip.whole(n * reach * plane, lanes), value)


def _multiply(
    cells: Ptr,
    weights: Ptr,
    products: Ptr,
    count: Scalar,
    filters: int,
    slab: Index,
    patches: Patches,
) -> None:
    height, width, words, word = (
        patches.tile_height,
        patches.panel_width,
        patches.words,
        patches.word,
    )
    lanes, depth, row_elements = patches.lanes, patches.depth, width * word
    first = slab * patches.slab_words
    cells, weights = cells + first * word, weights + first * row_elements
    vectors = ceil_div(filters, lanes)
    unroll = unrolling([words, patches.slab_words], height * vectors)
    # While the tiles pass over one position's weights, each fetches its share of the next one's.
    share = ceil_div(unroll * row_elements, ceil_div(patches.blocks.smallest, height))
    with loop(patches.reach**2) as position:
        own = (weights + position * (words * row_elements)).opaque()
        ahead = Var(words * row_elements)
        with loop(0, count, height) as start:
            patch = minimum(start, count - height)
            origin = (cells + (position * patches.plane(depth) + patch * depth) * word).opaque()
            zero = Vec.full(0, products.dtype)
            sums = [[Var(zero) for _ in range(vectors)] for _ in range(height)]
            with loop(0, minimum(words - first, patches.slab_words), unroll) as step:
                inputs = [origin + (step + row * depth) * word for row in range(height)]
                add_products(sums, inputs, own + step * row_elements, unroll, row_elements)
                for offset in range(0, share, CACHE_LINE // weights.dtype.itemsize):
                    (own + (ahead.value + offset)).prefetch(level=2)
                ahead.value += share
            out = (products + (position * patches.plane(width) + patch * width)).opaque()
            for row, totals in enumerate(sums):
                for n, total in enumerate(totals):
                    out.store(Strip.whole(row * width + n * lanes, lanes), total.value)


class _Ends(NamedTuple):
    """Where a panel's results start from, and where they go."""

    bias: Ptr | None
    finish: Finish
    dst: Ptr
    pitch: int


def _transform_output(
    products: Ptr,
    totals: Ptr,
    patch: Scalar,
    filters: int,
    slab: Scalar,
    ends: _Ends,
    patches: Patches,
) -> None:
    """Adds a slab's share to the patch's ``totals``, and stores them after the last one."""
    rows, columns, side, reach = patches.rows, patches.columns, patches.side, patches.reach
    lanes, plane = patches.lanes, patches.plane(patches.panel_width)
    image, top, left = patches.corner(patch)
    extent = minimum(rows.outputs - top, side), minimum(columns.outputs - left, side)
    first = (image * rows.outputs + top) * columns.outputs + left
    halfway = Ptr.on_stack(products.dtype, side * reach * lanes)

    for strip in strips(filters):
        with loop(reach) as column:
            start = (products + (column * plane + strip.offset)).opaque()
            line = [start.load(Strip.whole(n * reach * plane, lanes)) for n in range(reach)]
            for n, value in enumerate(transforms.to_outputs(line)):
                halfway.store(_vector(column + n * reach), value)
        bias = None if ends.bias is None else ends.bias.load(strip).to(products.dtype)
        outputs = totals + strip.offset * side**2
        with loop(extent[0]) as row:
            line = [halfway.load(_vector(row * reach + n)) for n in range(reach)]
            for n, value in enumerate(transforms.to_outputs(line)):
                place, total, before = (
                    _vector(row * side + n),
                    transforms.finished(value, side),
                    bias,
                )
                if patches.slabs > 1:
                    before = where(slab > 0, outputs.load(place), 0 if bias is None else bias)
                outputs.store(place, total if before is None else total + before)
        with when(slab.eq(patches.slabs - 1)):
            _store(outputs, strip, first, extent, ends, patches)


def _vector(position: Index) -> Strip:
    lanes = current_target().lanes
    return Strip.whole(position * lanes, lanes)


def _store(
    outputs: Ptr,
    strip: Strip,
    first: Scalar,
    extent: tuple[Scalar, Scalar],
    ends: _Ends,
    patches: Patches,
) -> None:
    (high, wide), side, pitch = extent, patches.side, patches.columns.outputs
    across = min(ends.finish.pieces_together(ends.dst), side)
    down = ends.finish.pieces_together(ends.dst) // across
    with loop(0, high, down) as row:
        with loop(0, wide, across) as column:
            # At the edge of the image, the last output stands in for those beyond it.
            ys = [row, *(minimum(row + n, high - 1) for n in range(1, down))]
            xs = [column, *(minimum(column + n, wide - 1) for n in range(1, across))]
            pieces = [
                Piece(first + y * pitch + x, strip, outputs.load(_vector(y * side + x)))
                for y in ys
                for x in xs
            ]
            ends.finish.store(pieces, ends.dst, ends.pitch)
