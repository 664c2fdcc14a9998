"""Each element together with the sum of the squares near it."""

from collections.abc import Callable

from ..._lowering.formula import cost
from ..._lowering.line_tasks import Response
from ..._lowering.plan import Written
from ..._tensor_info import FLOAT32
from .._step import CpuPlan, Scratch, Units
from ..codegen import (
    Index,
    Ptr,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    loop,
    maximum,
    minimum,
    strips,
)
from ._folds import combine_all
from ._indexing import coordinates

_MOST_UNROLLED_TAPS = 16


def plan_response(plan: CpuPlan, task: Response) -> None:
    outer, length, inner = task.src.shape
    lanes, reach = 2 * plan.target.lanes, task.before + task.after
    cycles = task.src.info.size / plan.target.lanes * (cost(task.finish.code) + reach + 8)
    arguments = task.src, Written(task.dst), task.finish
    shape = {"length": length, "inner": inner, "before": task.before, "after": task.after}
    if inner < plan.target.lanes:
        lanes = min(lanes, 1 << (length * inner - 1).bit_length())
        squares = Scratch((length + reach) * inner + lanes, FLOAT32)
        units = Units(outer, cycles)
        plan.step("response", respond_in_planes, *arguments, squares, units, lanes=lanes, **shape)
    else:
        units = Units(outer * length, cycles)
        plan.step("response across rows", respond_in_rows, *arguments, units, lanes=lanes, **shape)


def _sum_of(term: Callable[[Index], Vec], begin: Index, end: Index, lanes: int) -> Vec:
    if isinstance(begin, int) and isinstance(end, int) and end - begin <= _MOST_UNROLLED_TAPS:
        return combine_all(Vec.__add__, [term(tap) for tap in range(begin, end)])
    total = Var(Vec.full(0, FLOAT32, lanes))
    with loop(begin, end) as tap:
        total.value += term(tap)
    return total.value


def _square(x: Ptr, strip: Strip) -> Vec:
    values = x.load(strip).to(FLOAT32)
    return values * values


def respond_in_planes(
    src: Ptr,
    dst: Ptr,
    finish: VectorFormula,
    squares: Ptr,
    planes: Span,
    *,
    length: int,
    inner: int,
    before: int,
    after: int,
    lanes: int,
) -> None:
    """For a small inner size. A plane is one run of vectors, whose squares lie between zeros."""
    size, taps = length * inner, before + 1 + after

    def near(strip: Strip) -> Vec:
        whole = Strip.whole(strip.offset, lanes)
        return _sum_of(lambda tap: (squares + tap * inner).load(whole), 0, taps, lanes)

    for strip in strips(size + (taps - 1) * inner + lanes, lanes):
        squares.store(strip, 0)
    with loop(planes) as plane:
        x, y = src + plane * size, dst + plane * size
        for strip in strips(size, lanes):
            (squares + before * inner).store(Strip.whole(strip.offset, lanes), _square(x, strip))
        for strip in strips(size, lanes):
            y.store(strip, finish(x.load(strip).to(FLOAT32), near(strip)))


def respond_in_rows(
    src: Ptr,
    dst: Ptr,
    finish: VectorFormula,
    rows: Span,
    *,
    length: int,
    inner: int,
    before: int,
    after: int,
    lanes: int,
) -> None:
    """A unit is ``inner`` neighbours, which share the bounds of their windows."""

    def near(x: Ptr, strip: Strip, begin: Index, end: Index) -> Vec:
        return _sum_of(lambda tap: _square(x + tap * inner, strip), begin, end, lanes)

    with loop(rows) as row:
        _, at = coordinates(row, (0, length))
        x, y = src + row * inner, dst + row * inner
        window = maximum(-at, -before), minimum(length - at, after + 1)
        for strip in strips(inner, lanes):
            y.store(strip, finish(x.load(strip).to(FLOAT32), near(x, strip, *window)))
