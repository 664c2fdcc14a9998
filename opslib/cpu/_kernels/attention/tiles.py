"""Attention for many queries, with one query in each lane.

The softmax then never combines lanes, and both products only broadcast single elements of the keys
and values, so neither has to be transposed.

    for each unit: some rows of one head of keys        transpose their queries, once
        for each block of keys                          copy keys and values, dense and as float32
            for each tile of rows, a few vectors wide
                scores[key, row]   = keys[key, :] . queries[:, row]
                scores[key, row]   = exp(scores[key, row] - peak[row])
                sums[column, row] += values[:, column] . scores[:, row]
        transpose sums / weights into the output
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.arrays import ceil_div, even_share, round_up
from opslib._core.sizes import largest, size_min
from opslib._core.tensor_info import FLOAT32, INT32, INT64
from opslib._lowering.ir.tasks.attention import UNLIMITED, Attention
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    current_target,
    loop,
    maximum,
    minimum,
    multiply_add,
    strips,
    when,
    where,
)
from opslib.cpu._codegen.elementary import exp_nonpositive
from opslib.cpu._codegen.shuffles import transpose
from opslib.cpu._plan import CpuPlan, Record, Scratch, Units
from ..products.neon import add_by_element, add_transposed
from .problem import Problem, clamped, rebased

# A multiple of every tile's height and of every vector's lanes.
_BLOCK = 96
# The rows of a unit share the cost of copying each block.
_UNIT_ROWS = 128
_UNROLLING = 4


class Shape(NamedTuple):
    size: int
    value_size: int
    # A tile's sums are ``height`` keys or columns by ``vectors`` registers of rows.
    height: int
    vectors: int
    is_windowed: bool
    # Whether all the rows of a unit have the same row of the mask.
    shares_mask: bool

    @property
    def width(self) -> int:
        return self.vectors * current_target().lanes


@dataclass
class Work:
    """A thread's scratch. Rows are the last axis, and tiles the first, of those that have them."""

    queries: Ptr
    sums: Ptr
    peaks: Ptr
    weights: Ptr
    begins: Ptr
    ends: Ptr
    mask_rows: Ptr
    keys: Ptr
    values: Ptr
    scores: Ptr
    biases: Ptr


def plan_tiles(plan: CpuPlan, task: Attention, runs: int) -> None:
    """``runs`` is 1 for the sizes that this step is for, and 0 for others."""
    sizes, target = task.sizes, plan.target
    # Four vectors of 16 lanes would waste too many rows on short sequences.
    vectors = min(
        4 if target.registers >= 32 and target.lanes < 16 else 2,
        ceil_div(largest(sizes.rows), target.lanes),
    )
    # On Arm, each key of a tile holds a register too.
    held = vectors + (not target.is_x86)
    height = 12 if held * 12 <= target.registers - 4 else 6 if target.has_fma else 4
    width = vectors * target.lanes
    # The threads have no say in this, since it decides which hidden values are multiplied by zero.
    most = _UNIT_ROWS // width
    tiles = size_min(even_share(ceil_div(sizes.rows, width), most), most)
    rows = tiles * width
    _, head_stride, row_stride = task.strides.mask
    floats = {
        "queries": round_up(sizes.size, target.lanes) * rows,
        "sums": round_up(sizes.value_size, target.lanes) * rows,
        "peaks": rows,
        "weights": rows,
        "keys": _BLOCK * sizes.size,
        "values": _BLOCK * sizes.value_size,
        "scores": _BLOCK * width,
        "biases": _BLOCK * width,
    }
    plan.step(
        f"attention, {height}x{width} tiles",
        attend_tiles,
        problem=Problem.of(task),
        work=Record(
            Work,
            **{name: Scratch(count, FLOAT32) for name, count in floats.items()},
            begins=Scratch(rows, INT32),
            ends=Scratch(rows, INT32),
            mask_rows=Scratch(rows, INT64),
        ),
        unit_rows=rows,
        units=Units(
            runs * sizes.batch * sizes.key_heads * ceil_div(sizes.rows, rows),
            sizes.flops / target.lanes / 3,
        ),
        shape=Shape(
            *(sizes.size, sizes.value_size, height, vectors),
            is_windowed=min(task.before, task.after) < UNLIMITED,
            shares_mask=row_stride == 0 and (head_stride == 0 or sizes.group == 1),
        ),
    )


def attend_tiles(
    problem: Problem, work: Work, unit_rows: Scalar, units: Span, *, shape: Shape
) -> None:
    per_plane = (problem.rows + unit_rows - 1) // unit_rows
    with loop(units) as unit:
        plane, first_row = unit // per_plane, unit % per_plane * unit_rows
        batch, key_head = plane // problem.key_heads, plane % problem.key_heads
        rows = minimum(problem.rows - first_row, unit_rows)

        def place(row: Scalar) -> tuple[Scalar, Scalar, Scalar]:
            # Lanes beyond the last row repeat it.
            return problem.place(batch, key_head, first_row + minimum(row, rows - 1))

        _start_rows(problem, work, shape, rows, place)
        end = work.ends[rows - 1].to(INT64)
        with loop(work.begins[0].to(INT64), end, _BLOCK) as first:
            count = minimum(end - first, _BLOCK)
            _copy_block(problem, work, shape, (batch, key_head, first), count)
            with loop(0, rows, shape.width) as row:
                seen = clamped(work.ends[row + (shape.width - 1)].to(INT64) - first, count)
                with when((seen > 0) & (work.begins[row].to(INT64) < first + count)):
                    _attend_tile(problem, work, shape, row, first, seen)
        _finish_rows(problem, work, shape, rows, place)


Place = Callable[[Scalar], tuple[Scalar, Scalar, Scalar]]


def _column(start: Ptr, depth: int, row: Scalar, shape: Shape) -> Ptr:
    """Where a row starts in an array of tiles, each of ``depth`` by a tile's width."""
    depth = round_up(depth, current_target().lanes)
    return start + (row // shape.width * (depth * shape.width) + row % shape.width)


def _start_rows(problem: Problem, work: Work, shape: Shape, rows: Scalar, place: Place) -> None:
    lanes = current_target().lanes
    padded, starts = (
        (rows + (shape.width - 1)) // shape.width * shape.width,
        Ptr.on_stack(INT64, lanes),
    )
    with loop(0, padded, lanes) as row:
        with loop(lanes) as lane:
            batch, _, query = at = place(row + lane)
            begin, end = problem.visible(batch, query)
            work.begins[row + lane], work.ends[row + lane] = begin.to(INT32), end.to(INT32)
            starts[lane] = problem.query.offset(*at)
            if problem.mask:
                work.mask_rows[row + lane] = problem.mask.offset(*at)
        work.peaks.store(Strip.whole(row, lanes), -math.inf)
        work.weights.store(Strip.whole(row, lanes), 0)
        queries = _column(work.queries, shape.size, row, shape)
        for strip in strips(shape.size):
            parts = [(problem.query.start + starts[n]).load(strip) for n in range(lanes)]
            for n, column in enumerate(transpose([x.to(FLOAT32) * problem.scale for x in parts])):
                queries.store(Strip.whole((strip.offset + n) * shape.width, lanes), column)
        sums = _column(work.sums, shape.value_size, row, shape)
        with loop(round_up(shape.value_size, lanes)) as line:
            sums.store(Strip.whole(line * shape.width, lanes), 0)


def _copy_block(
    problem: Problem, work: Work, shape: Shape, start: tuple[Scalar, Scalar, Scalar], count: Scalar
) -> None:
    """Repeats the last key to fill a tile. Strided rows would crowd a few sets of the cache."""
    sides = (problem.key, work.keys, shape.size), (problem.value, work.values, shape.value_size)
    with loop((count + (shape.height - 1)) // shape.height * shape.height) as n:
        for heads, copy, size in sides:
            source = heads.row(*start) + minimum(n, count - 1) * heads.strides[2]
            for strip in strips(size, 2 * current_target().lanes):
                (copy + n * size).store(strip, source.load(strip).to(FLOAT32))


def _multiply(
    elements: Ptr, steps: tuple[int, int], height: int, lines: Ptr, depth: Index, shape: Shape
) -> Iterator[tuple[Strip, Vec]]:
    """For each ``n`` below ``height``, the sum over ``k`` of ``elements[n, k] * lines[k]``.

    ``steps`` are those of ``n`` and ``k``, and one of them is 1.
    """
    lanes, width = current_target().lanes, shape.width
    totals = [[Var(Vec.full(0)) for _ in range(shape.vectors)] for _ in range(height)]

    def add(k: Scalar, count: int) -> None:
        first, own = elements + k * steps[1], lines + k * width
        if not current_target().has_lane_factors:
            for step in range(count):
                broadcast_and_add(first + step * steps[1], own + step * width)
        elif steps[1] == 1:
            rows = [first + n * steps[0] for n in range(height)]
            add_by_element(totals, rows, own, count, width, range(0, width, lanes))
        else:
            add_transposed(totals, first, steps[1], own, count, width)

    def broadcast_and_add(first: Ptr, own: Ptr) -> None:
        line = [own.load(Strip.nth(v, lanes)) for v in range(shape.vectors)]
        for n, sums in enumerate(totals):
            element = first[n * steps[0]].broadcast(lanes)
            for total, part in zip(sums, line, strict=True):
                total.value = multiply_add(part, element, total.value)

    whole = depth - depth % _UNROLLING
    with loop(0, whole, _UNROLLING) as k:
        add(k, _UNROLLING)
    with loop(whole, depth) as k:
        add(k, 1)
    for n, sums in enumerate(totals):
        for v, total in enumerate(sums):
            yield Strip.nth(n * shape.vectors + v, lanes), total.value


def _attend_tile(
    problem: Problem, work: Work, shape: Shape, row: Scalar, first: Scalar, count: Scalar
) -> None:
    lanes, width = current_target().lanes, shape.width
    queries = _column(work.queries, shape.size, row, shape)
    with loop(0, count, shape.height) as top:
        keys = work.keys + top * shape.size
        products = _multiply(keys, (shape.size, 1), shape.height, queries, shape.size, shape)
        for strip, total in products:
            (work.scores + top * width).store(strip, total)

    own = Strip.whole(row, width)
    peak = _adjust_scores(problem, work, shape, row, first, count)
    base, factor = rebased(work.peaks.load(own), peak)
    weight = Var(Vec.full(0, FLOAT32, width))
    with loop(count) as n:
        weights = exp_nonpositive(work.scores.load(Strip.nth(n, width)) - base)
        work.scores.store(Strip.nth(n, width), weights)
        weight.value += weights
    work.weights.store(own, multiply_add(work.weights.load(own), factor, weight.value))
    work.peaks.store(own, peak)

    # In memory, the factors take no register away from the sums.
    work.biases.store(Strip.whole(0, width), factor)
    # Columns are cut evenly, since a last tile of one or two would wait on its own sums.
    for columns in strips(shape.value_size, even_share(shape.value_size, shape.height)):
        values = work.values + columns.offset
        sums = _column(work.sums, shape.value_size, row, shape) + columns.offset * width
        steps = 1, shape.value_size
        for strip, total in _multiply(values, steps, columns.length, work.scores, count, shape):
            earlier = work.biases.load(Strip.whole(strip.offset % width, lanes))
            sums.store(strip, multiply_add(sums.load(strip), earlier, total))


def _adjust_scores(
    problem: Problem, work: Work, shape: Shape, row: Scalar, first: Scalar, count: Scalar
) -> Vec:
    """Applies the cap, the mask and the window, and gives each row's new peak."""
    own = Strip.whole(row, shape.width)
    if problem.mask and not shape.shares_mask:
        _transpose_mask(problem, work, shape, row, first, count)
    peak, begins, ends = Var(work.peaks.load(own)), work.begins.load(own), work.ends.load(own)
    with loop(count) as n:
        score = plain = work.scores.load(strip := Strip.nth(n, shape.width))
        if problem.cap:
            score = problem.cap(score)
        if problem.mask and problem.bias and shape.shares_mask:
            score = problem.masked(
                score, problem.bias(problem.mask.start[work.mask_rows[0] + first + n])
            )
        elif problem.mask:
            score = problem.masked(score, work.biases.load(strip))
        if shape.is_windowed:
            key = (first + n).to(INT32)
            score = where((key >= begins) & (key < ends), score, -math.inf)
        if score is not plain:
            work.scores.store(strip, score)
        # The peak may miss a NaN, but the weights will not.
        peak.value = maximum(score, peak.value)
    return peak.value


def _transpose_mask(
    problem: Problem, work: Work, shape: Shape, row: Scalar, first: Scalar, count: Scalar
) -> None:
    assert problem.mask
    assert problem.bias
    lanes, mask = current_target().lanes, problem.mask.start + first
    whole = count - count % lanes
    with loop(0, shape.width, lanes) as left:
        starts, biases = work.mask_rows + (row + left), work.biases + left
        with loop(0, whole, lanes) as top:
            parts = [(mask + starts[n]).load(Strip.whole(top, lanes)) for n in range(lanes)]
            for n, column in enumerate(transpose([*map(problem.bias, parts)])):
                biases.store(Strip.whole((top + n) * shape.width, lanes), column)
        with loop(whole, count) as key, loop(lanes) as lane:
            biases[key * shape.width + lane] = problem.bias(mask[starts[lane] + key])


def _finish_rows(problem: Problem, work: Work, shape: Shape, rows: Scalar, place: Place) -> None:
    lanes, dst = current_target().lanes, problem.dst.start
    starts = Ptr.on_stack(INT64, lanes)
    with loop(0, rows, lanes) as row:
        with loop(lanes) as lane:
            starts[lane] = problem.dst.offset(*place(row + lane))
        sums = _column(work.sums, shape.value_size, row, shape)
        weight = work.weights.load(Strip.whole(row, lanes))
        for strip in strips(shape.value_size):
            columns = (
                sums.load(Strip.whole((strip.offset + n) * shape.width, lanes))
                for n in range(lanes)
            )
            # Lanes that repeat the last row write the same results over it.
            for n, result in enumerate(transpose([problem.average(x, weight) for x in columns])):
                (dst + starts[n]).store(strip, result.to(dst.dtype))
