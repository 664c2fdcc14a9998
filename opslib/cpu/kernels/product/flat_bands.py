"""Flat bands space all pixels evenly, so a matrix tile runs on from one row into the next.

The matrix unit takes as long for a few pixels as for sixteen, so short rows would leave it idle.
"""

from ...._arrays import CACHE_LINE, ceil_div
from ..._step import CpuPlan
from .band import Band, BandAxis, Order
from .tiling import Tiling, paired_height

# For one step of four tiles, with the band in the L2 cache.
_STEP_CYCLES = 100
# For copying a line into a band, and for finding each cell if they are copied one by one.
_LINE_CYCLES, _CELL_CYCLES = 4, 4


def flattened(plan: CpuPlan, plain: Tiling, images: int) -> Tiling | None:
    """None unless it is quicker than the ``plain`` tiling."""
    down, rows, wide = plain.down, plain.rows, plain.columns.outputs
    # A block is either one row or less, which is flat already, or several whole rows.
    if not plain.in_matrix_tiles or down.largest == 1:
        return None
    # Either order puts the outputs' rows next to each other. The first is the smaller, if it does.
    windows_overlap = rows.stride == 1 and rows.dilation <= down.largest
    band = Band(
        BandAxis(rows, down.largest, Order.AS_IN_THE_IMAGE if windows_overlap else Order.BY_TAP),
        BandAxis(plain.columns, wide, Order.BY_OUTPUT),
        plain.channels,
        plain.band.cell if plain.band else plain.channels,
    )
    if band.elements > plan.machine.l2_bytes // 2:
        return None
    height = min(paired_height(down.largest * wide), down.smallest * wide)
    flat = plain._replace(tile_height=height, band=band, band_is_flat=True)
    # Each thread that has a part in a block fills a band of its own.
    panels = min(
        plain.panels.total, ceil_div(images * down.parts * plain.panels.total, plan.threads)
    )
    return flat if _pays(flat, plain, panels) else None


def _pays(flat: Tiling, plain: Tiling, panels: int) -> bool:
    def cycles(tiling: Tiling) -> float:
        down, band = tiling.down, tiling.band
        pairs = sum(n * tiling.pairs_of_runs(high, tiling.across.size) for high, n in down.sizes)
        steps = pairs / down.parts * panels * tiling.panels.words / tiling.panels.grain
        if not band:
            return steps * _STEP_CYCLES
        filling = band.elements / CACHE_LINE * _LINE_CYCLES
        filling += band.is_filled_by_cell * band.elements / band.cell * _CELL_CYCLES
        return steps * _STEP_CYCLES + filling

    return cycles(flat) < cycles(plain)
