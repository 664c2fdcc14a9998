"""Products whose weights are (depth, filters), and are not worth packing.

A few rows of weights at a time stream past, from left to right, while the sums wait in L1.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from ...._arrays import CACHE_LINE, ceil_div, even_share
from ...._lowering.plan import Written
from ...._lowering.tasks import Product
from ...._tensor_info import FLOAT32
from ..._step import CpuPlan, Scratch, Units
from ...codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Var,
    VectorFormula,
    current_target,
    loop,
    minimum,
)
from ...codegen.dot import INDEPENDENT_SUMS
from .._epilogue import Finish, Piece
from .._indexing import rows_of
from .arithmetic import centred_arithmetic
from .matrices import Matrices
from .registers import add_products, unrolling
from .tile_shapes import MAX_VECTORS, Pixels, choose_tile

# As many streams as the hardware fetches ahead of, and as L1 has ways for.
_STREAMS = 8
# With more rows, weights that the caller has prepared would be much slower than when packed.
_REGISTERS_A_ROW = 4
# With this many rows, parking the sums costs more than fetching a deeper slab in software does.
_ROWS_WORTH_FETCHING_FOR = 4
_FETCHED_SLAB = 32
# In a narrower tile, the vectors at its ends would cost more than aligning the others saves.
_VECTORS_WORTH_ALIGNING = 8
_MANY_ROWS, _MAX_VECTORS_OF_MANY_ROWS = 8, 4


class _Cuts(NamedTuple):
    height: int
    width: int
    # The columns of tiles whose sums wait together.
    across: int
    slab: int
    prefetches: bool
    # Whether a tile has one more vector, so that all but its two ends can load from whole lines.
    aligns: bool


def suits_unpacked(plan: CpuPlan, task: Product) -> bool:
    """Whether packing would take a good part of the time, and save little."""
    shape, target = Matrices.of(task), plan.target
    if shape is None or task.depth_is_last or task.bias or not task.weights_vary:
        return False
    most_rows = target.registers // _REGISTERS_A_ROW * (2 if _is_large(shape, plan) else 1)
    return shape.filters >= target.lanes and shape.rows <= most_rows


def _is_large(shape: Matrices, plan: CpuPlan) -> bool:
    return 4 * shape.depth * shape.filters > plan.machine.l2_bytes


def _most_aligned_vectors(shape: Matrices, target: Target) -> int:
    """For a tile of all the rows, whose sums take half of the registers."""
    return target.registers // 2 // shape.rows


def _aligns(shape: Matrices, target: Target) -> bool:
    """NumPy aligns to 16 bytes. Few rows are bound by loads, and one that spans lines is two."""
    vectors = min(shape.filters // target.lanes, _most_aligned_vectors(shape, target))
    rows_are_alike = shape.filters % target.lanes == 0
    return target.vector_bytes > 16 and rows_are_alike and vectors >= _VECTORS_WORTH_ALIGNING


def _choose_tile(plan: CpuPlan, task: Product, shape: Matrices, aligns: bool) -> tuple[int, int]:
    """Its rows and its filters."""
    target = plan.target
    if aligns:
        height, vectors = shape.rows, _most_aligned_vectors(shape, target)
    else:
        rows, arithmetic = Pixels(shape.rows, shape.depth), centred_arithmetic(task)
        # Each tile down reads the weights again, so many rows want taller tiles than packed ones.
        most_vectors = _MAX_VECTORS_OF_MANY_ROWS if shape.rows >= _MANY_ROWS else MAX_VECTORS
        height, vectors = choose_tile(plan, rows, shape.filters, arithmetic, most_vectors)
    lanes = target.lanes
    width = min(even_share(ceil_div(shape.filters, lanes), vectors), shape.filters // lanes) * lanes
    whole_lines = width - width % (CACHE_LINE // 4)
    waits_for_weights = height == shape.rows and _is_large(shape, plan)
    keeps_busy = height * whole_lines >= INDEPENDENT_SUMS * lanes
    if waits_for_weights and keeps_busy and width < shape.filters:
        # A line that two tiles share may be fetched twice.
        return height, whole_lines
    return height, width


def plan_unpacked(plan: CpuPlan, task: Product) -> None:
    shape, lanes, room = Matrices.of(task), plan.target.lanes, plan.machine.l1_bytes // 2 // 4
    assert shape is not None
    aligns = _aligns(shape, plan.target)
    height, width = _choose_tile(plan, task, shape, aligns)
    tiles_down, tiles_across = ceil_div(shape.rows, height), ceil_div(shape.filters, width)
    across = even_share(tiles_across, max(1, room // (tiles_down * height * width)))
    # So many rows evict each other from L1, which a tile of partial lines would suffer from.
    is_deep = shape.rows >= _ROWS_WORTH_FETCHING_FOR and plan.target.vector_bytes == CACHE_LINE
    slab = max(_FETCHED_SLAB if is_deep else _STREAMS, room // shape.filters // 4 * 4)
    # The hardware follows many rows unaided, while they stay well within a fast L3.
    is_near = plan.machine.has_fast_l3 and 2 * task.weights.info.nbytes <= plan.machine.l3_bytes
    prefetches = is_deep and not is_near
    cycles = (
        task.dst.info.size * shape.depth / (2 * lanes)
        + task.weights.info.nbytes / plan.machine.l3_bandwidth
    )
    units = task.dst.shape[0] * tiles_across
    plan.step(
        f"GEMM on unpacked weights, {height}x{width}{' aligned' * aligns} tiles",
        multiply,
        *(task.src, task.weights, Written(task.dst), *task.epilogue),
        Scratch(tiles_down * across * height * (width + aligns * lanes), FLOAT32),
        # Short runs of units would cut the streams short.
        Units(units, cycles, cycles / units * across / 6),
        shape=shape,
        cuts=_Cuts(height, width, across, slab, prefetches, aligns),
    )


def multiply(
    src: Ptr,
    weights: Ptr,
    dst: Ptr,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    parked: Ptr,
    units: Span,
    *,
    shape: Matrices,
    cuts: _Cuts,
) -> None:
    """A unit is a column of tiles. The last tile on either axis steps back."""
    (height, width, _, slab, prefetches, aligns), lanes = cuts, current_target().lanes
    finish = Finish(formula, operands, shape.extents, shape.filters)
    tiles_down = ceil_div(shape.rows, height)
    held = width + aligns * lanes
    vectors = [Strip.whole(n, lanes) for n in range(0, held, lanes)]
    unroll = unrolling((slab, shape.depth), height * len(vectors))

    def tiles(columns: Span) -> Iterator[tuple[Scalar, Scalar, Ptr]]:
        """Each one's first row, its first filter, and its sums."""
        with loop(columns) as across:
            left = minimum(across * width, shape.filters - width)
            with loop(tiles_down) as down:
                number = (across - columns.begin) * tiles_down + down
                yield (
                    minimum(down * height, shape.rows - height),
                    left,
                    parked + number * (height * held),
                )

    def runs(w: Ptr, left: Scalar) -> list[list[Index]]:
        """Where a tile's vectors start among its filters, in runs of neighbours."""
        if not aligns:
            return [list(range(0, width, lanes))]
        first = lanes - (w + left).address // 4 % lanes
        return [[0], [first + n for n in range(0, width - lanes, lanes)], [width - lanes]]

    def accumulate(rows: Ptr, column: Ptr, starts: list[Index], steps: Scalar, own: Ptr) -> None:
        places = [own + row * held for row in range(height)]
        sums = [[Var(place.load(strip)) for strip in vectors] for place in places]
        with loop(0, steps, unroll) as step:
            cells = [rows + (step + row * shape.depth) for row in range(height)]
            add_products(sums, cells, column + step * shape.filters, unroll, shape.filters, starts)
            for n in range(unroll if prefetches else 0):
                later = column + (step + slab + n) * shape.filters
                later.prefetch_stream(width, distance=0, level=2)
        for place, totals in zip(places, sums, strict=True):
            for strip, total in zip(vectors, totals, strict=True):
                place.store(strip, total.value)

    with rows_of(units, ceil_div(shape.filters, width)) as (image, part):
        x, w = shape.operands(image, src, weights)
        with loop(part.begin, part.end, cuts.across) as first:
            columns = Span(first, minimum(first + cuts.across, part.end))
            for _, _, own in tiles(columns):
                for start in range(0, height * held, lanes):
                    own.store(Strip.whole(start, lanes), 0)
            with loop(0, shape.depth, slab) as begin:
                for top, left, own in tiles(columns):
                    corners = x + (top * shape.depth + begin), w + (begin * shape.filters + left)
                    steps = minimum(shape.depth - begin, slab)
                    starts = list(chain(*runs(w, left)))
                    accumulate(corners[0].opaque(), corners[1].opaque(), starts, steps, own)
            for top, left, own in tiles(columns):
                with loop(height) as row:
                    pixel = image * shape.rows + top + row
                    sums = map((own + row * held).load, vectors)
                    for run in runs(w, left):
                        pieces = [Piece(pixel, Strip.whole(at, lanes), next(sums)) for at in run]
                        finish.moved(0, left).store(pieces, dst + left, shape.pitch)
