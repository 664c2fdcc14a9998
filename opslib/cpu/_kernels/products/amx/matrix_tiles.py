"""Products on AMX, whose tile registers each take a *run* of up to 16 evenly spaced pixels.

Two runs are multiplied by the two halves of a panel of weights, which makes four tiles of sums.
The vector unit finishes each set of sums while the matrix unit adds up the next one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib._core.tensor_info import UINT8
from opslib.cpu._codegen import Ptr, Scalar, Var, amx, loop, minimum
from opslib.cpu._codegen.values import scalar
from opslib.cpu._kernels.common.epilogue import Finish
from ..gemm.panel import Panel
from ..gemm.tiling import Tiling
from .pending_sums import PendingSums

_SUMS, _CELLS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
# With fewer steps in a sum, it is done before the previous sums can be read back from memory.
_STEPS_WORTH_OVERLAPPING = 3


def _overlaps(pending: PendingSums) -> bool:
    panels = pending.tiling.panels
    return panels.words >= _STEPS_WORTH_OVERLAPPING * panels.grain


@dataclass
class MatrixPanel(Panel):
    pending: PendingSums

    @classmethod
    @contextmanager
    def running(
        cls, tiling: Tiling, spilled: Ptr, dst: Ptr, pitch: int, finish: Finish, has_terms: bool
    ) -> Iterator[Callable[..., Panel]]:
        pending = PendingSums(tiling, spilled, dst, pitch, finish, has_terms)
        height, words = tiling.tile_height, tiling.panels.grain
        shapes = [(height, amx.WORDS)] * 4 + [(height, words)] * 2 + [(words, amx.WORDS)] * 2
        with amx.configured(shapes):
            yield partial(cls, pending=pending)
        if _overlaps(pending):
            pending.finish_rows()

    def run(self) -> None:
        """Takes a block's pixels in runs. A row's last run steps back to overlap the one before."""
        height, pending, (high, wide) = self.tiling.tile_height, self.pending, self.extent
        if self.tiling.input_is_flat:
            high, wide = scalar(1), high * wide
        per_row = (wide + height - 1) // height
        runs, tiles = high * per_row, list(product(range(2), range(len(self.strips))))

        def start(run: Scalar) -> tuple[Scalar, Scalar]:
            return run // per_row, minimum(run % per_row * height, wide - height)

        ahead = Var(self.tiling.panels.size * 4)
        with loop(0, runs, 2) as pair:
            starts = [start(minimum(pair + n, runs - 1)) for n in range(2)]
            for run, half in tiles:
                amx.clear(_SUMS[run][half])
            self._add_up(starts, ahead)
            for run, half in tiles:
                place = pending.spill_place(run, 0, half)
                amx.store(_SUMS[run][half], place, self.tiling.panels.width)
            pending.restart(self, [y * self.tiling.columns.outputs + x for y, x in starts])
            if not _overlaps(pending):
                pending.finish_rows()

    def _add_up(self, starts: list[tuple[Scalar, Scalar]], ahead: Var) -> None:
        tiling, panels, halves = self.tiling, self.tiling.panels, range(len(self.strips))
        pitch, (down, across) = panels.word * panels.width, self.cells.output_steps
        origins = [(self.cells.origin + (y * down + x * across)).opaque() for y, x in starts]
        pairs = tiling.pairs_of_runs(tiling.down.smallest, tiling.across.smallest)
        fetch_bytes = ceil_div(4 * panels.grain * panels.width, pairs) if tiling.prefetches else 0
        # If L1 cannot hold both input and weights, the one that is not reused next bypasses it.
        one_fits = tiling.rows.taps == 1 and tiling.panel_fills_l1
        cells_once = one_fits and pairs > 1 and tiling.packed_input is not None
        weights_once = one_fits and not cells_once

        with loop(panels.segments) as segment:
            tap = self.cells.tap(segment, tiling)
            with loop(0, panels.run_words, panels.grain) as word:
                row = segment * panels.run_words + word + int(panels.offset_row)
                weights, cell = self.weights + row * pitch, tap + word * panels.word
                for run, origin in enumerate(origins):
                    amx.load(_CELLS[run], origin + cell, across, once=cells_once)
                    for half in halves:
                        if run == 0:
                            columns = weights + half * panels.word * amx.WORDS
                            amx.load(_WEIGHTS[half], columns, pitch, once=weights_once)
                        amx.add_products(
                            _SUMS[run][half], _CELLS[run], _WEIGHTS[half], origin.dtype
                        )
                # Each step prefetches a share of the next panel's weights.
                for offset in range(0, fetch_bytes, CACHE_LINE):
                    (self.weights.as_type(UINT8) + (ahead.value + offset)).prefetch(level=2)
                ahead.value += fetch_bytes
                if _overlaps(self.pending):
                    rows_a_step = ceil_div(tiling.tile_height * panels.grain, panels.words)
                    self.pending.finish_rows(rows_a_step)
