"""The three stages of Winograd's algorithm: input transform, products and output transform."""

from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib.cpu._codegen import Ptr, Scalar, Strip, Var, Vec, loop, minimum, strips, when, where
from opslib.cpu._kernels.common.epilogue import Finish, Piece
from ..registers import add_products, unrolling
from . import transforms
from .guard import Fallback, Guard, Peak, Source, fails_guard
from .patches import Patches


def transform_input(
    source: Source, cells: Ptr, patch: Scalar, patches: Patches, guard: Guard | None
) -> None:
    """Fills one patch's place at every position, and records whether it fails the guard."""
    reach, lanes = patches.reach, patches.lanes * patches.word
    plane = patches.plane(patches.depth) * patches.word
    addresses, peak = source.addresses(patch, patches), Peak()
    halfway = Ptr.on_stack(cells.dtype, reach * reach * lanes)
    for strip in strips(patches.channels, lanes):
        with loop(reach) as row:
            line = [source.load(addresses[row * reach + n], strip) for n in range(reach)]
            if guard:
                peak.meet(line)
            for n, value in enumerate(transforms.of_cells(line)):
                halfway.store(Strip.nth(row + n * reach, lanes), value)
        if guard:
            peak.end_strip(guard.gains.load(strip))
        with loop(reach) as column:
            line = [halfway.load(Strip.nth(column * reach + n, lanes)) for n in range(reach)]
            out = (cells + (column * plane + strip.offset)).opaque()
            for n, value in enumerate(transforms.of_cells(line)):
                out.store(Strip.whole(n * reach * plane, lanes), value)
    if guard:
        guard.failures[0] = fails_guard(source, addresses, guard, peak.value, patch, patches)


def multiply(
    cells: Ptr,
    weights: Ptr,
    products: Ptr,
    *,
    count: Scalar,
    filters: int,
    position: Scalar,
    k_block: Scalar,
    next_weights: int,
    patches: Patches,
) -> None:
    """Multiplies one k-block at one position. The next call's weights are ``next_weights`` on."""
    height, width, lanes = patches.tile_height, patches.panel_width, patches.lanes
    words, word, depth = patches.words, patches.word, patches.depth
    first = k_block * patches.k_block_words if patches.k_blocks > 1 else 0
    vectors, row_elements = ceil_div(filters, lanes), width * word
    unroll = unrolling([words, patches.k_block_words], height * vectors)
    own = (weights + (position * words + first) * row_elements).opaque()
    # While the tiles pass over these weights, each fetches its share of the next ones.
    share = ceil_div(unroll * row_elements, ceil_div(patches.blocks.smallest, height))
    ahead = Var(next_weights)
    with loop(0, count, height) as start:
        patch = minimum(start, count - height)
        origin = (cells + (position * patches.plane(depth) + patch * depth + first) * word).opaque()
        sums = [[Var(Vec.full(0, products.dtype)) for _ in range(vectors)] for _ in range(height)]
        with loop(0, minimum(words - first, patches.k_block_words), unroll) as step:
            inputs = [origin + (step + row * depth) * word for row in range(height)]
            add_products(sums, inputs, own + step * row_elements, unroll, row_elements)
            for offset in range(0, share, CACHE_LINE // weights.dtype.itemsize):
                (own + (ahead.value + offset)).prefetch(level=2)
            ahead.value += share
        out = (products + (position * patches.plane(width) + patch * width)).opaque()
        for row, totals in enumerate(sums):
            for n, total in enumerate(totals):
                out.store(Strip.whole(row * width + n * lanes, lanes), total.value)


class Output(NamedTuple):
    """The bias that a panel's results start from, their epilogue, and where they are stored."""

    bias: Ptr | None
    finish: Finish
    dst: Ptr
    pitch: int

    def moved(self, filters: Scalar) -> "Output":
        bias = self.bias and self.bias + filters
        return Output(bias, self.finish.moved(0, filters), self.dst + filters, self.pitch)


def transform_output(
    products: Ptr,
    totals: Ptr,
    patch: Scalar,
    filters: int,
    k_block: Scalar,
    output: Output,
    patches: Patches,
    fallback: Fallback | None,
) -> None:
    """Adds a k-block's share to the patch's ``totals``, and stores them after the last one."""
    rows, columns, side, reach = patches.rows, patches.columns, patches.side, patches.reach
    lanes, plane = patches.lanes, patches.plane(patches.panel_width)
    image, top, left = patches.corner(patch)
    extent = minimum(rows.outputs - top, side), minimum(columns.outputs - left, side)
    first = (image * rows.outputs + top) * columns.outputs + left
    halfway = Ptr.on_stack(products.dtype, side * reach * lanes)

    for strip in strips(filters):
        with loop(reach) as column:
            start = (products + (column * plane + strip.offset)).opaque()
            line = [start.load(Strip.whole(n * reach * plane, lanes)) for n in range(reach)]
            for n, value in enumerate(transforms.to_outputs(line)):
                halfway.store(Strip.nth(column + n * reach, lanes), value)
        bias = None if output.bias is None else output.bias.load(strip).to(products.dtype)
        outputs = totals + strip.offset * side**2
        with loop(extent[0]) as row:
            line = [halfway.load(Strip.nth(row * reach + n, lanes)) for n in range(reach)]
            for n, value in enumerate(transforms.to_outputs(line)):
                place, total = Strip.nth(row * side + n, lanes), transforms.finished(value, side)
                before = bias
                if patches.k_blocks > 1:
                    before = where(k_block > 0, outputs.load(place), 0 if bias is None else bias)
                outputs.store(place, total if before is None else total + before)
        if fallback:
            with when(fallback.failures[0], rarely=True):
                fallback.convolve(outputs, strip, bias, patch, patches)
        with when(k_block.eq(patches.k_blocks - 1)):
            _store(outputs, strip, first, extent, output, patches)


def _store(
    outputs: Ptr,
    strip: Strip,
    first: Scalar,
    extent: tuple[Scalar, Scalar],
    output: Output,
    patches: Patches,
) -> None:
    (high, wide), side, pitch = extent, patches.side, patches.columns.outputs
    across = min(output.finish.pieces_together(output.dst), side)
    down = output.finish.pieces_together(output.dst) // across
    with loop(0, high, down) as row:
        with loop(0, wide, across) as column:
            # At the edge of the image, the last output stands in for those beyond it.
            ys = [row, *(minimum(row + n, high - 1) for n in range(1, down))]
            xs = [column, *(minimum(column + n, wide - 1) for n in range(1, across))]
            pieces = [
                Piece(
                    first + y * pitch + x, strip, outputs.load(Strip.nth(y * side + x, strip.lanes))
                )
                for y in ys
                for x in xs
            ]
            output.finish.store(pieces, output.dst, output.pitch)
