"""The check that Winograd is accurate for a float patch, and plain convolution where it is not.

A patch fails if its largest element, its *peak*, dwarfs all the cells of some output's window.
Elements count times their channel's *gain*. `_lowering.rules.products.winograd` explains why.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from opslib._core.tensor_info import FLOAT32, INT32, INT64
from opslib._lowering.rules.products.winograd import MAX_PEAK
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Strip,
    Var,
    Vec,
    VectorFormula,
    loop,
    maximum,
    minimum,
    multiply_add,
    strips,
    when,
    where,
)
from opslib.cpu._kernels.common.folds import combine_all, fold_each
from .patches import Patches


class Source(NamedTuple):
    """The images, a cell of padding, and the conversion to the type that is multiplied."""

    images: Ptr
    zeros: Ptr
    convert: VectorFormula

    def addresses(self, patch: Scalar, patches: Patches) -> Ptr:
        """The addresses of the patch's input cells, row after row. Padding points to `zeros`."""
        rows, columns, reach = patches.rows, patches.columns, patches.reach
        image, top, left = patches.corner(patch)
        addresses = Ptr.on_stack(INT64, reach * reach)
        with loop(reach) as row:
            y = top + row - rows.before
            for n in range(reach):
                x = left + (n - columns.before)
                steps = patches.src_steps
                cell = self.images + (image * steps[0] + y * steps[1] + x * steps[2])
                inside = (y >= 0) & (y < rows.size) & (x >= 0) & (x < columns.size)
                addresses[row * reach + n] = where(inside, cell.address, self.zeros.address)
        return addresses

    def load(self, address: Scalar, strip: Strip) -> Vec:
        return self.convert(Ptr.at(address, self.images.dtype).load(strip))


class Peak:
    """Tracks a patch's peak. Magnitudes are compared as integers, which makes NaN the largest."""

    def __init__(self) -> None:
        self._of_strip, self._of_patch = (Var(Vec.full(0, INT32)) for _ in range(2))

    def meet(self, cells: Sequence[Vec]) -> None:
        magnitudes = [cell.bits_as(INT32) & 0x7FFFFFFF for cell in cells]
        self._of_strip.value = maximum(self._of_strip.value, combine_all(maximum, magnitudes))

    def end_strip(self, gains: Vec) -> None:
        weighted = abs(self._of_strip.value.bits_as(FLOAT32) * gains).bits_as(INT32)
        self._of_patch.value, self._of_strip.value = maximum(self._of_patch.value, weighted), 0

    @property
    def value(self) -> Scalar:
        return self._of_patch.value.fold(maximum).bits_as(FLOAT32)


class Guard(NamedTuple):
    """Each channel's gain, how far a peak may exceed a window, and which patches have failed."""

    gains: Ptr
    allowance: Ptr | None
    failures: Ptr

    def moved(self, patches: Index) -> "Guard":
        return self._replace(failures=self.failures + patches)


def fails_guard(
    source: Source, addresses: Ptr, guard: Guard, peak: Scalar, patch: Scalar, patches: Patches
) -> Scalar:
    gains, allowance, _ = guard
    if allowance is None:
        return ~(peak <= MAX_PEAK)
    rows, columns, side, reach = patches.rows, patches.columns, patches.side, patches.reach
    _, top, left = patches.corner(patch)
    least_weight = peak * patches.channels / allowance[0]

    def weights_of(cells: Sequence[Index]) -> Vec:
        """The weight of each cell: the sum of its elements' magnitudes times their gains."""
        totals = [Var(Vec.full(0)) for _ in cells]
        starts = [addresses[cell] for cell in cells]
        for strip in strips(patches.channels):
            for total, start in zip(totals, starts, strict=True):
                magnitudes = abs(source.load(start, strip))
                total.value = multiply_add(magnitudes, gains.load(strip), total.value)
        return fold_each([total.value for total in totals], "sum")

    # Every window holds one of the middle cells, or the nearest real cell if that one is padding.
    # Those few cells nearly always settle the question.
    middles = (
        [_clamped(_clamped(start + n, axis.size) - start, reach) for n in (2, 3)]
        for axis, start in ((rows, top - rows.before), (columns, left - columns.before))
    )
    lightest = Var(weights_of([y * reach + x for y, x in product(*middles)]).fold(minimum))
    with when(lightest.value < least_weight, rarely=True):
        weights = Ptr.on_stack(FLOAT32, reach * reach)
        with loop(reach * reach) as cell:
            weights[cell] = weights_of([cell])
        lightest.value = least_weight
        with loop(minimum(rows.outputs - top, side)) as y:
            with loop(minimum(columns.outputs - left, side)) as x:
                window = (weights[(y + u) * reach + x + v] for u, v in product(range(3), repeat=2))
                lightest.value = minimum(lightest.value, reduce(maximum, window))
    return ~((peak <= MAX_PEAK) & (lightest.value >= least_weight))


def _clamped(position: Scalar, size: int) -> Scalar:
    return maximum(minimum(position, size - 1), 0)


class Fallback(NamedTuple):
    """``taps`` are the weights before their transform, as (panels, taps, channels, filters)."""

    source: Source
    taps: Ptr
    failures: Ptr

    def moved(self, patches: Index, weights: Index) -> "Fallback":
        return Fallback(self.source, self.taps + weights, self.failures + patches)

    def convolve(
        self, outputs: Ptr, strip: Strip, bias: Vec | None, patch: Scalar, patches: Patches
    ) -> None:
        """Stores a vector for each of the patch's outputs. Two rows of sums hide the latency."""
        side, reach, lanes = patches.side, patches.reach, patches.lanes
        addresses, places = self.source.addresses(patch, patches), [*product(range(2), range(side))]
        with loop(0, side, 2) as top:
            sums = [Var(Vec.full(0) if bias is None else bias) for _ in places]
            with loop(9) as tap:
                corner = addresses + ((top + tap // 3) * reach + tap % 3)
                cells = [corner[y * reach + x] for y, x in places]
                with loop(patches.channels) as channel:
                    row = self.taps + (tap * patches.channels + channel) * patches.panel_width
                    weights = row.load(Strip.whole(strip.offset, lanes))
                    for total, cell in zip(sums, cells, strict=True):
                        element = self.source.load(cell, Strip.whole(channel, 1))
                        total.value = multiply_add(weights, element, total.value)
            for n, total in enumerate(sums):
                outputs.store(Strip.nth(top * side + n, lanes), total.value)
