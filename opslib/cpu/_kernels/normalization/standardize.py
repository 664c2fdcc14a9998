"""Normalizing by mean and variance, of each line (a row or a column) or of groups of lines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOAT32, FLOAT64, TensorInfo
from opslib._lowering.ir.tasks.normalization import UNIT, GroupStatistics, Spacing, Standardization
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Var,
    Vec,
    VectorFormula,
    loop,
    multiply_add,
    strips,
    when,
)
from opslib.cpu._plan import CpuPlan, MayVary, Scratch, Units, kernel_for
from ..common.coordinates import coordinates, lanes_for, part_sizes
from .moments import Columns, Line, Moments, Row, as_real, moments

# Lines are cut by their shape alone, so that results do not depend on the thread count.
_PART_OF_A_ROW = 8192
_PART_OF_A_COLUMN = 128

# A scale and a bias.
Weights = Sequence[Ptr | None]


class Walk(NamedTuple):
    """A unit is a part, up to ``share`` long, of one row or of a strip of columns."""

    length: int
    inner: int
    share: int
    lanes: int

    @staticmethod
    def over(src: Tensor, share: int, target: Target) -> "Walk":
        _, length, inner = src.shape
        if inner != 1:
            return Walk(length, inner, share, lanes_for(inner, 2 * target.lanes))
        most = largest(length)
        registers = 4 if most >= 16 * target.lanes else 2 if most >= 4 * target.lanes else 1
        return Walk(length, inner, share, lanes_for(length, registers * target.lanes))

    @property
    def parts(self) -> int:
        return 1 if self.length == self.share else ceil_div(self.length, self.share)

    def units(self, src: Tensor, target: Target, cycles_a_vector: float) -> Units:
        total = src.shape[0] * self.parts * ceil_div(self.inner, self.lanes)
        vectors = src.info.size / min(self.lanes, target.lanes)
        return Units(total, vectors * cycles_a_vector + 40 * total)

    def lines(self, units: Span) -> Iterator[tuple[Scalar, Scalar, Line]]:
        """Gives each line's number in (outer, parts, inner), its offset and its form."""
        length, inner, share, lanes = self
        with loop(units) as unit:
            plane, part, strip = coordinates(unit, (0, self.parts, ceil_div(inner, lanes)))
            number = (plane * self.parts + part) * inner + strip * lanes
            start = (plane * length + part * share) * inner + strip * lanes
            for terms in part_sizes(part, length, share):
                if inner == 1:
                    yield number, start, Row(terms, lanes)
                    continue
                for width in part_sizes(strip, inner, lanes):
                    yield number, start, Columns(terms, lanes, width, inner)


@kernel_for(Standardization)
def plan_standardization(plan: CpuPlan, task: Standardization) -> None:
    walk = Walk.over(task.dst, task.dst.shape[1], plan.target)
    load, center, factor = task.statistics
    period, runs = task.weights_shape
    tensors = task.dst, task.kept or task.dst, *task.sources
    is_plain = all(x.shape == task.dst.shape and not x.strides for x in tensors)
    plan.step(
        "standardize rows" if walk.inner == 1 else "standardize across rows",
        standardize,
        sources=task.sources,
        scale=task.scale,
        bias=task.bias,
        dst=Written(task.dst),
        kept=task.kept and Written(task.kept),
        row=Scratch(walk.length, load.inputs[0]) if task.combine and not task.kept else None,
        combine=task.combine,
        load=load,
        factor_of=factor,
        unit_of=UNIT,
        finish=task.finish,
        units=walk.units(task.dst, plan.target, 2 + len(task.sources)),
        walk=MayVary(walk),
        spacings=None if is_plain else MayVary(tuple(Spacing.of(x, task.dst) for x in tensors)),
        center=center,
        period=period,
        runs=MayVary(runs),
    )


def _split(mean: Vec, gain: Vec, unit: Vec | None) -> tuple[Vec, Vec, Vec]:
    """The mean and the gain as float32, and the shift that makes up for rounding the mean.

    ``unit`` is a factor that the elements will be multiplied by first, to stay in float32's range.
    """
    if unit is not None:
        mean, gain = mean * unit.to(FLOAT64), gain / unit.to(FLOAT64)
    rounded, gain = mean.to(FLOAT32), gain.to(FLOAT32)
    return rounded, gain, (rounded.to(FLOAT64) - mean).to(FLOAT32) * gain


def _moved(weights: Weights, offset: Scalar) -> Weights:
    return [None if tensor is None else tensor + offset for tensor in weights]


def _loaded(weights: Weights, strip: Strip) -> list[Vec | None]:
    return [None if tensor is None else tensor.load(strip) for tensor in weights]


def _weighted(x: Vec, scale: Vec | None, bias: Vec | None) -> Vec:
    if scale is None:
        return x if bias is None else x + bias
    return x * scale if bias is None else multiply_add(x, scale, bias)


def _start_of(number: Scalar, spacing: Spacing) -> Scalar:
    return (number if spacing.period is None else number % spacing.period) * spacing.pitch


def _combine_into(
    dst: Ptr, combine: VectorFormula, sources: Sequence[Ptr], singles: Sequence[bool], line: Line
) -> None:
    for strip in line.sweep(0, line.length):
        pairs = zip(sources, singles, strict=True)
        values = [x.load(Strip.whole(0, 1) if is_single else strip) for x, is_single in pairs]
        dst.store(strip, combine(*values).broadcast(strip.lanes))


def standardize(
    sources: tuple[Ptr, ...],
    scale: Ptr | None,
    bias: Ptr | None,
    dst: Ptr,
    kept: Ptr | None,
    row: Ptr | None,
    combine: VectorFormula | None,
    load: VectorFormula,
    factor_of: VectorFormula,
    unit_of: VectorFormula,
    finish: VectorFormula,
    units: Span,
    *,
    walk: Walk,
    spacings: tuple[Spacing, ...] | None,
    center: bool,
    period: int,
    runs: int,
) -> None:
    """Measures a line, then scales it while it is still cached. An output may be a source.

    Combined sources are measured and scaled from ``kept``, or else from the scratch ``row``.
    """

    def write(number: Scalar, x: Ptr, y: Ptr, line: Line, found: Moments, is_scaled: bool) -> None:
        factor = factor_of(found.squares)
        unit = unit_of(found.mean, factor) if is_scaled else None
        mean, gain, shift = _split(found.mean, factor, unit)
        weights = _moved((scale, bias), number % period * runs)
        for strip, values in _with_weights(line, weights, runs):
            element = load(x.load(strip))
            element = element if unit is None else element * unit
            result = multiply_add(element - mean, gain, shift) if center else element * gain
            y.store(strip, finish(_weighted(result, *values)))

    tensors = dst, dst if kept is None else kept, *sources
    singles = [x.is_single for x in spacings[2:]] if spacings else [False] * len(sources)
    for number, start, line in walk.lines(units):
        starts = [_start_of(number, x) for x in spacings] if spacings else [start] * len(tensors)
        y, kept_line, *terms = (tensor + at for tensor, at in zip(tensors, starts, strict=True))
        if combine is None:
            (x,) = terms
        else:
            x = kept_line if row is None else row
            _combine_into(x, combine, terms, singles, line)
        found = moments(x, load, line, center=center)
        if x.dtype != FLOAT32:
            write(number, x, y, line, found, is_scaled=False)
            continue
        with when(~found.is_unusual):
            write(number, x, y, line, found, is_scaled=False)
        with when(found.is_unusual, rarely=True):
            write(number, x, y, line, found, is_scaled=True)


def _with_weights(
    line: Line, weights: Weights, runs: int
) -> Iterator[tuple[Strip, list[Vec | None]]]:
    if runs == line.length or weights == [None, None]:
        for strip in line.sweep(0, line.length):
            yield strip, _loaded(weights, strip)
        return
    length = line.length // runs
    with loop(runs) as run:
        values = _loaded(weights, Strip.whole(run, 1))
        for strip in Row(length, lanes_for(length, line.lanes)).sweep(run * length, length):
            yield strip, values


@kernel_for(GroupStatistics)
def plan_group_statistics(plan: CpuPlan, task: GroupStatistics) -> None:
    outer, length, inner = task.src.shape
    walk = Walk.over(task.src, _PART_OF_A_ROW if inner == 1 else _PART_OF_A_COLUMN, plan.target)
    partials = tuple(temporary(TensorInfo((outer, walk.parts, inner), FLOAT64)) for _ in range(3))
    load, center, factor = task.statistics
    assert center
    plan.step(
        "moments",
        measure_parts,
        src=task.src,
        partials=tuple(map(Written, partials)),
        load=load,
        units=walk.units(task.src, plan.target, 2),
        walk=MayVary(walk),
    )
    groups = outer * inner // task.width
    plan.step(
        "moments of groups",
        merge_parts,
        partials=partials,
        scale=task.scale,
        bias=task.bias,
        coefficients=tuple(map(Written, task.dst)),
        factor_of=factor,
        unit_of=UNIT,
        units=Units(groups, 40 * groups + partials[0].info.size),
        channels=task.channels,
        width=task.width,
        parts=MayVary(walk.parts),
        length=MayVary(length),
        lanes=lanes_for(task.width * (walk.parts if inner == 1 else 1), plan.target.lanes),
        is_planar=inner == 1,
    )


def measure_parts(
    src: Ptr, partials: tuple[Ptr, ...], load: VectorFormula, units: Span, *, walk: Walk
) -> None:
    """The partial results are each part's length, mean and squared deviations."""
    for number, start, line in walk.lines(units):
        count = as_real(line.length)
        results = count, *moments(src + start, load, line, center=True)[:2]
        for tensor, result in zip(partials, results, strict=True):
            (tensor + number).store(line.head, result)


def merge_parts(
    partials: tuple[Ptr, ...],
    scale: Ptr | None,
    bias: Ptr | None,
    coefficients: tuple[Ptr, ...],
    factor_of: VectorFormula,
    unit_of: VectorFormula,
    units: Span,
    *,
    channels: int,
    width: int,
    parts: int,
    length: int,
    lanes: int,
    is_planar: bool,
) -> None:
    """A unit is one group of one image. Its parts' means are measured from the first of them."""
    rows, neighbours = (1, width * parts) if is_planar else (parts, width)
    with loop(units) as unit:
        image, group = coordinates(unit, (0, channels // width))
        start = image * (parts * channels) + group * neighbours
        counts, means, deviations = (tensor + start for tensor in partials)
        pivot = means[0]
        totals, squares = (Var(Vec.full(0, FLOAT64, lanes)) for _ in range(2))
        with loop(rows) as row:
            for strip in Row(neighbours, lanes).sweep(row * channels, neighbours):
                distance = means.load(strip) - pivot
                total = counts.load(strip) * distance
                totals.value += total
                squares.value += multiply_add(total, distance, deviations.load(strip))
        total = totals.value.sum()
        offset = total / as_real(width * length)
        factor = factor_of(squares.value.sum() - total * offset)

        for strip in strips(width, lanes_for(width, lanes)):
            weight, added = _loaded(_moved((scale, bias), group * width), strip)
            gain = factor.broadcast(strip.lanes) if weight is None else factor * weight.to(FLOAT64)
            power = unit_of(pivot + offset, gain)
            mean, gain, shift = _split(pivot + offset, gain, power)
            results = power, -mean, gain, _weighted(shift, None, added)
            for tensor, result in zip(coefficients, results, strict=True):
                (tensor + unit * width).store(strip, result)
