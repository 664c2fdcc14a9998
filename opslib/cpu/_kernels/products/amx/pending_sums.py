"""Sums that have left the matrix tiles, and wait in scratch for their epilogue."""

from opslib._core.arrays import ceil_div
from opslib.cpu._codegen import Index, Ptr, Scalar, Strip, Var, Vec, amx, cases, loop, minimum
from opslib.cpu._kernels.common.epilogue import Finish, Piece
from ..cuts import filter_counts, filter_strips
from ..gemm.panel import Panel
from ..gemm.tiling import Tiling


class PendingSums:
    """The sums of two runs of pixels, with the addresses and biases that their epilogue needs.

    Those are copied, since the sums may not be finished until the next panel has begun.
    """

    def __init__(
        self, tiling: Tiling, spilled: Ptr, dst: Ptr, pitch: int, finish: Finish, has_terms: bool
    ) -> None:
        self.tiling, self.spilled, self.pitch, self.finish = tiling, spilled, pitch, finish
        self.pixel_terms = self.spill_place(2, 0, 0) if has_terms else None
        self.tensors = dst, *finish.operands
        self.addresses = [Var(0) for _ in self.tensors]
        self.pixels, self.filters = (Var(0), Var(0)), Var(0)
        halves = ceil_div(tiling.panels.width, amx.WORDS)
        self.initial_sums = [Var(Vec.full(0, spilled.dtype)) for _ in range(halves)]
        self.next_row = Var(tiling.tile_height)

    def spill_place(self, run: int, row: Index, half: int) -> Ptr:
        height, width = self.tiling.tile_height, self.tiling.panels.width
        return self.spilled + ((run * height + row) * width + half * amx.WORDS)

    def restart(self, panel: Panel, pixels: list[Scalar]) -> None:
        """Takes on newly spilled sums. ``pixels`` are the first pixels of their two runs."""
        height, tensors = self.tiling.tile_height, (panel.out, *panel.finish.operands)
        for run, pixel in enumerate(pixels):
            self.pixels[run].value = pixel
            if self.pixel_terms and panel.pixel_terms:
                terms = panel.pixel_terms.load(Strip(pixel, height, amx.ROWS))
                self.pixel_terms.store(Strip(run * height, height, amx.ROWS), terms)
        for address, tensor in zip(self.addresses, tensors, strict=True):
            address.value = tensor.address
        for own, start in zip(self.initial_sums, panel.initial_sums(), strict=False):
            own.value = start
        self.filters.value, self.next_row.value = panel.filters, 0

    def finish_rows(self, rows: int = amx.ROWS) -> None:
        """Applies the epilogue to up to ``rows`` more pixels of each run, and stores them."""
        panels, height, begin = self.tiling.panels, self.tiling.tile_height, self.next_row.value
        self.next_row.value = end = minimum(begin + rows, height)
        for count in cases(self.filters.value, filter_counts(panels.width, panels.filters)):
            strips = filter_strips(count)
            at_once = min(2 // len(strips), height)
            with loop(begin, end, at_once) as start:
                first = minimum(start, height - at_once) if at_once > 1 else start
                self._store([first + n for n in range(at_once)], strips)

    def _store(self, rows: list[Scalar], strips: list[Strip]) -> None:
        pieces = []
        for run, row in ((run, row) for run in range(2) for row in rows):
            pixel = self.pixels[run].value + row
            for half, strip in enumerate(strips):
                total = self.spill_place(run, row, half).load(Strip.whole(0, amx.WORDS))
                total += self.initial_sums[half].value
                if self.pixel_terms:
                    total += self.pixel_terms[run * self.tiling.tile_height + row]
                pieces.append(Piece(pixel, strip, total))
        pairs = zip(self.addresses, self.tensors, strict=True)
        out, *operands = (Ptr.at(address.value, tensor.dtype) for address, tensor in pairs)
        self.finish._replace(operands=tuple(operands)).store(pieces, out, self.pitch)
