"""How filters are cut into panels, and pixels into blocks that threads can share."""

import math
from typing import NamedTuple

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, size_max, size_min
from opslib._lowering.ir.strides import LoopAxis
from opslib._lowering.ir.tasks.products import Product
from opslib.cpu._codegen import Scalar, Strip, current_target, where
from ..common.coordinates import open_ended

# Fetching its weights costs a unit of work as much as this many more pixels would.
PIXELS_LOST_A_UNIT = 4
# Cores seldom keep pace with one another, so the last to finish is late by a part of its unit.
_ROUNDS_OF_STRAGGLING = 0.5
# With this many units for each thread, an odd one hardly matters.
_MANY_UNITS = 8


class Panels(NamedTuple):
    """Packed weights: for each panel, a row of ``width`` 32-bit words for each step of the sum.

    The sum runs over ``segments`` runs of ``run`` elements, each contiguous in the source and
    filled up with zero weights to a multiple of ``grain`` words. With ``offset_row``, a first row
    holds the part of each sum that the source's zero point accounts for.
    """

    groups: int
    filters: int  # of one group
    width: int
    segments: int
    run: int
    word: int
    offset_row: bool
    grain: int = 1
    # A low tile needs more sums than one panel gives, so it takes this many packed ones together.
    abreast: int = 1
    # For Arm's mmla, every two rows are interleaved, so that a filter has two words together.
    in_pairs: bool = False

    @property
    def packed(self) -> "Panels":
        return self._replace(width=self.width // self.abreast, abreast=1)

    def column(self, first_filter: int, words_each: int = 1) -> int:
        """The words from a panel's start to those of one of its filters."""
        number, rest = divmod(first_filter, self.packed.width)
        return number * self.packed.size + rest * words_each

    @property
    def per_group(self) -> int:
        return ceil_div(self.filters, self.width)

    @property
    def total(self) -> int:
        return self.groups * self.per_group

    @property
    def run_words(self) -> int:
        return round_up(ceil_div(self.run, self.word), self.grain)

    @property
    def words(self) -> int:
        return self.segments * self.run_words

    @property
    def size(self) -> int:
        return (self.words + self.offset_row) * self.width

    @property
    def nbytes(self) -> int:
        return 4 * self.size * self.total


class Cut(NamedTuple):
    """``size`` outputs in nearly equal ``parts``, which start at multiples of ``grain``."""

    size: int
    parts: int
    grain: int = 1
    # If the size varies: that of a typical part, and the most that any part has.
    estimates: tuple[int, int] | None = None

    @staticmethod
    def varying(size: int, wanted: int, grain: int, threads: int, others: int) -> "Cut":
        """As `of` and `shared`. A size below ``grain`` is one part."""
        even = threads // math.gcd(threads, others) if others < _MANY_UNITS * threads else 1
        parts = size_max(1, size_min(round_up(ceil_div(size, wanted), even), size // grain))
        most = min(largest(size), round_up(wanted, grain) + grain - 1)
        return Cut(size, parts, grain, (min(wanted, most), most))

    @staticmethod
    def of(size: int, wanted: int, grain: int = 1) -> "Cut":
        return Cut(size, max(1, min(ceil_div(size, wanted), size // grain)), grain)

    @property
    def smallest(self) -> int:
        if self.estimates:
            return self.estimates[0]
        return self.size if self.parts == 1 else self.size // self.grain // self.parts * self.grain

    @property
    def largest(self) -> int:
        if self.estimates:
            return self.estimates[1]
        return max(size for size, count in self.sizes if count)

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each size of part, with how many have it."""
        grains, rest = divmod(self.size, self.grain)
        each, larger = divmod(grains, self.parts)
        plain = each * self.grain
        return [(plain + self.grain, larger), (plain, self.parts - larger - 1), (plain + rest, 1)]

    def shared(
        self, threads: int, others: int, *, width: int, tile: int, lost: int = PIXELS_LOST_A_UNIT
    ) -> "Cut":
        """A finer cut, if that lets the last thread finish sooner.

        An output is ``width`` pixels, which are computed ``tile`` at a time. Each part makes
        ``others`` units of work, and each unit has an overhead of ``lost`` pixels.
        """

        def pixels(size: int) -> int:
            return round_up(size * width, tile) + lost

        def time(cut: Cut) -> float:
            # Threads take over each other's units, so only the last round waits for the largest.
            mean = sum(count * pixels(size) for size, count in cut.sizes) / cut.parts
            rounds = ceil_div(cut.parts * others, threads) + (threads > 1) * _ROUNDS_OF_STRAGGLING
            return (rounds - 1) * mean + pixels(cut.largest)

        most = min(self.parts + 2 * threads, self.size // self.grain)
        finer = (self._replace(parts=parts) for parts in range(self.parts + 1, most + 1))
        return min([self, *(cut for cut in finer if cut.smallest * width >= tile)], key=time)

    def bounds(self, part: Scalar) -> tuple[Scalar, Scalar]:
        """A part's first output, and its size. The last part also takes what fills no grain."""
        grains = self.size // self.grain
        start, stop = (
            (n * grains + (self.parts - 1)) // self.parts * self.grain for n in (part, part + 1)
        )
        return start, where(part.eq(self.parts - 1), self.size, stop) - start


def filter_counts(width: int, filters: int) -> tuple[int, int]:
    """The number of filters in the first panel, and in the last."""
    return min(width, filters), filters % width or width


def filter_strips(count: int) -> list[Strip]:
    lanes = current_target().lanes
    return [Strip(n, min(lanes, count - n), lanes) for n in range(0, count, lanes)]


def batch_of(task: Product) -> tuple[LoopAxis, ...]:
    return open_ended([LoopAxis(x.size, (x.src_stride, x.weights_stride)) for x in task.batch])
