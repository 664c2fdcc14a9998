"""Packing weights into panels, in the order in which tiles read them."""

import numpy as np

from ...._arrays import ceil_div
from ...._lowering.plan import Tensor, Written, temporary
from ...._lowering.tasks import Product
from ...._tensor_info import INT8, INT32, UINT8, TensorInfo
from ..._step import CpuPlan, Units
from ...codegen import (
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
from ...codegen.dot import dot
from ...codegen.shuffles import interleave, transpose
from .._indexing import coordinates
from .arithmetic import Arithmetic
from .tiling import Panels


def plan_packing(plan: CpuPlan, task: Product, arithmetic: Arithmetic, panels: Panels) -> Tensor:
    sets = task.weights.shape[0]
    shape = sets * panels.total, panels.size * panels.word
    packed = temporary(TensorInfo(shape, arithmetic.convert_weights.dtype))
    plan.step(
        "pack weights",
        pack,
        *(task.weights, Written(packed), arithmetic.convert_weights, arithmetic.padding),
        Units(sets * panels.total, packed.info.nbytes / 4),
        panels=panels,
        depth_is_last=task.depth_is_last,
    )
    return packed


def pack(
    weights: Ptr,
    packed: Ptr,
    convert: VectorFormula,
    src_zero: Scalar,
    units: Span,
    *,
    panels: Panels,
    depth_is_last: bool,
) -> None:
    """A unit is a panel. Lanes beyond the last filter are computed with, but never stored."""
    depth = panels.segments * panels.run
    with loop(units) as unit:
        group, index = coordinates(unit, (0, panels.per_group))
        matrix, first = weights + group * (panels.filters * depth), index * panels.width
        words = packed.as_type(np.dtype(f"i{panels.word * packed.dtype.itemsize}"))
        panel = words + unit * panels.size
        body = panel + panels.offset_row * panels.width
        gather = _from_rows if depth_is_last else _from_columns
        gather(matrix, first, body, convert, panels)
        if (real_words := ceil_div(panels.run, panels.word)) < panels.run_words:
            with loop(panels.segments) as segment:
                rest = body + (segment * panels.run_words + real_words) * panels.width
                for strip in strips((panels.run_words - real_words) * panels.width):
                    rest.store(strip, 0)
        if panels.offset_row:
            _fill_offset_row(panel, body.as_type(packed.dtype), src_zero, panels)


def _from_rows(
    matrix: Ptr, first: Scalar, body: Ptr, convert: VectorFormula, panels: Panels
) -> None:
    lanes, word = min(current_target().lanes, 8), panels.word
    depth = panels.segments * panels.run
    with loop(0, panels.width, lanes) as column:
        filters = [minimum(first + column + lane, panels.filters - 1) for lane in range(lanes)]
        with loop(panels.segments) as segment:
            for strip in strips(panels.run, lanes * word):
                runs = (matrix + (n * depth + segment * panels.run) for n in filters)
                words = [
                    strip.masked(convert(run.load(strip)), 0).bits_as(body.dtype) for run in runs
                ]
                out = body + (segment * panels.run_words + strip.offset // word) * panels.width
                for step, row in zip(range(0, strip.length, word), transpose(words), strict=False):
                    out.store(Strip.whole(column + step // word * panels.width, lanes), row)


def _from_columns(
    matrix: Ptr, first: Scalar, body: Ptr, convert: VectorFormula, panels: Panels
) -> None:
    width, word = panels.width, panels.word
    counts = min(width, panels.filters), panels.filters % width or width

    def copy(step: Scalar | int, real_rows: int, count: int) -> None:
        lanes = current_target().lanes
        for column in range(0, count, lanes):
            strip = Strip(first + column, min(lanes, count - column), lanes)
            starts = (matrix + (step * word + n) * panels.filters for n in range(real_rows))
            rows = [convert(start.load(strip)) for start in starts]
            rows += [Vec.full(0, convert.dtype)] * (word - real_rows)
            body.store(
                Strip.whole(step * width + column, lanes), interleave(rows).bits_as(body.dtype)
            )

    for count in cases(minimum(panels.filters - first, width), counts):
        with loop(panels.run // word) as step:
            copy(step, word, count)
        if panels.run % word:
            copy(panels.run // word, panels.run % word, count)


def _fill_offset_row(panel: Ptr, body: Ptr, src_zero: Scalar, panels: Panels) -> None:
    """Minus the sums that an input of real zeros would give."""
    ones = UINT8 if current_target().is_x86 else INT8
    for strip in strips(panels.width):
        total = Var(Vec.full(0, INT32))
        with loop(panels.words) as step:
            words = body.load(
                Strip.whole((step * panels.width + strip.offset) * 4, strip.lanes * 4)
            )
            total.value = dot(total.value, Vec.full(1, ones, words.lanes), words)
        panel.store(strip, total.value * -src_zero.to(INT32))
