"""The shape of a register tile: how many pixels high it is, and how many vectors wide."""

from typing import NamedTuple

from opslib._core.arrays import ceil_div, even_share, round_up
from opslib.cpu._plan import CpuPlan
from .arithmetic import Arithmetic

# A tile whose rows are not evenly spaced needs a general register for each.
MAX_SCATTERED_ROWS = 8
_MAX_EVEN_ROWS = 14
# A tile may be lower than the registers allow, to divide the pixels evenly. That means more passes
# over the weights, which cost too much with fewer rows or pixels than these.
_MIN_ROWS, _MIN_PIXELS_TO_DIVIDE = 4, 17
# Eight sums just cover the latency, and then every late load leaves a multiplier idle.
_SUMS_WITH_SLACK = 12
MAX_VECTORS = 6
# Stands for any large number of pixels. Every tile height up to 8 divides it.
MANY_PIXELS = 3360


class Pixels(NamedTuple):
    """Output pixels, whose inputs are ``pitch`` elements apart within a row, or throughout."""

    total: int
    pitch: int
    row_length: int | None = None

    def are_even_in(self, height: int) -> bool:
        return self.row_length is None or self.row_length % height == 0


def choose_tile(
    plan: CpuPlan,
    pixels: Pixels,
    filters: int,
    arithmetic: Arithmetic,
    most_vectors: int = MAX_VECTORS,
    packed_vectors: int = 1,
) -> tuple[int, int]:
    """The height and the vectors of the tile that takes the fewest cycles for the whole output.

    Its width is a multiple of ``packed_vectors``.
    """
    target = plan.target
    total_vectors = ceil_div(filters, target.lanes)

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile

        def step(width: int) -> float:
            # Two multiplications and two loads a cycle, four cycles of latency. Loads also
            # compete for the caches, which is what decides between otherwise equal tiles.
            sums: float = height * width
            loads = (height / (1 if target.is_x86 else 4) + width) / 2
            if arithmetic.in_pairs:
                # Zipping two pixels takes the multipliers half as long as a vector of filters.
                sums = round_up(height, 2) * (width + 0.5)
            stalls = max(0, _SUMS_WITH_SLACK - sums) / 10 if arithmetic.is_fused(target) else 0
            return max(sums / 2 + stalls, loads, 4) + loads / 4 if width else 0

        panels, rest = divmod(total_vectors, vectors)
        # A narrower last panel doubles the code, and is hard to share evenly among threads.
        # With mmla, the wider tile is worth that.
        each = panels * step(vectors) + step(rest)
        each *= 1.06 if rest and not arithmetic.in_pairs else 1
        # A lone panel reads the input once, and its weights may need no packing.
        each *= 0.99 if vectors == total_vectors else 1
        # A height that does not divide the rows has each block's last tile repeat some pixels.
        return ceil_div(pixels.total, height) * each * (1 if pixels.are_even_in(height) else 1.025)

    widths = range(packed_vectors, min(most_vectors, total_vectors) + 1, packed_vectors)
    widths = widths or range(packed_vectors, packed_vectors + 1)
    return min(
        ((height, n) for n in widths for height in _heights(plan, pixels, n, arithmetic)),
        key=cycles,
    )


def _heights(plan: CpuPlan, pixels: Pixels, vectors: int, arithmetic: Arithmetic) -> list[int]:
    target = plan.target
    if target.is_x86:
        spare = 1 if arithmetic.is_fused(target) else 3
        # In a tile of one vector, LLVM moves each sum into the register of its input.
        fitting = min((target.registers - vectors - spare) // vectors, target.registers // 2)
    else:
        # Each pixel holds a register. Two more are for weights, and others for zips and splits.
        spare = 3 if arithmetic.in_pairs else 2 if arithmetic.is_fused(target) else 5
        fitting = (target.registers - spare) // (vectors + 1)
        # A higher tile saves few loads, and LLVM then spills though the registers would do.
        fitting = min(fitting - fitting % 2 * arithmetic.in_pairs, MAX_SCATTERED_ROWS)
    rows_in_l1 = plan.machine.l1_lines(pixels.pitch * 4 // arithmetic.word)
    most = min(fitting, pixels.total, rows_in_l1, _MAX_EVEN_ROWS)
    heights = [
        even_share(pixels.total, height)
        for height in range(most, min(most, _MIN_ROWS) - 1, -1)
        if height <= MAX_SCATTERED_ROWS or pixels.are_even_in(height)
    ]
    return heights if pixels.total >= _MIN_PIXELS_TO_DIVIDE else heights[:1]
