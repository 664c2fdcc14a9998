"""What the two implicit GEMM kernels, the portable one and that for tensor cores, share.

Both address their input through `windows.cl` and finish their sums through `epilogue.cl`. Each
ranks its *cuts* by a cost model. A cut is an output tile and a number of parts for the depth
(split-K), which helps when there are too few tiles to fill the device.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, smallest
from opslib._lowering.ir.tasks.products import BatchAxis, Product
from opslib.cl._plan import Size
from ..common.sliding import step_sizes, window_sizes

_MAX_PARTS = 16
_TYPICAL_PIXELS = 1024


class Gemm(NamedTuple):
    """A product as ``matrices * groups`` GEMMs of (pixels, depth) by (depth, filters)."""

    matrices: int
    groups: int
    pixels: int
    filters: int
    depth: int
    batch: tuple[BatchAxis, ...]

    @staticmethod
    def of(task: Product) -> "Gemm":
        # Images that share the same weights are stacked into one tall matrix.
        batch = task.batch if any(axis.weights_stride != 0 for axis in task.batch) else ()
        matrices, filters = math.prod(axis.size for axis in batch), task.dst.shape[-1]
        pixels = task.dst.info.size // (matrices * filters)
        depth = math.prod(task.weights.shape[1:]) // filters
        return Gemm(matrices, task.groups, pixels, filters // task.groups, depth, batch)

    @property
    def typical(self) -> "Gemm":
        """Fixed sizes for the cost models. One cut serves all, so a high bound counts for less."""
        pixels = min(largest(self.pixels), max(smallest(self.pixels), _TYPICAL_PIXELS))
        return self._replace(matrices=largest(self.matrices), pixels=pixels)

    def tiles(self, high: int, wide: int) -> int:
        across = self.groups * ceil_div(self.filters, wide)
        return self.matrices * ceil_div(self.pixels, high) * across

    def depth_per_part(self, parts: int, step: int) -> int:
        return round_up(ceil_div(max(self.depth, 1), parts), step)

    def splits(self, tiles: int, compute_units: int, step: int) -> Iterator[int]:
        """The numbers of parts worth cutting the depth into. A part is a multiple of ``step``."""
        yield 1
        for parts in range(2, min(_MAX_PARTS, 4 * compute_units // tiles) + 1):
            each = self.depth_per_part(parts, step)
            if each >= 4 * step and ceil_div(self.depth, each) == parts:
                yield parts

    def summing_cycles(self, parts: int, compute_units: int, launch: float = 14000) -> float:
        """The cost of the launch that adds up the parts."""
        sums = self.matrices * self.pixels * self.groups * self.filters
        return launch + 0.4 * parts * sums / compute_units if parts > 1 else 0

    def sizes(self, task: Product, parts: int, step: int) -> dict[str, Size]:
        image, channels = task.src.steps[0], task.src.shape[-1]
        return (
            window_sizes(task.rows, task.columns)
            | step_sizes(task.src)
            | {
                "PIXELS": self.pixels,
                "MATRICES": self.matrices,
                "CHANNELS": channels,
                "GROUP_CHANNELS": channels // self.groups,
                "GROUPS": self.groups,
                "GROUP_FILTERS": self.filters,
                "PART_DEPTH": self.depth_per_part(parts, step),
                "RANK": len(self.batch),
                "SIZE": [axis.size for axis in self.batch],
                "SRC_STRIDE": [axis.src_stride * image for axis in self.batch],
                "SET_STRIDE": [axis.weights_stride for axis in self.batch],
            }
        )


def signature(kernel: str, task: Product) -> str:
    """The product's key in a tuning file. Products with equal keys use the same cut."""
    gemm, rows, columns = Gemm.of(task).typical, task.rows, task.columns
    window = f"{rows.taps}x{columns.taps}/{rows.stride}x{columns.stride}"
    # Tuning files hold these texts, in which a bias never counts as an operand.
    operands = len(task.epilogue.operands) - task.adds_bias_last
    types = f"{task.src.dtype} to {task.dst.dtype} with {operands} operands"
    return f"{kernel} {'x'.join(map(str, gemm[:5]))} {window} {types}"
