"""Finding the best rows, and fetching them."""

import numpy as np

from ..._lowering.box_tasks import Gather, Ranking
from ..._lowering.plan import Written
from ..._tensor_info import INT32, INT64, UINT64
from .._step import CpuPlan, Scratch, Units
from ..codegen import Ptr, Scalar, Span, Strip, VectorFormula, loop, strips
from ._indexing import rows_of
from ._ranking import entry_of, keep_best, position_of, sort_best_first


def plan_ranking(plan: CpuPlan, task: Ranking) -> None:
    (rows, width), wanted = task.src.shape, task.dst.shape[1]
    plan.step(
        "ranking",
        rank_rows,
        *(task.src, Written(task.dst), task.load, np.int64(wanted)),
        *(Scratch(width, UINT64), Scratch(wanted, UINT64)),
        Units(rows, rows * (6 * width + 30 * wanted)),
        width=width,
    )


def rank_rows(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    wanted: Scalar,
    entries: Ptr,
    spare: Ptr,
    rows: Span,
    *,
    width: int,
) -> None:
    with loop(rows) as row:
        for strip in strips(width):
            entries.store(strip, entry_of(load((src + row * width).load(strip)), strip.positions()))
        keep_best(entries, width, wanted)
        sort_best_first(entries, spare, wanted)
        with loop(wanted) as index:
            dst[row * wanted + index] = position_of(entries[index]).to(INT32)


def plan_gather(plan: CpuPlan, task: Gather) -> None:
    sets, rows, width = task.src.shape
    total = task.positions.info.size
    plan.step(
        "gather",
        gather_rows,
        *(task.src, task.positions, Written(task.dst)),
        *(np.int64(rows if sets > 1 else 0), np.int64(task.positions.shape[1])),
        Units(total, 4 * total),
        width=width,
    )


def gather_rows(
    src: Ptr,
    positions: Ptr,
    dst: Ptr,
    set_stride: Scalar,
    per_set: Scalar,
    units: Span,
    *,
    width: int,
) -> None:
    whole_row = Strip.whole(0, width)
    with rows_of(units, per_set) as (group, part):
        with loop(part) as index:
            unit = group * per_set + index
            row = group * set_stride + positions[unit].to(INT64)
            (dst + unit * width).store(whole_row, (src + row * width).load(whole_row))
