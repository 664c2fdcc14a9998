"""TopK, and the ranks by which elements are sorted."""

import math
from collections.abc import Callable
from typing import Any

from .._tensor_info import INT32, UINT32, UINT64, TensorInfo
from ..ops.top_k import TopK
from .box_tasks import Ranking
from .folds import rank_of
from .formula import Expr, setting, trace, where
from .gather import take_along
from .movement import permuted
from .plan import Plan, Tensor, temporary
from .quantization import real_value
from .tasks import Copy


def lower_top_k(plan: Plan[Any], op: TopK, src: Tensor, values: Tensor, indices: Tensor) -> None:
    axis = op.axis % src.info.ndim
    outer, inner = math.prod(src.shape[:axis]), math.prod(src.shape[axis + 1 :])
    src, indices = (x.viewed((outer, x.shape[axis], inner)) for x in (src, indices))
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
    # A ranking is stable, so one by the high halves may follow one by the low halves.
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
