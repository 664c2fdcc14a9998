"""Products whose weights are (depth, filters), and are not worth packing.

A few rows of weights at a time stream past, from left to right, while the sums wait in L1.
Each sum is added in the GEMM's order, which runs instead if the weights have been prepared.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div, even_share
from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import Ptr, Scalar, Span, Strip, Var, current_target, loop, minimum
from opslib.cpu._codegen.dot import INDEPENDENT_SUMS
from opslib.cpu._kernels.common.coordinates import rows_of
from opslib.cpu._kernels.common.epilogue import Finish, Piece, finish_of
from opslib.cpu._plan import CpuPlan, MayVary, Scratch, Units
from ..arithmetic import centred_arithmetic
from ..registers import add_products, unrolling
from ..tile_shapes import MAX_VECTORS, Pixels, choose_tile
from .matrices import Matrices

# The rows of weights read at once: as many as hardware prefetchers follow, and L1 has ways for.
_STREAMS = 8
# Limits the input's rows. With more, packing repays itself.
_REGISTERS_A_ROW = 4
# From this many input rows on, a deeper, prefetched k-block pays, since it spills sums less often.
_ROWS_WORTH_FETCHING_FOR = 4
_FETCHED_K_BLOCK = 32
_MANY_ROWS, _MAX_VECTORS_OF_MANY_ROWS = 8, 4


class _Tiling(NamedTuple):
    height: int
    width: int
    # The columns of tiles whose sums wait together.
    across: int
    k_block: int
    prefetches: bool


def most_rows(plan: CpuPlan, task: Product) -> int:
    """The most rows for which packing would take a good part of the time, and save little."""
    shape, target = Matrices.of(task), plan.target
    if shape is None or task.bias or shape.filters < target.lanes:
        return 0
    rows = target.registers // _REGISTERS_A_ROW * (2 if _is_large(shape, plan) else 1)
    # Where the rows vary, each number of them is a step to compile.
    return min(rows, _MANY_ROWS) if varies(shape.rows) else rows


def _is_large(shape: Matrices, plan: CpuPlan) -> bool:
    return 4 * shape.depth * shape.filters > plan.machine.l2_bytes


def _choose_tile(plan: CpuPlan, task: Product, shape: Matrices) -> tuple[int, int]:
    """The size of the register tile, in rows and in filters."""
    rows, arithmetic = Pixels(shape.rows, shape.depth), centred_arithmetic(task)
    # Each row of tiles reads the weights again, so many rows call for tall, narrow tiles.
    most_vectors = _MAX_VECTORS_OF_MANY_ROWS if shape.rows >= _MANY_ROWS else MAX_VECTORS
    height, vectors = choose_tile(plan, rows, shape.filters, arithmetic, most_vectors)
    lanes = plan.target.lanes
    width = min(even_share(ceil_div(shape.filters, lanes), vectors), shape.filters // lanes) * lanes
    whole_lines = width - width % (CACHE_LINE // 4)
    waits_for_weights = height == shape.rows and _is_large(shape, plan)
    keeps_busy = height * whole_lines >= INDEPENDENT_SUMS * lanes
    if waits_for_weights and keeps_busy and width < shape.filters:
        # A line that two tiles share may be fetched twice.
        return height, whole_lines
    return height, width


def plan_raw(plan: CpuPlan, task: Product) -> None:
    shape, lanes, room = Matrices.of(task), plan.target.lanes, plan.machine.l1_bytes // 2 // 4
    assert shape is not None
    height, width = _choose_tile(plan, task, shape)
    tiles_down, tiles_across = ceil_div(shape.rows, height), ceil_div(shape.filters, width)
    across = even_share(tiles_across, max(1, room // (tiles_down * height * width)))
    # A deep k-block's rows evict each other from L1, so it needs vectors of whole cache lines.
    is_deep = shape.rows >= _ROWS_WORTH_FETCHING_FOR and plan.target.vector_bytes == CACHE_LINE
    k_block = max(_FETCHED_K_BLOCK if is_deep else _STREAMS, room // shape.filters // 4 * 4)
    # Hardware prefetching is enough while the weights stay well within a fast L3.
    is_near = (
        plan.machine.has_fast_l3 and 2 * largest(task.weights.info.nbytes) <= plan.machine.l3_bytes
    )
    prefetches = is_deep and not is_near
    cycles = task.dst.info.size * shape.depth / (2 * lanes)
    cycles += task.weights.info.nbytes / plan.machine.l3_bandwidth
    units = task.dst.shape[0] * tiles_across
    plan.step(
        f"GEMM on unpacked weights, {height}x{width} tiles",
        multiply,
        src=task.src,
        weights=task.weights,
        dst=Written(task.dst),
        finish=finish_of(task),
        spilled=Scratch(tiles_down * across * height * width, FLOAT32),
        units=Units(units, cycles, largest(cycles) / largest(units) * across / 6),
        shape=MayVary(shape),
        tiling=_Tiling(height, width, across, k_block, prefetches),
    )


def multiply(
    src: Ptr,
    weights: Ptr,
    dst: Ptr,
    finish: Finish,
    spilled: Ptr,
    units: Span,
    *,
    shape: Matrices,
    tiling: _Tiling,
) -> None:
    """A unit is a column of tiles. The last tile on either axis steps back."""
    (height, width, _, k_block, prefetches), lanes = tiling, current_target().lanes
    tiles_down = ceil_div(shape.rows, height)
    vectors = [Strip.whole(n, lanes) for n in range(0, width, lanes)]
    unroll = unrolling((k_block, shape.depth), height * len(vectors))

    def tiles(columns: Span) -> Iterator[tuple[Scalar, Scalar, Ptr]]:
        """Loops over tiles, giving each one's first row, its first filter and its sums."""
        with loop(columns) as across:
            left = minimum(across * width, shape.filters - width)
            with loop(tiles_down) as down:
                number = (across - columns.begin) * tiles_down + down
                top = minimum(down * height, shape.rows - height)
                yield top, left, spilled + number * (height * width)

    def accumulate(rows: Ptr, column: Ptr, steps: Scalar, own: Ptr) -> None:
        places = [own + row * width for row in range(height)]
        sums = [[Var(place.load(strip)) for strip in vectors] for place in places]
        with loop(0, steps, unroll) as step:
            cells = [rows + (step + row * shape.src_steps[1]) for row in range(height)]
            add_products(sums, cells, column + step * shape.filters, unroll, shape.filters)
            for n in range(unroll if prefetches else 0):
                later = column + (step + k_block + n) * shape.filters
                later.prefetch_stream(width, distance=0, level=2)
        for place, totals in zip(places, sums, strict=True):
            for strip, total in zip(vectors, totals, strict=True):
                place.store(strip, total.value)

    with rows_of(units, ceil_div(shape.filters, width)) as (image, part):
        x, w = shape.operands(image, src, weights)
        with loop(part.begin, part.end, tiling.across) as first:
            columns = Span(first, minimum(first + tiling.across, part.end))
            for _, _, own in tiles(columns):
                for start in range(0, height * width, lanes):
                    own.store(Strip.whole(start, lanes), 0)
            with loop(0, shape.depth, k_block) as begin:
                for top, left, own in tiles(columns):
                    corners = (
                        x + (top * shape.src_steps[1] + begin),
                        w + (begin * shape.filters + left),
                    )
                    steps = minimum(shape.depth - begin, k_block)
                    accumulate(corners[0].opaque(), corners[1].opaque(), steps, own)
            for top, left, own in tiles(columns):
                with loop(height) as row:
                    pixel = image * shape.rows + top + row
                    pieces = [Piece(pixel, x, (own + row * width).load(x)) for x in vectors]
                    finish.moved(0, left).store(pieces, dst + left, shape.pitch)
