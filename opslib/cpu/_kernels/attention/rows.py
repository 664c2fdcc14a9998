"""Attention for a few queries, as in decoding, with keys and values read where they lie.

The heads of a group share one pass over their keys. Many keys are cut into parts, whose sums a
second step merges. The cut follows the valid keys and never the threads, so neither do the results.
"""

import math
from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div, even_share, round_up
from opslib._core.sizes import largest, size_min, smallest
from opslib._core.tensor_info import FLOAT32, TensorInfo
from opslib._lowering.ir.tasks.attention import Attention
from opslib._lowering.ir.tensors import Written, temporary
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Var,
    Vec,
    concat,
    current_target,
    loop,
    maximum,
    minimum,
    multiply_add,
    strips,
)
from opslib.cpu._codegen.elementary import exp_nonpositive
from opslib.cpu._plan import CpuPlan, Scratch, Units
from ..common.folds import fold_each
from .problem import Problem, rebased

_BLOCK = 64
_MAX_HEADS = 4
# Keys are cut until there are this many units, but not into parts shorter than this.
_ENOUGH_UNITS = 16
_LEAST_PART = 2 * _BLOCK

Place = tuple[Scalar, Scalar, Scalar]


class Shape(NamedTuple):
    size: int
    value_size: int
    # The heads of one unit.
    heads: int

    @property
    def pitch(self) -> int:
        """A head's state is its sums, in whole vectors, and then its peak and its weight."""
        return round_up(self.value_size + 2, CACHE_LINE // 4)


def most_queries(task: Attention, target: Target) -> int:
    """With more, a query in each lane is quicker."""
    return max(target.lanes // 2 // task.sizes.group, 1)


def plan_rows(plan: CpuPlan, task: Attention, runs: int) -> None:
    """``runs`` is 1 for the sizes that this step is for, and 0 for others."""
    sizes, lanes = task.sizes, plan.target.lanes
    shape = Shape(sizes.size, sizes.value_size, even_share(sizes.group, _MAX_HEADS))
    queries = size_min(sizes.queries, most_queries(task, plan.target))
    bundles = sizes.batch * sizes.key_heads * queries * ceil_div(sizes.group, shape.heads)
    wanted = ceil_div(_ENOUGH_UNITS, max(smallest(bundles), 1))
    parts = max(min(wanted, largest(sizes.keys) // (2 * _LEAST_PART)), 1)
    states = temporary(TensorInfo((bundles, parts, shape.heads, shape.pitch), FLOAT32))
    plan.step(
        "attention by rows",
        attend_rows,
        problem=Problem.of(task, writes=parts == 1),
        states=Written(states) if parts > 1 else None,
        query=Scratch(shape.heads * round_up(sizes.size, lanes), FLOAT32),
        own_state=Scratch(shape.heads * shape.pitch, FLOAT32),
        scores=Scratch(shape.heads * _BLOCK, FLOAT32),
        parts=parts,
        units=Units(runs * bundles * parts, sizes.flops / lanes / 2),
        shape=shape,
    )
    if parts > 1:
        plan.step(
            "attention by rows",
            merge_parts,
            problem=Problem.of(task),
            states=states,
            parts=parts,
            units=Units(runs * bundles, states.info.size / lanes),
            shape=shape,
        )


def _places(problem: Problem, bundle: Scalar, heads: int) -> tuple[Scalar, list[Place]]:
    """The head of keys, and the place of each head. Those beyond the group repeat its last."""
    shares, queries = (problem.group + (heads - 1)) // heads, problem.rows // problem.group
    first, query, plane = (
        bundle % shares * heads,
        bundle // shares % queries,
        bundle // shares // queries,
    )
    batch, key_head = plane // problem.key_heads, plane % problem.key_heads
    own = (minimum(first + n, problem.group - 1) for n in range(heads))
    return key_head, [(batch, key_head * problem.group + head, query) for head in own]


def attend_rows(
    problem: Problem,
    states: Ptr | None,
    query: Ptr,
    own_state: Ptr,
    scores: Ptr,
    parts: Scalar,
    units: Span,
    *,
    shape: Shape,
) -> None:
    """A unit is a part of the keys, for one query of a few heads."""
    lanes, (size, value_size, heads) = current_target().lanes, shape
    with loop(units) as unit:
        key_head, places = _places(problem, unit // parts, heads)
        batch, _, position = places[0]
        state = own_state if states is None else states + unit * (heads * shape.pitch)
        for strip in strips(heads * shape.pitch):
            state.store(strip, 0)
        for head, place in enumerate(places):
            state[head * shape.pitch + value_size] = -math.inf
            for strip in strips(size):
                scaled = problem.query.row(*place).load(strip).to(FLOAT32) * problem.scale
                query.store(Strip.whole(strip.offset + head * round_up(size, lanes), lanes), scaled)

        begin, end = problem.visible(batch, position)
        share = maximum(((maximum(end - begin, 0) + parts - 1) // parts + 15) & -16, _LEAST_PART)
        begin += unit % parts * share
        with loop(begin, end := minimum(end, begin + share), _BLOCK) as first:
            count = minimum(end - first, _BLOCK)
            keys, values = (x.row(batch, key_head, first) for x in (problem.key, problem.value))
            _score(problem, query, (keys, values), scores, count, shape)
            with loop(heads) as n:
                own = batch, minimum(places[0][1] + n, places[-1][1]), position
                mask = problem.mask.row(*own) + first if problem.mask else None
                _weigh(problem, mask, scores + n * _BLOCK, count, state + n * shape.pitch, shape)
            _add_values(problem, (keys, values), scores, count, state, shape)

        for head, place in enumerate(places if states is None else ()):
            sums, dst = state + head * shape.pitch, problem.dst.row(*place)
            for strip in strips(value_size):
                average = problem.average(sums.load(strip), sums[value_size + 1])
                dst.store(strip, average.to(dst.dtype))


def _prefetch_row(row: Ptr, size: int) -> None:
    for offset in range(0, size, CACHE_LINE // row.dtype.itemsize):
        (row + offset).prefetch(level=1)


def _score(
    problem: Problem, query: Ptr, block: tuple[Ptr, Ptr], scores: Ptr, count: Scalar, shape: Shape
) -> None:
    """Meanwhile it fetches the block's values."""
    target, (keys, values) = current_target(), block
    fitting = (n for n in (8, 4, 2) if (n + 1) * shape.heads < target.registers)
    at_once, query_pitch = min(next(fitting), target.lanes), round_up(shape.size, target.lanes)
    with loop(0, count, at_once) as first:
        # Those beyond the block repeat its last key, and are dropped later.
        numbers = [minimum(first + n, count - 1) for n in range(at_once)]
        for number in numbers:
            _prefetch_row(values + number * problem.value.strides[2], shape.value_size)
        rows = [keys + number * problem.key.strides[2] for number in numbers]
        totals = [[Var(Vec.full(0)) for _ in rows] for _ in range(shape.heads)]
        for strip in strips(shape.size):
            starts = (strip.offset + head * query_pitch for head in range(shape.heads))
            queries = [query.load(Strip.whole(start, target.lanes)) for start in starts]
            for n, row in enumerate(rows):
                key = row.load(strip).to(FLOAT32)
                for own, part in zip(totals, queries, strict=True):
                    own[n].value = multiply_add(key, part, own[n].value)
        for head, own in enumerate(totals):
            sums = fold_each([total.value for total in own], "sum")
            scores.store(Strip.whole(head * _BLOCK + first, at_once), sums)


def _weigh(
    problem: Problem, mask: Ptr | None, scores: Ptr, count: Scalar, state: Ptr, shape: Shape
) -> None:
    """Turns one head's scores into weights, and brings its state to the new peak."""
    lanes, numbers = current_target().lanes, state + shape.value_size
    highest = Var(Vec.full(-math.inf))
    for strip in strips(count):
        score = scores.load(whole := Strip.whole(strip.offset, lanes))
        score = problem.cap(score) if problem.cap else score
        if mask and problem.bias:
            score = problem.masked(score, problem.bias(mask.load(strip)))
        scores.store(whole, score := strip.masked(score, -math.inf))
        highest.value = maximum(score, highest.value)
    base, factor = rebased(numbers[0], peak := maximum(highest.value.fold(maximum), numbers[0]))
    weight = Var(Vec.full(0))
    with loop(0, count, lanes) as n:
        weights = exp_nonpositive(scores.load(strip := Strip.whole(n, lanes)) - base)
        scores.store(strip, weights)
        weight.value += weights
    for strip in strips(shape.value_size):
        state.store(strip, state.load(strip) * factor)
    numbers[0], numbers[1] = peak, multiply_add(numbers[1], factor, weight.value.sum())


def _add_values(
    problem: Problem, block: tuple[Ptr, Ptr], weights: Ptr, count: Scalar, state: Ptr, shape: Shape
) -> None:
    """Meanwhile it fetches the next block's keys."""
    target, (keys, values) = current_target(), block
    fitting = (n for n in (8, 4, 2) if (n + 1) * shape.heads < target.registers)
    wide = min(next(fitting) * target.lanes, round_up(shape.value_size, target.lanes))
    for strip in strips(shape.value_size, wide):
        totals = [
            [Var(Vec.full(0)) for _ in range(0, wide, target.lanes)] for _ in range(shape.heads)
        ]
        with loop(count) as n:
            _prefetch_row(keys + ((n + _BLOCK) * problem.key.strides[2] + strip.offset), wide)
            row = (values + n * problem.value.strides[2]).load(strip).to(FLOAT32)
            factors = [weights[head * _BLOCK + n] for head in range(shape.heads)]
            for v, part in enumerate(row.parts(target.lanes)):
                for own, factor in zip(totals, factors, strict=True):
                    own[v].value = multiply_add(part, factor, own[v].value)
        for head, own in enumerate(totals):
            sums = state + head * shape.pitch
            sums.store(strip, sums.load(strip) + concat([total.value for total in own]))


def merge_parts(problem: Problem, states: Ptr, parts: Scalar, units: Span, *, shape: Shape) -> None:
    factors, step = Ptr.on_stack(FLOAT32, _ENOUGH_UNITS), shape.heads * shape.pitch
    with loop(units) as unit, loop(shape.heads) as head:
        places = _places(problem, unit, shape.heads)[1]
        batch, first_head, position = places[0]
        dst = problem.dst.row(batch, minimum(first_head + head, places[-1][1]), position)
        sums = states + (unit * parts * step + head * shape.pitch)
        numbers, peak = sums + shape.value_size, Var(Vec.full(-math.inf, FLOAT32, 1))
        with loop(parts) as n:
            peak.value = maximum(numbers[n * step], peak.value)
        weight = Var(Vec.full(0, FLOAT32, 1))
        with loop(parts) as n:
            factors[n] = rebased(numbers[n * step], peak.value)[1]
            weight.value = multiply_add(numbers[n * step + 1], factors[n], weight.value)
        for strip in strips(shape.value_size):
            total = Var(Vec.full(0))
            with loop(parts) as n:
                total.value = multiply_add((sums + n * step).load(strip), factors[n], total.value)
            dst.store(strip, problem.average(total.value, weight.value).to(dst.dtype))
