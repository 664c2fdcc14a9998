"""3x3 convolution by Winograd's algorithm, which takes up to four times fewer multiplications.

The output is cut into square *patches*. Once transformed, each of a patch's positions is a matrix
product of its own. A block of patches goes through all three stages while it is in the cache.
"""

from typing import NamedTuple

import numpy as np

from ...._arrays import CACHE_LINE, ceil_div, round_up
from ...._lowering.epilogues import Extent
from ...._lowering.plan import Tensor, Written, temporary
from ...._lowering.tasks import Product
from ...._lowering.winograd import is_eligible, patch_count
from ...._tensor_info import FLOAT32, FLOAT64, INT64, TensorInfo
from ....ops._sliding import Axis
from ..._step import CpuPlan, Scratch, Units
from ...codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Var,
    Vec,
    VectorFormula,
    cases,
    current_target,
    loop,
    minimum,
    strips,
    where,
)
from .._epilogue import Finish, Piece
from .._indexing import coordinates, rows_of
from . import transforms
from .arithmetic import Arithmetic
from .packing import plan_packing
from .registers import add_products, unrolling
from .tiling import Cut, Panels, choose_tile

# Cycles to transform one vector of one position, and to fetch a byte of weights from memory.
_TRANSFORM_CYCLES = 2.5
_FETCH_CYCLES = 0.25
# With fewer patches in a block, its products would wait for their weights.
_MIN_BLOCK_PATCHES = 24


class Patches(NamedTuple):
    side: int
    rows: Axis
    columns: Axis
    channels: int
    filters: int
    panel_width: int
    tile_height: int
    # The patches of all images, in blocks.
    blocks: Cut

    @property
    def reach(self) -> int:
        return self.side + 2

    @property
    def panels(self) -> int:
        return ceil_div(self.filters, self.panel_width)

    def plane(self, width: int) -> int:
        """The elements of one position. An odd number of lines spreads them over the cache."""
        line = CACHE_LINE // 4
        return (ceil_div(self.blocks.largest * width, line) | 1) * line

    def corner(self, patch: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The image, and the first row and column of the patch's outputs."""
        grid = (ceil_div(axis.outputs, self.side) for axis in (self.rows, self.columns))
        image, down, across = coordinates(patch, (0, *grid))
        return image, down * self.side, across * self.side


def choose_side(task: Product, target: Target) -> int | None:
    """The side of the patches that are quickest, or None if plain convolution is."""
    channels, filters = task.src.shape[-1], task.dst.shape[-1]
    if not is_eligible(task):
        return None

    def cycles(side: int | None) -> float:
        count, positions = patch_count(task, side or 1), (side + 2) ** 2 if side else 9
        vectors = ceil_div(filters, target.lanes), ceil_div(channels, target.lanes)
        products = count * positions * channels * vectors[0] / 2
        fetching = 4 * positions * channels * filters * _FETCH_CYCLES
        moving = count * positions * sum(vectors) * _TRANSFORM_CYCLES if side else 0
        # Fetching and multiplying overlap, though not perfectly.
        return max(products, fetching) + min(products, fetching) / 3 + moving

    return min((None, 2, 4), key=cycles)


def plan_winograd(plan: CpuPlan, task: Product, arithmetic: Arithmetic, side: int) -> None:
    channels, filters, target = task.src.shape[-1], task.dst.shape[-1], plan.target
    count, positions = patch_count(task, side), (side + 2) ** 2
    # Few patches leave only panels to share among threads, so those are narrow.
    height, vectors = choose_tile(count, filters, True, arithmetic, target, 2 if count < 100 else 4)
    wanted = max(target.l2_bytes // 2 // (4 * positions * channels), _MIN_BLOCK_PATCHES)
    weights_stay_cached = 4 * positions * channels * filters <= target.l2_bytes // 2
    blocks = Cut.of(
        count, max(height, 12) if weights_stay_cached else min(wanted, 8 * height), height
    )
    width = vectors * target.lanes
    blocks = blocks.shared(plan.threads, ceil_div(filters, width), width=1, tile=height)
    patches = Patches(side, task.rows, task.columns, channels, filters, width, height, blocks)
    with plan.packing():
        weights = _plan_weights(plan, task, arithmetic, patches)

    vectors_moved = positions * channels / target.lanes
    cycles = count * positions * (channels + 2 * _TRANSFORM_CYCLES) * filters / (2 * target.lanes)
    plan.step(
        f"Winograd {side}x{side}, {height}x{width} tiles",
        convolve,
        *(task.src, np.zeros(channels, task.src.dtype), weights, task.bias, Written(task.dst)),
        *task.epilogue,
        Scratch(positions * patches.plane(round_up(channels, target.lanes)), FLOAT32),
        Scratch(positions * patches.plane(width), FLOAT32),
        Units(
            blocks.parts * patches.panels,
            cycles,
            blocks.largest * vectors_moved * _TRANSFORM_CYCLES,
        ),
        patches=patches,
        extents=task.epilogue.extents(filters),
        pitch=task.pitch or filters,
    )


def _plan_weights(plan: CpuPlan, task: Product, arithmetic: Arithmetic, patches: Patches) -> Tensor:
    """As (panels, positions, channels, the filters of a panel)."""
    panels = Panels(1, patches.filters, patches.panel_width, 3, 3 * patches.channels, 1, False)
    by_tap = plan_packing(plan, task, arithmetic, panels)
    plane = patches.channels * patches.panel_width
    weights = temporary(TensorInfo((panels.total, patches.reach**2, plane), FLOAT32))
    plan.step(
        "transform weights",
        transform_weights,
        *(by_tap, Written(weights), np.int64(plane)),
        Units(panels.total, weights.info.size),
        side=patches.side,
    )
    return weights


def transform_weights(by_tap: Ptr, weights: Ptr, plane: Scalar, panels: Span, *, side: int) -> None:
    lanes, reach = current_target().lanes // 2, side + 2
    halfway = Ptr.on_stack(FLOAT64, 3 * reach * lanes)
    with loop(panels) as panel:
        with loop(0, plane, lanes) as offset:
            src, dst = (
                by_tap + panel * plane * 9 + offset,
                weights + panel * plane * reach**2 + offset,
            )
            with loop(3) as x:
                taps = [
                    src.load(Strip.whole((x + 3 * y) * plane, lanes)).to(FLOAT64) for y in range(3)
                ]
                for y, value in enumerate(transforms.of_taps(taps, side)):
                    halfway.store(Strip.whole((x + 3 * y) * lanes, lanes), value)
            with loop(reach) as row:
                taps = [halfway.load(Strip.whole((row * 3 + n) * lanes, lanes)) for n in range(3)]
                for n, value in enumerate(transforms.of_taps(taps, side)):
                    dst.store(Strip.whole((row * reach + n) * plane, lanes), value.to(FLOAT32))


def convolve(
    src: Ptr,
    zeros: Ptr,
    weights: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    cells: Ptr,
    products: Ptr,
    units: Span,
    *,
    patches: Patches,
    extents: tuple[Extent, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one block."""
    width, filters = patches.panel_width, patches.filters
    finish, depth = Finish(formula, operands, extents, filters), _depth(patches)
    with rows_of(units, patches.panels) as (block, panels):
        first, count = patches.blocks.bounds(block)
        with loop(count) as n:
            _transform_input(src, zeros, cells + n * depth, first + n, patches)
        with loop(panels) as panel:
            start = panel * width
            own = weights + start * (patches.reach**2 * patches.channels)
            for used in cases(
                minimum(filters - start, width), (min(width, filters), filters % width or width)
            ):
                _multiply(cells, own, products, count, used, patches)
                with loop(count) as n:
                    ends = _Ends(bias and bias + start, finish.moved(0, start), dst + start, pitch)
                    _transform_output(products + n * width, first + n, used, ends, patches)


def _depth(patches: Patches) -> int:
    return round_up(patches.channels, current_target().lanes)


def _transform_input(src: Ptr, zeros: Ptr, cells: Ptr, patch: Scalar, patches: Patches) -> None:
    rows, columns, reach = patches.rows, patches.columns, patches.reach
    lanes, plane = current_target().lanes, patches.plane(_depth(patches))
    image, top, left = patches.corner(patch)
    addresses = Ptr.on_stack(INT64, reach * reach)
    with loop(reach) as row:
        y = top + row - rows.before
        for n in range(reach):
            x = left + (n - columns.before)
            cell = src + ((image * rows.size + y) * columns.size + x) * patches.channels
            inside = (y >= 0) & (y < rows.size) & (x >= 0) & (x < columns.size)
            addresses[row * reach + n] = where(inside, cell.address, zeros.address)

    halfway = Ptr.on_stack(FLOAT32, reach * reach * lanes)
    for strip in strips(patches.channels):
        with loop(reach) as row:
            line = [Ptr.at(addresses[row * reach + n], src.dtype).load(strip) for n in range(reach)]
            for n, value in enumerate(transforms.of_cells([x.to(FLOAT32) for x in line])):
                halfway.store(Strip.whole((row + n * reach) * lanes, lanes), value)
        with loop(reach) as column:
            line = [
                halfway.load(Strip.whole((column * reach + n) * lanes, lanes)) for n in range(reach)
            ]
            out = (cells + (column * plane + strip.offset)).opaque()
            for n, value in enumerate(transforms.of_cells(line)):
                out.store(Strip.whole(n * reach * plane, lanes), value)


def _multiply(
    cells: Ptr, weights: Ptr, products: Ptr, count: Scalar, filters: int, patches: Patches
) -> None:
    height, width, channels = patches.tile_height, patches.panel_width, patches.channels
    lanes, depth = current_target().lanes, _depth(patches)
    vectors = ceil_div(filters, lanes)
    unroll = unrolling([channels], height * vectors)
    # While the tiles pass over one position's weights, each fetches its share of the next one's.
    share = ceil_div(unroll * width, ceil_div(patches.blocks.smallest, height))
    with loop(patches.reach**2) as position:
        own = (weights + position * (channels * width)).opaque()
        ahead = Var(channels * width)
        with loop(0, count, height) as start:
            patch = minimum(start, count - height)
            origin = (cells + (position * patches.plane(depth) + patch * depth)).opaque()
            sums = [[Var(Vec.full(0)) for _ in range(vectors)] for _ in range(height)]
            with loop(0, channels, unroll) as step:
                inputs = [origin + (step + row * depth) for row in range(height)]
                add_products(sums, inputs, own + step * width, unroll, width)
                for offset in range(0, share, CACHE_LINE // 4):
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
    products: Ptr, patch: Scalar, filters: int, ends: _Ends, patches: Patches
) -> None:
    rows, columns, side, reach = patches.rows, patches.columns, patches.side, patches.reach
    lanes, plane = current_target().lanes, patches.plane(patches.panel_width)
    image, top, left = patches.corner(patch)
    halfway, outputs = (Ptr.on_stack(FLOAT32, side * length * lanes) for length in (reach, 1))

    def vector(position: Index) -> Strip:
        return Strip.whole(position * lanes, lanes)

    for strip in strips(filters):
        with loop(reach) as column:
            start = (products + (column * plane + strip.offset)).opaque()
            line = [start.load(Strip.whole(n * reach * plane, lanes)) for n in range(reach)]
            for n, value in enumerate(transforms.to_outputs(line)):
                halfway.store(vector(column + n * reach), value)
        bias = None if ends.bias is None else ends.bias.load(strip).to(FLOAT32)
        with loop(minimum(rows.outputs - top, side)) as row:
            line = [halfway.load(vector(row * reach + n)) for n in range(reach)]
            for n, value in enumerate(transforms.to_outputs(line)):
                outputs.store(vector(n), value if bias is None else value + bias)
            first = (image * rows.outputs + top + row) * columns.outputs + left
            with loop(minimum(columns.outputs - left, side)) as column:
                piece = Piece(first + column, strip, outputs.load(vector(column)))
                ends.finish.store([piece], ends.dst, ends.pitch)
