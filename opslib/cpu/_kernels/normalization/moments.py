"""The mean and the squared deviations of a row, or of each of some columns side by side."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from opslib._core.arguments import FLOAT32_MAX
from opslib._core.arrays import CACHE_LINE
from opslib._core.tensor_info import BOOL, FLOAT32, FLOAT64, kind_of
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Strip,
    Var,
    Vec,
    VectorFormula,
    loop,
    minimum,
    multiply_add,
    strips,
    when,
)
from opslib.cpu._codegen.values import scalar

# Each lane adds this many terms in float32 before they join a float64 total, so nothing drifts.
_TERMS_A_BLOCK = 32
# Squares that average less than this may have underflowed.
_LEAST_MEAN_SQUARE = 2.0**-100
# Taking the mean's share out of a sum of squares may cancel this much of it.
_MOST_CANCELLED = 0.8
_FURTHEST_PREFETCH = 1024


class Row(NamedTuple):
    """A line of ``length`` contiguous elements, which is spread over all the lanes."""

    length: int
    lanes: int

    @property
    def block(self) -> int:
        return _TERMS_A_BLOCK * self.lanes

    @property
    def head(self) -> Strip:
        """The first element of each line. Results have the same lanes."""
        return Strip.whole(0, 1)

    @property
    def ahead(self) -> Index:
        """How far on the elements are that will be needed next."""
        return minimum(self.length, _FURTHEST_PREFETCH)

    def sweep(self, first: Index, length: int) -> Iterator[Strip]:
        for strip in strips(length, self.lanes):
            yield strip._replace(offset=strip.offset + first)


class Columns(NamedTuple):
    """``width`` neighbouring lines, one a lane, whose ``length`` elements are ``stride`` apart."""

    length: int
    lanes: int
    width: int
    stride: int

    @property
    def block(self) -> int:
        return _TERMS_A_BLOCK

    @property
    def head(self) -> Strip:
        return Strip(0, self.width, self.lanes)

    @property
    def ahead(self) -> int:
        return self.lanes

    def sweep(self, first: Index, length: int) -> Iterator[Strip]:
        with loop(length) as row:
            yield self.head._replace(offset=(row + first) * self.stride)


Line = Row | Columns


class Moments(NamedTuple):
    """The mean and the squared deviations are float64."""

    mean: Vec
    squares: Vec
    # Whether some line needed float64 sums. If none did, no line's values are huge or tiny.
    is_unusual: Scalar


def as_real(count: Index) -> Scalar:
    return scalar(count, FLOAT64).to(FLOAT64)


def moments(x: Ptr, load: VectorFormula, line: Line, *, center: bool) -> Moments:
    """Plain float32 sums are tried first, and are accurate for most data."""
    total, squares = _plain_sums(x, load, line)
    is_exact = kind_of(x.dtype) != "f"
    length = as_real(line.length)
    is_sound = (squares > length * _LEAST_MEAN_SQUARE) & (squares < FLOAT32_MAX)
    mean = Var(Vec.full(0, FLOAT64, total.lanes))
    if center:
        mean.value = total * (1 / length)
        is_sound &= total * mean.value < squares * _MOST_CANCELLED
        squares -= total * mean.value
    elif is_exact:
        return Moments(mean.value, squares, Vec.full(False, BOOL, 1))

    deviations = Var(squares)
    is_unusual = line.head.masked(~is_sound, False).any()
    with when(is_unusual, rarely=True):
        # The first element is itself one of the deviations, so measuring from it instead of from
        # the mean loses far fewer digits to cancellation than float64 can spare.
        pivot = load(x.load(line.head)).to(FLOAT64) if center else mean.value
        total, squares = _wide_sums(x, load, line, pivot)
        if center:
            mean.value = pivot + total / length
            squares -= total * total / length
        deviations.value = squares
    return Moments(mean.value, deviations.value, is_unusual)


def _gathered(sums: Vec, line: Line) -> Vec:
    return sums.sum() if isinstance(line, Row) else sums


def _sums(terms: Callable[[Strip], Vec], sweep: Iterator[Strip], zero: Vec) -> tuple[Vec, Vec]:
    total, squares = Var(zero), Var(zero)
    for strip in sweep:
        values = strip.masked(terms(strip), 0)
        total.value += values
        squares.value = multiply_add(values, values, squares.value)
    return total.value, squares.value


def _plain_sums(x: Ptr, load: VectorFormula, line: Line) -> tuple[Vec, Vec]:
    def terms(strip: Strip) -> Vec:
        for offset in range(0, strip.most, CACHE_LINE // x.dtype.itemsize):
            (x + strip.offset + (line.ahead + offset)).prefetch(level=2)
        return load(x.load(strip))

    # Squares of bytes add up exactly in a lane, but need float64 for that across lanes.
    across = FLOAT32 if kind_of(x.dtype) == "f" else FLOAT64
    total, squares = (Var(Vec.full(0, FLOAT64, line.head.lanes)) for _ in range(2))
    for block in strips(line.length, line.block):
        sums = _sums(terms, line.sweep(block.offset, block.length), Vec.full(0, lanes=line.lanes))
        for whole, part in zip((total, squares), sums, strict=True):
            whole.value += _gathered(part.to(across), line).to(FLOAT64)
    return total.value, squares.value


def _wide_sums(x: Ptr, load: VectorFormula, line: Line, pivot: Vec) -> tuple[Vec, Vec]:
    total, squares = _sums(
        lambda strip: load(x.load(strip)).to(FLOAT64) - pivot,
        line.sweep(0, line.length),
        Vec.full(0, FLOAT64, line.lanes),
    )
    return _gathered(total, line), _gathered(squares, line)
