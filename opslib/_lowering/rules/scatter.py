"""The rules for writing by index."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.sizes import largest, require_fixed
from opslib._core.tensor_info import FLOAT32, FLOATS, INT64
from ..ir.formulas.tracing import Expr, setting, trace, where
from ..ir.plan import Plan
from ..ir.strides import dense_strides
from ..ir.tasks.movement import Copy
from ..ir.tasks.scatter import Scatter
from ..ir.tensors import Tensor, temporary
from .dispatch import applied, rule_for
from .elementwise import BINARY, mapped
from .indexing import check_range
from .movement import counting, flat_planes


def scatter(
    plan: Plan[Any],
    src: Tensor,
    targets: Tensor,
    updates: Tensor,
    dst: Tensor,
    width: int = 1,
    reduction: str = "none",
) -> None:
    """Plans a `Scatter` of rows of ``width`` elements."""

    def combine(old: Expr, new: Expr) -> Expr:
        if reduction == "none":
            return new
        if old.dtype in FLOATS:
            return BINARY[reduction](old.to(FLOAT32), new.to(FLOAT32)).to(old.dtype)
        return BINARY[reduction](old, new)

    if not largest(updates.info.size):
        plan.add(Copy.of_bytes(src, dst))
        return
    word = np.dtype(f"u{src.dtype.alignment}") if reduction == "none" else src.dtype
    words = width * (src.dtype.itemsize // word.itemsize)
    src, updates, dst = (x.viewed((x.info.size // width, words), word) for x in (src, updates, dst))
    plan.add(Scatter(src, targets, updates, dst, trace(combine, word, word)))


def _moved(start: Expr, index: Expr, size: int, stride: int) -> Expr:
    """``start`` plus the offset of an index, or -1 if either is invalid."""
    index, length = index.to(INT64), setting(size, INT64)
    index = where(index < 0, index + length, index)
    return where(
        (start > -1) & (index > -1) & (index < length), start + index * setting(stride, INT64), -1
    )


@rule_for(ops.ScatterNd)
def lower_scatter_nd(
    plan: Plan[Any], op: ops.ScatterNd, src: Tensor, indices: Tensor, updates: Tensor, dst: Tensor
) -> None:
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    require_fixed(depth)
    sizes, columns = src.shape[:depth], [indices.viewed((1, count))]
    if op.out_of_range == "error" and largest(count):
        check_range(plan, op, indices, sizes)
    if depth > 1:
        columns = applied(plan, ops.Split(depth, axis=1), src=indices.viewed((count, depth)))

    def target(*indices: Expr) -> Expr:
        row = setting(0, INT64)
        for axis in zip(indices, sizes, dense_strides(sizes), strict=True):
            row = _moved(row, *axis)
        return row

    targets = mapped(plan, target, *(x.viewed((1, count)) for x in columns))
    scatter(plan, src, targets, updates, dst, math.prod(src.shape[depth:]), op.reduction)


@rule_for(ops.ScatterElements)
def lower_scatter_elements(
    plan: Plan[Any],
    op: ops.ScatterElements,
    src: Tensor,
    indices: Tensor,
    updates: Tensor,
    dst: Tensor,
) -> None:
    axis, strides, shape = op.axis % src.info.ndim, dense_strides(src.shape), indices.shape
    if op.out_of_range == "error" and largest(indices.info.size):
        check_range(plan, op, indices, (src.shape[axis],))
    others = [n for n, size in enumerate(shape) if n != axis and size != 1]

    def target(index: Expr, *places: Expr) -> Expr:
        offsets = (at * setting(strides[n], INT64) for at, n in zip(places, others, strict=True))
        return _moved(sum(offsets, setting(0, INT64)), index, src.shape[axis], strides[axis])

    places = (
        counting(plan, shape[n]).viewed((shape[n], *[1] * len(shape[n + 1 :]))) for n in others
    )
    targets = mapped(plan, target, indices, *places)
    groups = math.prod(shape[:axis]), math.prod(shape[axis:])
    scatter(plan, src, targets.viewed(groups), updates, dst, reduction=op.reduction)


@rule_for(ops.MaxUnpool2d)
def lower_unpool(
    plan: Plan[Any], op: ops.MaxUnpool2d, src: Tensor, indices: Tensor, dst: Tensor
) -> None:
    zeros = applied(plan, ops.Fill(dst.shape, dtype=dst.dtype), dst=temporary(dst.info))
    tensors = {"src": zeros, "indices": indices, "updates": src, "dst": dst}
    applied(
        plan,
        ops.ScatterElements(op.layout.index("h")),
        **{slot: flat_planes(x, op.layout) for slot, x in tensors.items()},
    )
