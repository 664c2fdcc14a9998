"""How a convolution is cut up for Winograd's algorithm, and whether that pays."""

from typing import NamedTuple

import numpy as np

from opslib._core.arrays import CACHE_LINE, ceil_div, even_share, round_up
from opslib._core.tensor_info import BYTES
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import image_steps
from opslib._lowering.rules.products.winograd import is_eligible, patch_count
from opslib.cpu._codegen import Scalar
from opslib.cpu._kernels.common.coordinates import coordinates
from opslib.cpu._plan import CpuPlan
from opslib.ops._sliding import Axis
from ..arithmetic import Arithmetic, centred_arithmetic, choose_arithmetic
from ..cuts import Cut
from ..tile_shapes import Pixels, choose_tile
from .transforms import largest_exact_sum

# The cycles to transform one vector of one position, by the number of channels in 32 bits.
_TRANSFORM_CYCLES = {1: 2.5, 2: 5}
# With fewer patches in a block, its products would wait for their weights.
_MIN_BLOCK_PATCHES = 24


class Patches(NamedTuple):
    """A patch is ``side`` x ``side`` outputs. Its transform has a *position* per input cell."""

    side: int
    rows: Axis
    columns: Axis
    channels: int
    # The elements from one image, row and cell of the input to the next.
    src_steps: tuple[int, int, int]
    # The channels in 32 bits.
    word: int
    lanes: int
    filters: int
    panel_width: int
    tile_height: int
    # The patches of all images, in blocks.
    blocks: Cut
    # The words of channels that go through the output transform together.
    k_block_words: int

    @property
    def reach(self) -> int:
        return self.side + 2

    @property
    def positions(self) -> int:
        return self.reach**2

    @property
    def words(self) -> int:
        return ceil_div(self.channels, self.word)

    @property
    def depth(self) -> int:
        """The words that a patch has at each position, in whole vectors."""
        return round_up(self.words, self.lanes)

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.words, self.k_block_words)

    @property
    def panels(self) -> int:
        return ceil_div(self.filters, self.panel_width)

    @property
    def panel_size(self) -> int:
        """The elements of one panel's weights."""
        return self.positions * self.words * self.word * self.panel_width

    @property
    def taps_size(self) -> int:
        """The elements of one panel's weights before their transform."""
        return self.panel_size // self.positions * 9

    @property
    def products_size(self) -> int:
        """The number of products that one block, panel and k-block make."""
        return self.positions * self.plane(self.panel_width)

    @property
    def cycles(self) -> tuple[float, float, float]:
        """What each of the three stages takes for a patch."""
        moving, vectors = self.positions * _TRANSFORM_CYCLES[self.word], self.filters / self.lanes
        multiplying = self.positions * self.words * vectors / 2
        return moving * self.depth / self.lanes, multiplying, moving * vectors * self.k_blocks

    def plane(self, width: int) -> int:
        """The words from one position to the next: an odd number of lines, to use all of L1."""
        line = CACHE_LINE // 4
        return (ceil_div(self.blocks.largest * width, line) | 1) * line

    def corner(self, patch: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The image, and the first row and column of the patch's outputs."""
        grid = (ceil_div(axis.outputs, self.side) for axis in (self.rows, self.columns))
        image, down, across = coordinates(patch, (0, *grid))
        return image, down * self.side, across * self.side


def choose_side(plan: CpuPlan, task: Product) -> int | None:
    """The side of the patches that are quickest, or None if plain convolution is."""
    channels, filters, target = task.src.shape[-1], task.dst.shape[-1], plan.target
    if not is_eligible(task) or (plain := choose_arithmetic(task, target)).in_matrix_tiles:
        return None
    centred = centred_arithmetic(task)

    def cycles(side: int | None) -> float:
        count, positions = patch_count(task, side or 1), (side + 2) ** 2 if side else 9
        arithmetic = centred if side else plain
        words = ceil_div(channels, arithmetic.word)
        vectors = ceil_div(filters, target.lanes)
        # Two units multiply. On x86, three share the work if adding is an instruction of its own.
        each = 1 / 2 if arithmetic.is_fused(target) else 2 / 3 if target.is_x86 else 1
        products = count * positions * words * vectors * each
        fetching = 4 * positions * words * filters / plan.machine.memory_bandwidth
        moving = 0.0
        if side:
            k_blocks = ceil_div(words, _k_block_words(task, side, words))
            moved = vectors * k_blocks + ceil_div(words, target.lanes)
            moving = count * positions * moved * _TRANSFORM_CYCLES[arithmetic.word]
        # Fetching and multiplying overlap, though not perfectly.
        return max(products, fetching) + min(products, fetching) / 3 + moving

    return min(plan.machine.winograd_sides, key=cycles)


def _k_block_words(task: Product, side: int, words: int) -> int:
    """All the channels for floats. For bytes, so few pairs that no input overflows int32."""
    if task.src.dtype not in BYTES:
        return words
    largest = 2 * 9
    for tensor, zero in ((task.src, task.src_zero_point), (task.weights, task.weights_zero_point)):
        codes = np.iinfo(tensor.dtype)
        largest *= max(zero - codes.min, codes.max - zero)
    most = largest_exact_sum(side) // largest
    return words if words <= most else round_up(even_share(words, most - most % 4), 4)


def choose_patches(plan: CpuPlan, task: Product, side: int, arithmetic: Arithmetic) -> Patches:
    target = plan.target
    channels, filters = task.src.shape[-1], task.dst.shape[-1]
    count, positions = patch_count(task, side), (side + 2) ** 2
    words = ceil_div(channels, arithmetic.word)
    # One image decides the panels, so that all batches share their weights. Few patches leave only
    # panels to share among threads, so those are narrow.
    one = Pixels(count // task.dst.shape[0], channels)
    _, vectors = choose_tile(plan, one, filters, arithmetic, 2 if one.total < 100 else 4)
    height, _ = choose_tile(plan, Pixels(count, channels), filters, arithmetic, vectors, vectors)
    wanted = max(plan.machine.l2_bytes // 2 // (4 * positions * words), _MIN_BLOCK_PATCHES)
    weights_stay_cached = 4 * positions * words * filters <= plan.machine.l2_bytes // 2
    blocks = Cut.of(
        count, max(height, 12) if weights_stay_cached else min(wanted, 8 * height), height
    )
    return Patches(
        side=side,
        rows=task.rows,
        columns=task.columns,
        channels=channels,
        src_steps=image_steps(task.src),
        word=arithmetic.word,
        lanes=target.lanes,
        filters=filters,
        panel_width=vectors * target.lanes,
        tile_height=height,
        blocks=blocks,
        k_block_words=_k_block_words(task, side, words),
    )
