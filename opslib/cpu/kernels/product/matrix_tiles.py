"""8-bit products on AMX. Two runs of pixels meet two halves of a panel, in four tiles of sums."""

from contextlib import AbstractContextManager

from ...._arrays import CACHE_LINE, ceil_div
from ...codegen import Index, Scalar, Strip, Var, amx, loop, minimum
from .panel import Panel
from .tiling import Tiling

_SUMS, _CELLS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)


def configured(tiling: Tiling) -> AbstractContextManager[None]:
    height, words = tiling.tile_height, tiling.panels.grain
    return amx.configured(
        [(height, amx.WORDS)] * 4 + [(height, words)] * 2 + [(words, amx.WORDS)] * 2
    )


class MatrixPanel(Panel):
    def run(self, high: Scalar, wide: Scalar) -> None:
        """A run is `tile_height` neighbours in one row. The last of a row steps back."""
        height, width = self.tiling.tile_height, self.tiling.panels.width
        per_row = (wide + height - 1) // height
        runs = high * per_row

        def start(run: Scalar) -> tuple[Scalar, Scalar]:
            return run // per_row, minimum(run % per_row * height, wide - height)

        for strip, first in zip(self.strips, self._initial_sums(), strict=True):
            self.partial_sums.store(
                Strip.whole(2 * height * width + strip.offset, strip.lanes), first
            )
        ahead = Var(self.tiling.panels.size * 4)
        with loop(0, runs, 2) as pair:
            self._add_up([start(minimum(pair + n, runs - 1)) for n in range(2)], ahead)
            with loop(minimum(runs - pair, 2)) as n:
                row, column = start(pair + n)
                self._store_parked(n, row * self.tiling.columns.outputs + column)

    def _add_up(self, starts: list[tuple[Scalar, Scalar]], ahead: Var) -> None:
        tiling, panels, halves = self.tiling, self.tiling.panels, range(len(self.strips))
        row_bytes, (down, across) = 4 * panels.width, self.cells.output_steps
        origins = [(self.cells.origin + (y * down + x * across)).opaque() for y, x in starts]
        pairs = ceil_div(
            tiling.down.smallest * ceil_div(tiling.across.smallest, tiling.tile_height), 2
        )
        fetch_bytes = ceil_div(panels.grain * row_bytes, pairs) if tiling.prefetches else 0

        def parking(run: int, half: int) -> Index:
            return run * tiling.tile_height * panels.width + half * amx.WORDS

        for run, half in ((run, half) for run in range(2) for half in halves):
            # With a pitch of zero, every row starts from the same bias.
            amx.load(_SUMS[run][half], self.partial_sums + parking(2, half), 0)
        with loop(panels.segments) as segment:
            tap = self.cells.tap(segment, tiling)
            with loop(0, panels.run_words, panels.grain) as word:
                weights = self.weights + (segment * panels.run_words + word + 1) * row_bytes
                for run, origin in enumerate(origins):
                    amx.load(_CELLS[run], origin + (tap + word * 4), across)
                    for half in halves:
                        if run == 0:
                            amx.load(_WEIGHTS[half], weights + half * 4 * amx.WORDS, row_bytes)
                        amx.add_products(
                            _SUMS[run][half], _CELLS[run], _WEIGHTS[half], origin.dtype
                        )
                # While the pixels pass over this panel, they fetch the next one.
                for offset in range(0, fetch_bytes, CACHE_LINE):
                    (self.weights + (ahead.value + offset)).prefetch(level=2)
                ahead.value += fetch_bytes
        for run, half in ((run, half) for run in range(2) for half in halves):
            amx.store(_SUMS[run][half], self.partial_sums + parking(run, half), panels.width)
