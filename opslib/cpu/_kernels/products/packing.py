"""Packing weights into panels, in the order in which tiles read them.

Lanes beyond the last filter are computed with, but never stored.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import FLOAT32, INT32, DType, TensorInfo
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cpu._codegen import (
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
)
from opslib.cpu._codegen.dot import add_codes
from opslib.cpu._codegen.shuffles import interleave, transpose
from opslib.cpu._plan import CpuPlan, Record, Units
from .arithmetic import Arithmetic, raw_weights
from .cuts import Panels, filter_counts


class _Form(NamedTuple):
    """What the code depends on. Sizes are data, so that most layers of a network share it."""

    width: int
    word: int
    offset_row: bool
    depth_is_last: bool
    # The elements left of a run (a contiguous part of a filter) after its whole vectors.
    rest_of_run: int
    # For weights that are (depth, filters): the filters in the first panel and in the last.
    counts: tuple[int, ...]
    in_pairs: bool


class _Sizes(NamedTuple):
    filters: Scalar
    per_group: Scalar
    segments: Scalar
    run: Scalar
    run_words: Scalar
    real_words: Scalar


def plan_packing(plan: CpuPlan, task: Product, arithmetic: Arithmetic, panels: Panels) -> Tensor:
    sets, width, word, filters = task.weights.shape[0], panels.width, panels.word, panels.filters
    if not task.depth_is_last and filters == width and task.weights.dtype == FLOAT32:
        return task.weights  # They are one panel as they are.
    shape = sets * panels.total, panels.size * word
    packed = temporary(TensorInfo(shape, arithmetic.convert_weights.dtype))
    step = word * (min(plan.target.lanes, 8) if task.depth_is_last else 1)
    counts = () if task.depth_is_last else filter_counts(width, filters)
    plan.step(
        "pack weights",
        pack,
        weights=task.weights,
        packed=Written(packed),
        convert=arithmetic.convert_weights,
        # Tiles and vectors see different zero points, so they get the plain sums to multiply.
        src_zero=np.int32(-1) if arithmetic.in_matrix_tiles else arithmetic.padding,
        sizes=Record(
            _Sizes,
            filters=filters,
            per_group=panels.per_group,
            segments=panels.segments,
            run=panels.run,
            run_words=panels.run_words,
            real_words=ceil_div(panels.run, word),
        ),
        units=Units(sets * panels.total, packed.info.nbytes / 4),
        form=_Form(
            width,
            word,
            panels.offset_row,
            task.depth_is_last,
            panels.run % step,
            counts,
            panels.in_pairs,
        ),
    )
    plan.can_unpack(task.weights, packed, partial(_unpack, task, packed.dtype, panels))
    return packed


def _unpack(task: Product, dtype: DType, panels: Panels, data: Array) -> Array:
    matrices, width = task.weights.shape[0] * panels.groups, panels.width
    rows = data.view(dtype).reshape(matrices, panels.per_group, -1, width, panels.word)
    together = panels.word * (1 + panels.in_pairs)
    body = rows[:, :, panels.offset_row :].reshape(matrices, panels.per_group, -1, width, together)
    by_filter = body.transpose(0, 1, 3, 2, 4)
    runs = by_filter.reshape(
        matrices, panels.per_group * width, panels.segments, panels.run_words * panels.word
    )[:, : panels.filters, :, : panels.run]
    return raw_weights(runs if task.depth_is_last else runs.transpose(0, 2, 3, 1), task)


def pack(
    weights: Ptr,
    packed: Ptr,
    convert: VectorFormula,
    src_zero: Scalar,
    sizes: _Sizes,
    units: Span,
    *,
    form: _Form,
) -> None:
    """A unit is a panel."""
    width = form.width
    words = packed.as_type(np.dtype(f"i{form.word * packed.dtype.itemsize}"))
    rows = sizes.segments * sizes.run_words
    with loop(units) as unit:
        matrix = weights + unit // sizes.per_group * (sizes.filters * sizes.segments * sizes.run)
        panel = words + unit * ((rows + int(form.offset_row)) * width)
        body = panel + form.offset_row * width
        gather = _from_rows if form.depth_is_last else _from_columns
        gather(matrix, unit % sizes.per_group * width, body, convert, sizes, form)
        if form.offset_row:
            _clear_padding(body, sizes, width)
            _fill_offset_row(panel, body.as_type(packed.dtype), src_zero, rows, width)
        if form.in_pairs:
            with loop(0, rows * width, 2 * width) as start:
                pair = [body.load(Strip.whole(start + n * width, width)) for n in range(2)]
                body.store(Strip.whole(start, 2 * width), interleave(pair))


def _from_rows(
    matrix: Ptr, first: Scalar, body: Ptr, convert: VectorFormula, sizes: _Sizes, form: _Form
) -> None:
    lanes, word, width = min(current_target().lanes, 8), form.word, form.width

    def copy(runs: list[Ptr], strip: Strip, out: Ptr) -> None:
        words = [strip.masked(convert(run.load(strip)), 0).bits_as(body.dtype) for run in runs]
        for step, row in zip(range(0, strip.length, word), transpose(words), strict=False):
            out.store(Strip.whole(step // word * width, lanes), row)

    with loop(0, width, lanes) as column:
        filters = [minimum(first + column + lane, sizes.filters - 1) for lane in range(lanes)]
        with loop(sizes.segments) as segment:
            runs = [(matrix + (n * sizes.segments + segment) * sizes.run).opaque() for n in filters]
            out = body + (segment * sizes.run_words * width + column)
            whole = sizes.run - form.rest_of_run
            with loop(0, whole, lanes * word) as offset:
                copy(runs, Strip.whole(offset, lanes * word), out + offset // word * width)
            if form.rest_of_run:
                copy(
                    runs, Strip(whole, form.rest_of_run, lanes * word), out + whole // word * width
                )


def _from_columns(
    matrix: Ptr, first: Scalar, body: Ptr, convert: VectorFormula, sizes: _Sizes, form: _Form
) -> None:
    width, word, lanes = form.width, form.word, current_target().lanes

    def copy(step: Index, real_rows: int, count: int) -> None:
        for column in range(0, count, lanes):
            strip = Strip(first + column, min(lanes, count - column), lanes)
            starts = (matrix + (step * word + n) * sizes.filters for n in range(real_rows))
            rows = [convert(start.load(strip)) for start in starts]
            rows += [Vec.full(0, convert.dtype)] * (word - real_rows)
            place = Strip.whole(step * width + column, lanes)
            body.store(place, interleave(rows).bits_as(body.dtype))

    for count in cases(minimum(sizes.filters - first, width), form.counts):
        with loop(sizes.run // word) as step:
            copy(step, word, count)
        if form.rest_of_run:
            copy(sizes.run // word, form.rest_of_run, count)


def _clear_padding(body: Ptr, sizes: _Sizes, width: int) -> None:
    """Zeroes the words after each run, which AMX and mmla read, as they take several at once."""
    with loop(sizes.segments) as segment:
        with loop(sizes.real_words, sizes.run_words) as row:
            for strip in strips(width):
                (body + (segment * sizes.run_words + row) * width).store(strip, 0)


def _fill_offset_row(panel: Ptr, body: Ptr, src_zero: Scalar, rows: Scalar, width: int) -> None:
    """Stores minus the input's zero point times each filter's sum, to start its sums from."""
    for strip in strips(width):
        total = Var(Vec.full(0, INT32))
        with loop(rows) as row:
            words = body.load(Strip.whole((row * width + strip.offset) * 4, strip.lanes * 4))
            total.value = add_codes(total.value, words)
        panel.store(strip, total.value * -src_zero.to(INT32))
