"""The strided copy that reshapes, permutations and other pure data movement come down to.

Transposes move square blocks through registers. Where the output lines being written would
overflow their cache sets, as bytes a multiple of 1024 apart do, they pass through a stage on the
stack, so that each line is written in one go.
"""

import numpy as np

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib._core.sizes import largest, size_max, smallest, varies
from opslib._core.tensor_info import UINT8, DType
from opslib._lowering.ir.strides import LoopAxis, collapse, count
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    concat,
    current_target,
    loop,
    maximum,
    minimum,
    strips,
    when,
    where,
)
from opslib.cpu._codegen.memory import copy_short
from opslib.cpu._codegen.shuffles import deinterleave, interleave, transpose
from opslib.cpu._plan import CpuPlan, MayVary, Units, kernel_for
from ..common.coordinates import coordinates, if_positive, offsets, open_ended, rows_of

_PIECE_BYTES = 1024
_MAX_PICKING_STEP = 4


@kernel_for(Copy)
def plan_copy(plan: CpuPlan, task: Copy) -> None:
    _note_permutation(plan, task)
    # In bytes, an element is one more axis, and any dtype is the same problem.
    dims = task.loops(task.dst.dtype.itemsize)
    run = dims.pop().size if dims and dims[-1].strides == (1, 1) else 1
    cycles = task.dst.info.nbytes / plan.machine.copy_bandwidth

    def tensors(dtype: DType) -> dict[str, object]:
        return {"src": task.src.start(dtype), "dst": Written(task.dst.start(dtype))}

    if not dims:
        units = Units(ceil_div(run, _PIECE_BYTES), cycles)
        plan.step("copy", copy_dense, nbytes=run, pieces=units, **tensors(UINT8))
        return

    contiguous = [dim for dim in dims[:-1] if dim.strides[0] == run]
    in_words = run in (1, 2, 4, 8) and dims[-1].strides[1] == run
    in_words = in_words and all(stride % run == 0 for dim in dims for stride in dim.strides)
    if in_words and contiguous:
        dims.remove(contiguous[-1])
        *outer, rows, columns = (
            LoopAxis(size, (read // run, write // run))
            for size, (read, write) in (*dims, contiguous[-1])
        )
        high, wide = largest(rows.size), largest(columns.size)
        side = min(
            plan.target.vector_bytes // run, 32 if run == 1 and min(high, wide) >= 32 else 16
        )
        in_memory = _is_far(largest(task.dst.info.nbytes), plan)
        is_whole = min(high, wide) >= side
        down = across = (512 if in_memory else 256) // run if is_whole else 1024
        # Threads that share a plane each write a part of it that is all of one piece.
        by_columns = is_whole and not in_memory and largest(count(outer)) < plan.threads
        if by_columns:
            across = min(across, max(side, wide // plan.threads // side * side))
        tiles = size_max(1, rows.size // down), size_max(1, columns.size // across)
        # Input lines a power of two apart would be evicted before a later pass could finish them.
        abreast = CACHE_LINE // (side * run) if is_whole and not in_memory else 1
        stages = is_whole and smallest(rows.size) >= down and not varies(columns.size)
        # The half-written output lines of that many columns may overflow their sets of L1.
        # A tensor that comes from memory hides a slight overflow behind its own waits.
        lines = plan.machine.l1_lines(columns.strides[1] * run)
        stages &= abreast * side > lines * (2 if in_memory else 1)
        plan.step(
            f"transpose {side}x{side}" + ", staged" * stages,
            copy_transposed,
            units=Units(count(outer) * tiles[0] * tiles[1], 2 * cycles),
            **tensors(np.dtype(f"u{run}")),
            outer=MayVary(open_ended(outer)),
            rows=MayVary(rows),
            columns=MayVary(columns),
            side=side,
            block=(min(side, high), min(side, wide)),
            tile=(down, across),
            tiles=MayVary(tiles),
            by_columns=by_columns,
            prefetches=in_memory and is_whole,
            abreast=abreast,
            stages=stages,
        )
        return

    *outer, inner = dims
    lanes, step = plan.target.vector_bytes // largest(run), inner.strides[0] // run
    is_near = not varies(step) and abs(step) <= _MAX_PICKING_STEP
    if in_words and is_near and largest(inner.size) >= lanes // 2:
        plan.step(
            "strided copy",
            copy_picked,
            units=Units(count(outer) * ceil_div(inner.size, lanes), 2 * cycles),
            **tensors(np.dtype(f"u{run}")),
            outer=MayVary(
                open_ended([LoopAxis(size, (x // run, y // run)) for size, (x, y) in outer])
            ),
            width=MayVary(inner.size),
            step=step,
            lanes=lanes,
        )
        return

    units, nbytes = Units(count(dims), cycles + 2 * count(dims)), 2 * task.dst.info.nbytes
    plan.step(
        "strided copy",
        copy_runs,
        units=units,
        **tensors(UINT8),
        outer=MayVary(open_ended(outer)),
        inner=MayVary(inner),
        # A long run is left to the hardware.
        prefetches=not varies(run)
        and run <= _PIECE_BYTES
        and plan.machine.prefetches_output(nbytes),
        run=MayVary(run),
    )


def _note_permutation(plan: CpuPlan, task: Copy) -> None:
    shape, itemsize = task.dst.shape, task.dst.dtype.itemsize
    if varies(shape, task.strides) or task.src.info.nbytes != task.dst.info.nbytes:
        return
    order = sorted(range(len(shape)), key=lambda axis: -task.strides[axis])
    axes = collapse([shape[n] for n in order], [task.strides[n] for n in order])
    if [axis.strides for axis in axes] == [(1,)]:
        plan.can_unpack(
            task.src, task.dst, lambda x: x.reshape(*shape, itemsize).transpose(*order, -1)
        )


def _is_far(nbytes: int, plan: CpuPlan) -> bool:
    """Whether a transposed tensor has to be prefetched. Several threads share out twice as much."""
    near_bytes = plan.machine.l3_bytes / (5 if plan.machine.has_fast_l3 else 10)
    return nbytes >= near_bytes * min(plan.threads, 2)


def copy_dense(src: Ptr, dst: Ptr, nbytes: Scalar, pieces: Span) -> None:
    with when(src.address.ne(dst.address)):
        begin, end = pieces.begin * _PIECE_BYTES, minimum(pieces.end * _PIECE_BYTES, nbytes)
        lanes = 4 * current_target().vector_bytes
        whole_end = end - end % lanes
        with loop(begin, whole_end, lanes) as offset:
            dst.store(Strip.whole(offset, lanes), src.load(Strip.whole(offset, lanes)))
        copy_short(src + whole_end, dst + whole_end, end - whole_end, lanes - 1)


def copy_run(src: Ptr, dst: Ptr, length: Index) -> None:
    lanes = 2 * current_target().vector_bytes // src.dtype.itemsize
    if isinstance(length, int):
        lanes = min(lanes, 1 << length.bit_length())
    for strip in strips(length, lanes):
        if isinstance(strip.length, int):
            dst.store(strip, src.load(strip))
        else:
            copy_short(src + strip.offset, dst + strip.offset, strip.length, lanes - 1)


def copy_runs(
    src: Ptr,
    dst: Ptr,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    inner: LoopAxis,
    run: int,
    prefetches: bool,
) -> None:
    """A unit is ``run`` bytes that are contiguous on both sides."""
    with rows_of(units, inner.size) as (row, part):
        read, write = offsets(row, outer, 2)
        with loop(part) as index:
            x, y = src + read + index * inner.strides[0], dst + write + index * inner.strides[1]
            if prefetches:
                y.prefetch_stream(run)
            copy_run(x, y, run)


def copy_picked(
    src: Ptr,
    dst: Ptr,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    width: int,
    step: int,
    lanes: int,
) -> None:
    """A unit is a vector of a row, which is shuffled out of all the elements that it spans."""
    with rows_of(units, ceil_div(width, lanes)) as (row, part):
        read, write = offsets(row, outer, 2)

        def pick(first: Index, length: int) -> None:
            reach = (length - 1) * step
            lowest, span = min(reach, 0), abs(reach) + 1
            strip = Strip(read + first * step + lowest, span, 1 << (span - 1).bit_length())
            picked = src.load(strip).shuffle(n * step - lowest for n in range(length))
            dst.store(Strip.whole(write + first, length), picked)

        with loop(part.begin, minimum(part.end, width // lanes)) as index:
            pick(index * lanes, lanes)
        if (rest := width % lanes) != 0:
            with when(part.end > width // lanes):
                length = rest if isinstance(rest, int) else 1
                with loop(width - rest, width, length) as first:
                    pick(first, length)


def copy_transposed(
    src: Ptr,
    dst: Ptr,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    rows: LoopAxis,
    columns: LoopAxis,
    side: int,
    block: tuple[int, int],
    tile: tuple[int, int],
    tiles: tuple[int, int],
    by_columns: bool,
    prefetches: bool,
    abreast: int,
    stages: bool,
) -> None:
    """Rows are contiguous in ``src``, columns in ``dst``. A unit is a tile that fits the cache.

    With ``stages``, columns gather in 36 KiB of stack at most, and then leave one by one.
    """
    height, width = block
    lanes = current_target().vector_bytes // dst.dtype.itemsize
    # The last tile may be almost twice as tall as the others.
    pitch = 2 * tile[0] + CACHE_LINE // dst.dtype.itemsize
    stage = Ptr.on_stack(dst.dtype, abreast * width * pitch) if stages else None

    def tile_bounds(index: Scalar, axis: int, size: int) -> tuple[Index, Index]:
        start = index * tile[axis]
        return start, where(index.eq(tiles[axis] - 1), size, start + tile[axis])

    def place(unit: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        plane, major, minor = coordinates(unit, (0, *(tiles[::-1] if by_columns else tiles)))
        return (plane, minor, major) if by_columns else (plane, major, minor)

    def corner(unit: Scalar) -> tuple[Index, Index]:
        plane, down, across = place(unit)
        read, write = offsets(plane, outer, 2)
        top, left = down * tile[0], across * tile[1]
        return read + top * rows.strides[0] + left, write + left * columns.strides[1] + top

    with loop(units) as unit:
        plane, down, across = place(unit)
        read, write = offsets(plane, outer, 2)
        ahead = [later - now for now, later in zip(corner(unit), corner(unit + 1), strict=True)]
        upper, lower = tile_bounds(down, 0, rows.size)

        def move(row_start: Scalar, column_start: Scalar, first: Scalar) -> None:
            # A block that would stick out steps back instead, within its own tile.
            row = minimum(row_start, rows.size - height)
            column = minimum(column_start, columns.size - width)
            x = src + (read + row * rows.strides[0] + column)
            y = dst + (write + column * columns.strides[1] + row)
            # A tile's runs are too short for the hardware to fetch the next one's.
            for line in range(side if prefetches else 0):
                (x + ahead[0] + line * rows.strides[0]).prefetch(level=2)
                (y + ahead[1] + line * columns.strides[1]).prefetch(level=2)
            if stage:
                y = stage + ((column - first) * pitch + row - upper)
            gap = pitch if stage else columns.strides[1]
            _transpose_block(x, y, height, width, rows.strides[0], gap, side)

        def send(staged: Ptr, column: Scalar) -> None:
            y = dst + (write + column * columns.strides[1] + upper)
            with loop(0, lower - upper, lanes) as offset:
                strip = Strip.whole(minimum(offset, lower - upper - lanes), lanes)
                y.store(strip, staged.load(strip))

        begin, end = tile_bounds(across, 1, columns.size)
        # A size that varies may be too small for a block.
        shortfall = maximum(height - rows.size, width - columns.size)
        for _ in if_positive(maximum(shortfall, 0)):
            with loop(begin, end, side) as left, loop(upper, lower, side) as top:
                x = src + (read + top * rows.strides[0] + left)
                y = dst + (write + left * columns.strides[1] + top)
                high, wide = minimum(lower - top, side), minimum(end - left, side)
                # Short columns that follow each other may spill into those that are written next.
                spills = high.eq(columns.strides[1]) & ((end - left - side) * high >= side)
                with when(spills):
                    lines = (x + minimum(n, high - 1) * rows.strides[0] for n in range(side))
                    square = transpose([line.load(Strip.whole(0, side)) for line in lines])
                    for n, column in enumerate(square):
                        y.store(Strip.whole(n * high, side), column)
                with when(~spills):
                    _transpose_part(x, y, high, wide, rows.strides[0], columns.strides[1], side)
        if not isinstance(shortfall, int):
            end = where(shortfall > 0, begin, end)
        with loop(begin, end, abreast * width) as left:
            first = minimum(left, columns.size - width)
            with loop(upper, lower, height) as top:
                group_width = minimum(end - left, abreast * width) if abreast > 1 else width
                with loop(0, group_width, width) as shift:
                    move(top, left + shift, first)
            if stage:
                with loop(left, minimum(left + abreast * width, end)) as column:
                    send(stage + (column - first) * pitch, column)


def _transpose_block(
    src: Ptr, dst: Ptr, height: int, width: int, src_stride: int, dst_stride: int, side: int
) -> None:
    # Few channels, as in RGB, make one side a dense run that needs only a plain shuffle.
    if src_stride == width <= 4 and height == side:
        whole = concat([src.load(Strip.whole(n * side, side)) for n in range(width)])
        columns = deinterleave(whole, width)
    else:
        rows = [src.load(Strip(row * src_stride, width, side)) for row in range(height)]
        if dst_stride == height <= 4 and width == side:
            dst.store(Strip.whole(0, height * side), interleave(rows))
            return
        columns = transpose(rows + rows[-1:] * (side - height))
    for column in range(width):
        dst.store(Strip(column * dst_stride, height, side), columns[column])


def _transpose_part(
    src: Ptr, dst: Ptr, height: Index, width: Index, src_stride: int, dst_stride: int, side: int
) -> None:
    """As `_transpose_block`, for a size that only the run knows."""
    square = Ptr.on_stack(dst.dtype, side * side)
    places = [Strip.nth(n, side) for n in range(side)]
    with loop(height) as row:
        square.store(Strip.nth(row, side), (src + row * src_stride).load(Strip(0, width, side)))
    for place, column in zip(places, transpose([*map(square.load, places)]), strict=True):
        square.store(place, column)
    with loop(width) as n:
        (dst + n * dst_stride).store(Strip(0, height, side), square.load(Strip.nth(n, side)))
