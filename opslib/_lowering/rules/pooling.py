"""The rules for pooling."""

from typing import Any

from opslib import ops
from opslib._core.sizes import require_fixed, varies
from opslib._core.tensor_info import FLOAT32, FLOAT64, INT32, DType
from opslib.ops._checks import channels_last
from opslib.ops._sliding import Axis, require_one_dimension
from ..ir.formulas.folds import accumulation, reduction_formulas, store_mean, store_selected
from ..ir.formulas.quantization import stored_value
from ..ir.formulas.tracing import Expr, setting, trace
from ..ir.plan import Plan
from ..ir.tasks.pooling import Pool
from ..ir.tasks.reductions import Reduction
from ..ir.tensors import Tensor
from .dispatch import rule_for
from .movement import as_nhwc, written_as_nhwc

# NCHW planes with fewer outputs in a row would leave most of a vector idle, so they go as NHWC.
_MIN_PLANAR_WIDTH = 6
# Larger windows are summed in float64.
_MOST_FLOAT32_TERMS = 64
# Scaling both the cells and their count by this leaves an average as it is, and its sum finite.
HEADROOM = 1 / _MOST_FLOAT32_TERMS


def may_overflow(task: Pool) -> bool:
    """Whether the task is a float32 average, whose sums are redone, scaled, if they overflow."""
    return task.fold == "sum" and task.src.dtype == task.load.dtype == FLOAT32


def _is_whole_plane(*axes: Axis) -> bool:
    return all(x.taps == x.size and x.outputs == 1 and not x.leaves_input for x in axes)


def is_global_average(task: Pool) -> bool:
    """Whether `global_average` can replace the task. Such a task never has an activation."""
    is_dense = task.src.strides is None and task.dst.strides is None
    return may_overflow(task) and _is_whole_plane(task.rows, task.columns) and is_dense


def global_average(task: Pool, total: DType) -> Reduction:
    """The task as a reduction, whose sums are of type ``total``."""
    cells = setting(task.rows.taps * task.columns.taps, total)
    load = trace(lambda x, position: x.to(total), FLOAT32, INT32)
    finish = trace(lambda x: (x / cells).to(FLOAT32), total)
    return Reduction(task.src, task.dst, frozenset({1, 2}), "sum", load, finish)


@rule_for(ops.Pool2d)
def lower_pool(plan: Plan[Any], op: ops.Pool2d, src: Tensor, dst: Tensor) -> None:
    rows, columns = op._axes(src.info)
    cells = rows.taps * columns.taps
    kind = {"max": "max", "avg": "sum", "l2": "sum_squares"}[op.kind]
    is_global = _is_whole_plane(rows, columns)
    sums_in_float32 = not varies(cells) and cells <= _MOST_FLOAT32_TERMS
    can_overflow = op.kind == "avg" and src.dtype == FLOAT32
    # Overflow in a global average is detected from its result, and an activation would hide it.
    if is_global and can_overflow and op.activation is not None:
        sums_in_float32 = False
    accumulator = accumulation(
        kind, src.info, cells, float_sums=FLOAT32 if sums_in_float32 else FLOAT64
    )

    def finish(total: Expr, count: Expr) -> Expr:
        if op.kind == "l2":
            return stored_value(
                (total / count.to(total.dtype)).apply("sqrt").to(FLOAT32), dst.info, op.activation
            )
        if op.kind == "max":
            return store_selected(total, src.info, dst.info, op.activation)
        return store_mean(total, count, src.info, dst.info, op.activation)

    if is_global and not (can_overflow and sums_in_float32):
        plane = frozenset(channels_last(range(4), op.layout)[1:3])
        whole = reduction_formulas(
            accumulator, src.info, cells, lambda total: finish(total, setting(cells, FLOAT64))
        )
        plan.add(Reduction(src, dst, plane, *whole))
        return
    require_fixed(channels_last(src.shape, op.layout)[-1])
    require_one_dimension(rows, columns)
    load = trace(accumulator.load, src.dtype)
    formulas = load, trace(finish, load.dtype, FLOAT32)

    def pool(images: Tensor, out: Tensor) -> None:
        plan.add(
            Pool(images, out, rows, columns, accumulator.fold, *formulas, not op.exclude_padding)
        )

    if (
        op.layout == "nchw"
        and not (rows.varies or columns.varies)
        and (is_global or (columns.outputs >= _MIN_PLANAR_WIDTH and columns.stride <= 4))
    ):
        # Each channel is an image of its own.
        pool(*(x.viewed((x.shape[0] * x.shape[1], *x.shape[2:], 1)) for x in (src, dst)))
        return
    nhwc = as_nhwc(plan, src, op.layout)
    with written_as_nhwc(plan, dst, op.layout) as out:
        pool(nhwc, out)
