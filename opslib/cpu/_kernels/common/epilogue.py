"""A product's epilogue: the formula, such as an activation, applied to sums as they are stored."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tasks.products import Extent, Product
from opslib.cpu._codegen import Index, Ptr, Strip, Vec, VectorFormula, concat
from opslib.cpu._plan import Record


class Piece(NamedTuple):
    """The finished sums of a strip of one pixel's filters."""

    pixel: Index
    strip: Strip
    sums: Vec


class Finish(NamedTuple):
    """The epilogue of an output of ``filters`` channels. `moved` shifts its operands' origin."""

    formula: VectorFormula
    operands: tuple[Ptr, ...]
    extents: tuple[Extent, ...]
    filters: int

    @property
    def is_long(self) -> bool:
        return self.formula.is_long

    @property
    def matrices(self) -> list[tuple[Ptr, int]]:
        """The operands that have a row for each pixel, and their pitch."""
        pairs = zip(self.operands, self.extents, strict=True)
        return [(x, self.filters) for x, extent in pairs if extent == "element"]

    def moved(self, pixels: Index, filters: Index) -> "Finish":
        steps = {"single": 0, "filter": filters, "element": pixels * self.filters + filters}
        pairs = zip(self.operands, self.extents, strict=True)
        return self._replace(operands=tuple(x + steps[extent] for x, extent in pairs))

    def pieces_together(self, dst: Ptr) -> int:
        """How many pieces to finish at once. Four narrow to bytes much more cheaply together."""
        return 4 if dst.dtype.itemsize == 1 else 2 if self.is_long else 1

    def store(self, pieces: Sequence[Piece], dst: Ptr, pitch: Index) -> None:
        together = self.pieces_together(dst)
        loaded: dict[tuple[int, int], Vec] = {}

        def operand(n: int, piece: Piece) -> Vec:
            x, extent = self.operands[n], self.extents[n]
            if extent == "element":
                return (x + piece.pixel * self.filters).load(piece.strip)
            key = n, id(piece.strip.offset)
            if key not in loaded:
                loaded[key] = x[0] if extent == "single" else x.load(piece.strip)
            return loaded[key]

        for first in range(0, len(pieces), together):
            group = pieces[first : first + together]
            # Three pieces are as much work as four, and have no quick way to be packed.
            padded = [*group, group[-1]] if len(group) == 3 else group
            values = (
                operand(n, group[0])
                if extent == "single"
                else concat([operand(n, x) for x in padded])
                for n, extent in enumerate(self.extents)
            )
            results, start = self.formula(concat([x.sums for x in padded]), *values), 0
            for pixel, strip in _runs(group):
                (dst + pixel * pitch).store(strip, results.part(start, strip.lanes))
                start += strip.lanes


def finish_of(task: Product | BlockProduct) -> Record:
    """The argument that gives a kernel function the task's `Finish`."""
    (formula, operands), filters = task.epilogue, task.dst.shape[-1]
    make = partial(Finish, extents=task.epilogue.extents(filters), filters=filters)
    return Record(make, formula=formula, operands=operands)


def _runs(pieces: Sequence[Piece]) -> Iterator[tuple[Index, Strip]]:
    """Pieces of the same pixel follow one another in memory, so they are stored as one."""
    for _, run in groupby(pieces, key=lambda piece: id(piece.pixel)):
        first, *rest = run
        strips = [piece.strip for piece in (first, *rest)]
        length, lanes = sum(x.length for x in strips), sum(x.lanes for x in strips)
        yield first.pixel, Strip(first.strip.offset, length, lanes)
