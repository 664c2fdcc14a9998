"""Local response normalization: each element is scaled by the sum of the squares near it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from opslib._core.tensor_info import FLOAT32, FLOAT64, DType
from opslib._lowering.ir.formulas.tracing import cost
from opslib._lowering.ir.tasks.normalization import Response
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    VectorFormula,
    loop,
    maximum,
    minimum,
    strips,
    when,
)
from opslib.cpu._plan import CpuPlan, Scratch, Units, kernel_for
from ..common.coordinates import coordinates, lanes_for
from ..common.folds import combine_all

_MOST_UNROLLED_TAPS = 16

# The range of sums of squares in which float32 is safe. A lower bound of zero is None.
Bounds = tuple[Scalar | None, Scalar]


class _Shape(NamedTuple):
    """Planes of (length, inner). A window runs along the length, ``before`` and ``after``."""

    length: int
    inner: int
    before: int
    after: int

    def window(self, at: Scalar) -> tuple[Index, Index]:
        return maximum(-at, -self.before), minimum(self.length - at, self.after + 1)


@kernel_for(Response)
def plan_response(plan: CpuPlan, task: Response) -> None:
    outer, length, inner = task.src.shape
    lanes, reach = 2 * plan.target.lanes, task.before + task.after
    cycles = task.src.info.size / plan.target.lanes * (cost(task.finish.code) + reach + 8)
    low, high = map(np.float32, task.safe_squares)
    bounds = low if low else None, high
    arguments = {"src": task.src, "dst": Written(task.dst), "bounds": bounds}
    arguments |= {"finish": task.finish, "wide_finish": task.wide_finish}
    step = partial(plan.step, shape=_Shape(length, inner, task.before, task.after), **arguments)
    if inner < plan.target.lanes:
        lanes = lanes_for(length * inner, lanes)
        squares = Scratch((length + reach) * inner + lanes, FLOAT32)
        units = Units(outer, cycles)
        step("response", respond_in_planes, squares=squares, planes=units, lanes=lanes)
    else:
        units = Units(outer * length, cycles)
        step("response across rows", respond_in_rows, rows=units, lanes=lanes)


class _RangeCheck:
    """Watches whether sums of squares stay within the bounds for which float32 is safe."""

    def __init__(self, bounds: Bounds, lanes: int) -> None:
        self.low, self.high = bounds
        self.least, self.most = (Var(Vec.full(x, FLOAT32, lanes)) for x in (math.inf, 0))

    def watch(self, squares: Vec, strip: Strip) -> Vec:
        self.most.value = maximum(squares, self.most.value)
        if self.low is not None:
            self.least.value = minimum(strip.masked(squares, math.inf), self.least.value)
        return squares

    def has_failed(self) -> Scalar:
        outside = self.most.value > self.high
        return (outside if self.low is None else outside | (self.least.value < self.low)).any()


def _sum_of(
    term: Callable[[Index], Vec], begin: Index, end: Index, lanes: int, dtype: DType = FLOAT32
) -> Vec:
    if isinstance(begin, int) and isinstance(end, int) and end - begin <= _MOST_UNROLLED_TAPS:
        return combine_all(Vec.__add__, [term(tap) for tap in range(begin, end)])
    total = Var(Vec.full(0, dtype, lanes))
    with loop(begin, end) as tap:
        total.value += term(tap)
    return total.value


def _square(x: Ptr, strip: Strip, dtype: DType = FLOAT32) -> Vec:
    values = x.load(strip).to(dtype)
    return values * values


def _near(x: Ptr, strip: Strip, window: tuple[Index, Index], inner: int, dtype: DType) -> Vec:
    return _sum_of(lambda tap: _square(x + tap * inner, strip, dtype), *window, strip.lanes, dtype)


def _respond_in_float64(
    x: Ptr, y: Ptr, finish: VectorFormula, window: tuple[Index, Index], inner: int
) -> None:
    """Does one row again. It takes one element at a time, which keeps this rare path short."""
    for strip in strips(inner, 1):
        y.store(strip, finish(x.load(strip).to(FLOAT32), _near(x, strip, window, inner, FLOAT64)))


def respond_in_planes(
    src: Ptr,
    dst: Ptr,
    finish: VectorFormula,
    wide_finish: VectorFormula,
    bounds: Bounds,
    squares: Ptr,
    planes: Span,
    *,
    shape: _Shape,
    lanes: int,
) -> None:
    """For a small inner size. A unit is a plane, whose squares are stored with zero padding."""
    length, inner, before, after = shape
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
        check = _RangeCheck(bounds, lanes)
        for strip in strips(size, lanes):
            y.store(strip, finish(x.load(strip).to(FLOAT32), check.watch(near(strip), strip)))
        with when(check.has_failed(), rarely=True), loop(length) as at:
            window = shape.window(at)
            _respond_in_float64(x + at * inner, y + at * inner, wide_finish, window, inner)


def respond_in_rows(
    src: Ptr,
    dst: Ptr,
    finish: VectorFormula,
    wide_finish: VectorFormula,
    bounds: Bounds,
    rows: Span,
    *,
    shape: _Shape,
    lanes: int,
) -> None:
    """A unit is ``inner`` neighbours, which share the bounds of their windows."""
    length, inner = shape.length, shape.inner
    with loop(rows) as row:
        _, at = coordinates(row, (0, length))
        x, y = src + row * inner, dst + row * inner
        window, check = shape.window(at), _RangeCheck(bounds, lanes)
        for strip in strips(inner, lanes):
            squares = check.watch(_near(x, strip, window, inner, FLOAT32), strip)
            y.store(strip, finish(x.load(strip).to(FLOAT32), squares))
        with when(check.has_failed(), rarely=True):
            _respond_in_float64(x, y, wide_finish, window, inner)
