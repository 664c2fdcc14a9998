"""The rules for the gathers and TopK."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import name_of
from opslib._core.sizes import require_fixed
from opslib._core.tensor_info import INT32, INT64, UINT32, UINT64, TensorInfo, zero_points
from opslib.ops.indexing import Indexing
from ..ir.formulas.folds import rank_of
from ..ir.formulas.quantization import real_value
from ..ir.formulas.tracing import Expr, setting, trace, where
from ..ir.plan import BoundsCheck, Plan
from ..ir.strides import LoopAxis, as_lines, collapse, dense_strides
from ..ir.tasks.elementwise import Map
from ..ir.tasks.indexing import Gather, Ranking
from ..ir.tasks.movement import Copy
from ..ir.tasks.reductions import Reduction
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for
from .movement import permuted


@rule_for(ops.Gather)
def lower_gather(
    plan: Plan[Any], op: ops.Gather, src: Tensor, indices: Tensor, dst: Tensor
) -> None:
    batch_dims, axis = op._axes(src.info, indices.info)
    batch, outer = math.prod(src.shape[:batch_dims]), math.prod(src.shape[batch_dims:axis])
    size, width = src.shape[axis], math.prod(src.shape[axis + 1 :])
    count = math.prod(indices.shape[batch_dims:])
    _check_range(plan, op, indices, (size,))
    walk = [
        LoopAxis(batch, (outer * size * width, count)),
        LoopAxis(outer, (size * width, 0)),
        LoopAxis(count, (0, 1)),
        LoopAxis(width, (1, 0)),
    ]
    gather(plan, src, indices, dst, walk, [(size, width)])


@rule_for(ops.GatherElements)
def lower_gather_elements(
    plan: Plan[Any], op: ops.GatherElements, src: Tensor, indices: Tensor, dst: Tensor
) -> None:
    _check_range(plan, op, indices, (src.shape[op.axis],))
    take_along(plan, src, indices, dst, op.axis)


@rule_for(ops.GatherNd)
def lower_gather_nd(
    plan: Plan[Any], op: ops.GatherNd, src: Tensor, indices: Tensor, dst: Tensor
) -> None:
    first, depth = op.batch_dims, indices.shape[-1]
    count = math.prod(indices.shape[first:-1])
    _check_range(plan, op, indices, src.shape[first : first + depth])
    walk = [
        LoopAxis(math.prod(src.shape[:first]), (math.prod(src.shape[first:]), count * depth)),
        LoopAxis(count, (0, depth)),
        LoopAxis(math.prod(src.shape[first + depth :]), (1, 0)),
    ]
    axes = list(zip(src.shape, dense_strides(src.shape), strict=True))
    gather(plan, src, indices, dst, walk, axes[first : first + depth])


def _check_range(plan: Plan[Any], op: Indexing, indices: Tensor, sizes: tuple[int, ...]) -> None:
    if op.out_of_range == "error":
        check_range(plan, op, indices, sizes, op.allow_negative)


def check_range(
    plan: Plan[Any],
    op: ops.Operator,
    indices: Tensor,
    sizes: tuple[int, ...],
    allow_negative: bool = True,
    fault: str | None = None,
) -> None:
    """Adds a bounds check. ``sizes`` are the indexed axes, which consecutive indices cycle over."""

    def distance(index: Expr, position: Expr) -> Expr:
        """How far an index is from the end of the axis that it counts from."""
        index = index.to(INT64)
        return where(index < 0, ~index if allow_negative else 2**63 - 1, index)

    by_axis = indices.viewed((indices.info.size // len(sizes), len(sizes)))
    farthest = temporary(TensorInfo((len(sizes),), INT64))
    load, finish = trace(distance, indices.dtype, INT32), trace(lambda x: x, INT64)
    plan.add(Reduction(by_axis, farthest, frozenset({0}), "max", load, finish))
    ranges = ", ".join(f"{-size * allow_negative} to {size - 1}" for size in sizes)
    layer = f" that gives {plan.layer!r}" if plan.layer else ""
    fault = fault or f"an index is out of range; it must be from {ranges}"
    plan.add(BoundsCheck(farthest, sizes, f"{name_of(op)}{layer}: {fault}"))


def take_along(plan: Plan[Any], src: Tensor, indices: Tensor, dst: Tensor, axis: int) -> None:
    """As ``numpy.take_along_axis``."""
    strides = list(dense_strides(src.shape))
    indexed = src.shape[axis], strides[axis]
    strides[axis] = 0
    walk = collapse(indices.shape, strides, dense_strides(indices.shape))
    gather(plan, src, indices, dst, walk, [indexed])


def take_rows(
    plan: Plan[Any], src: Tensor, indices: Tensor, dst: Tensor, first_column: int = 0
) -> None:
    """``dst[n, i] = src[n, indices[n, i], first_column:]``. A single ``src[0]`` serves every n."""
    sets, rows, pitch = src.shape
    images, count = indices.shape
    walk = [
        LoopAxis(images, (rows * pitch if sets != 1 else 0, count)),
        LoopAxis(count, (0, 1)),
        LoopAxis(pitch - first_column, (1, 0)),
    ]
    gather(plan, src.shifted(first_column), indices, dst, walk, [(rows, pitch)])


def rows_at(plan: Plan[Any], table: Tensor, indices: Tensor) -> Tensor:
    """A temporary matrix with the row of ``table`` at each index."""
    count, width = indices.info.size, math.prod(table.shape[1:])
    dst = temporary(TensorInfo((count, width), table.dtype))
    take_rows(plan, table.viewed((1, table.shape[0], width)), indices.viewed((1, count)), dst)
    return dst


def gather(
    plan: Plan[Any],
    src: Tensor,
    indices: Tensor,
    dst: Tensor,
    walk: Sequence[LoopAxis],
    axes: Sequence[tuple[int, int]],
) -> None:
    """Plans a `Gather` of any dtype, as unsigned words. A complex number is two words."""
    word = np.dtype(f"u{src.dtype.alignment}")
    words = src.dtype.itemsize // word.itemsize
    zero = zero_points(src.info).astype(word)
    src, dst = (x.viewed((x.info.size * words,), word) for x in (src, dst))
    if src.info.size == 0:
        fill(plan, dst, zero)
        return
    dims = collapse(
        [*(dim.size for dim in walk), words],
        [*(dim.strides[0] * words for dim in walk), 1],
        [*(dim.strides[1] for dim in walk), 0],
    )
    width = dims.pop().size if dims and dims[-1].strides == (1, 0) else 1
    indexed = tuple(LoopAxis(size, (stride * words,)) for size, stride in axes)
    plan.add(Gather(src, indices, dst, tuple(dims), width, indexed, zero))


def fill(plan: Plan[Any], dst: Tensor, value: Array | int) -> None:
    plan.add(Map(trace(lambda x: x, dst.dtype), (np.array(value, dst.dtype),), dst))


@rule_for(ops.TopK)
def lower_top_k(
    plan: Plan[Any], op: ops.TopK, src: Tensor, values: Tensor, indices: Tensor
) -> None:
    outer, _, inner = as_lines(src.shape, op.axis)
    src, indices = (x.viewed((outer, x.shape[op.axis], inner)) for x in (src, indices))
    require_fixed(src.shape[1])
    rows = permuted(plan, src, (0, 2, 1)).viewed((outer * inner, src.shape[1]))
    if 1 in (inner, op.k):
        _rank(plan, rows, indices.viewed((outer * inner, op.k)), op.largest)
    else:
        best = temporary(TensorInfo((outer * inner, op.k), INT32))
        _rank(plan, rows, best, op.largest)
        plan.add(Copy(best, indices, (inner * op.k, 1, op.k)))
    take_along(plan, src, indices, values, 1)


def _rank(plan: Plan[Any], src: Tensor, dst: Tensor, largest: bool) -> None:
    flip = setting(0 if largest else -1, INT32)

    def rank_by(rank: Callable[[Expr], Expr], rows: Tensor, positions: Tensor) -> None:
        plan.add(Ranking(rows, positions, trace(lambda x: rank(x) ^ flip, src.dtype)))

    if src.dtype.itemsize <= 4:
        rank_by(rank_of, src, dst)
        return
    # Ranks have 32 bits. A ranking is stable, so sort by the low halves and then by the high ones.
    order, best = (temporary(TensorInfo(x.shape, INT32)) for x in (src, dst))
    ordered, high = temporary(src.info), UINT32 if src.dtype == UINT64 else INT32
    rank_by(lambda x: rank_of(x.to(UINT32)), src, order)
    take_along(plan, src, order, ordered, 1)
    rank_by(lambda x: rank_of((x >> 32).to(high)), ordered, best)
    take_along(plan, order, best, dst, 1)


def lowest_if_nan(score: Expr) -> Expr:
    return where(score.eq(score), score, -math.inf)


def rank_scores(plan: Plan[Any], scores: Tensor, count: int) -> Tensor:
    """The positions of the ``count`` highest scores along the last axis, as rows of a matrix."""
    *outer, width = scores.shape
    rows = scores.viewed((math.prod(outer), width))
    best = temporary(TensorInfo((rows.shape[0], count), INT32))
    rank = trace(lambda x: rank_of(lowest_if_nan(real_value(x, scores.info))), scores.dtype)
    plan.add(Ranking(rows, best, rank))
    return best
