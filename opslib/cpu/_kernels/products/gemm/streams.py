"""Prefetching the next block's input and output, a little with each step of this block's sums.

A tile walks several rows at once and stores in bursts, which hardware prefetchers do not follow.
"""

from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib._core.tensor_info import UINT8
from opslib.cpu._codegen import Index, Ptr
from .tiling import Tiling

# Beyond this many bytes for each word, fetching would be most of the inner loop.
_MAX_RATE = 2048


class Stream(NamedTuple):
    """Bytes that are fetched in order, ``rate`` of them for each word of a tile's sums."""

    start: Ptr
    rate: int

    @staticmethod
    def after_block(rows: Ptr, pitch: int, tiling: Tiling) -> "Stream":
        nbytes, panels = pitch * rows.dtype.itemsize, tiling.panels
        rate = ceil_div(nbytes * tiling.tile_height, max(1, panels.words) * panels.total)
        pixels = tiling.down.smallest * tiling.across.smallest
        return Stream(rows.as_type(UINT8) + nbytes * pixels, rate)

    def skipped(self, words: Index) -> "Stream":
        return self._replace(start=(self.start + words * self.rate).opaque())

    def fetch(self, word: Index, count: int) -> None:
        for offset in range(0, count * min(self.rate, _MAX_RATE), CACHE_LINE):
            (self.start + (word * self.rate + offset)).prefetch(level=2)
