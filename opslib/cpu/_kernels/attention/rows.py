"""Attention for a few queries, as in decoding: one at a time, with keys read where they lie."""

import math

from opslib._core.arrays import round_up
from opslib._core.tensor_info import FLOAT32, INT32
from opslib._lowering.ir.tasks.attention import Attention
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
    where,
)
from opslib.cpu._codegen.elementary import exp_nonpositive
from opslib.cpu._codegen.shuffles import transpose
from opslib.cpu._plan import CpuPlan, Scratch, Units
from ..common.folds import combine_all
from .problem import Problem, rebased

_BLOCK = 64
# This many vectors of a row's sums stay in registers while a block's values pass.
_SUM_VECTORS = 8


def plan_rows(plan: CpuPlan, task: Attention, runs: int) -> None:
    """``runs`` is 1 for the sizes that this step is for, and 0 for others."""
    sizes, lanes = task.sizes, plan.target.lanes
    plan.step(
        "attention by rows",
        attend_rows,
        problem=Problem.of(task),
        query=Scratch(round_up(sizes.size, lanes), FLOAT32),
        sums=Scratch(round_up(sizes.value_size, lanes * _SUM_VECTORS), FLOAT32),
        scores=Scratch(_BLOCK, FLOAT32),
        units=Units(runs * sizes.batch * sizes.key_heads * sizes.rows, sizes.flops / lanes),
        size=sizes.size,
        value_size=sizes.value_size,
    )


def attend_rows(
    problem: Problem, query: Ptr, sums: Ptr, scores: Ptr, units: Span, *, size: int, value_size: int
) -> None:
    """A unit is one query of one head."""
    lanes = current_target().lanes
    wide = min(lanes * _SUM_VECTORS, round_up(value_size, lanes))
    with loop(units) as unit:
        plane, row = unit // problem.rows, unit % problem.rows
        batch, key_head = plane // problem.key_heads, plane % problem.key_heads
        place = problem.place(batch, key_head, row)
        for strip in strips(size):
            scaled = problem.query.row(*place).load(strip).to(FLOAT32) * problem.scale
            query.store(Strip.whole(strip.offset, lanes), scaled)
        for strip in strips(value_size, wide):
            sums.store(strip, 0)

        peak, weight = Var(Vec.full(-math.inf, FLOAT32, 1)), Var(Vec.full(0))
        begin, end = problem.visible(batch, place[2])
        with loop(begin, end, _BLOCK) as first:
            count = minimum(end - first, _BLOCK)
            if problem.mask and problem.bias:
                with loop(count) as n:
                    scores[n] = problem.bias(problem.mask.row(*place)[first + n])
            keys = problem.key.row(batch, key_head, first)
            highest = _score(problem, query, keys, scores, count, size)
            base, factor = rebased(peak.value, new_peak := maximum(highest, peak.value))
            peak.value, weight.value = new_peak, weight.value * factor
            with loop(0, count, lanes) as n:
                weights = exp_nonpositive(scores.load(strip := Strip.whole(n, lanes)) - base)
                scores.store(strip, weights)
                weight.value += weights
            for strip in strips(value_size, wide):
                total = Var(Vec.full(0, FLOAT32, wide))
                with loop(count) as n:
                    values = problem.value.row(batch, key_head, first + n).load(strip).to(FLOAT32)
                    total.value = multiply_add(values, scores[n], total.value)
                sums.store(strip, multiply_add(sums.load(strip), factor, total.value))

        dst = problem.dst.row(*place)
        for strip in strips(value_size):
            dst.store(strip, problem.average(sums.load(strip), weight.value.sum()).to(dst.dtype))


def _score(problem: Problem, query: Ptr, keys: Ptr, scores: Ptr, count: Scalar, size: int) -> Vec:
    """Adds a block's scores to the biases that ``scores`` has if masked, and gives the highest."""
    lanes, stride = current_target().lanes, problem.key.strides[2]
    highest = Var(Vec.full(-math.inf))
    with loop(0, count, lanes) as first:

        def key(lane: Index) -> Ptr:
            # Lanes beyond the block repeat its last key, and are dropped below.
            return keys + minimum(first + lane, count - 1) * stride

        totals = [Var(Vec.full(0)) for _ in range(lanes)]
        for strip in strips(size):
            part = query.load(Strip.whole(strip.offset, lanes))
            for lane, total in enumerate(totals):
                total.value = multiply_add(key(lane).load(strip).to(FLOAT32), part, total.value)
        score = combine_all(Vec.__add__, transpose([total.value for total in totals]))
        score, strip = problem.cap(score) if problem.cap else score, Strip.whole(first, lanes)
        if problem.mask:
            score = problem.masked(score, scores.load(strip))
        score = where(strip.positions() < count.to(INT32), score, -math.inf)
        scores.store(strip, score)
        highest.value = maximum(score, highest.value)
    return highest.value.fold(maximum)
