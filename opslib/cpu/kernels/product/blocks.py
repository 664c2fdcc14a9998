"""The product kernel: the loops over blocks and their panels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ...._lowering.epilogues import Extent
from ...._lowering.strides import Dim
from ...codegen import (
    Ptr,
    Scalar,
    Span,
    VectorFormula,
    loop,
)
from .._epilogue import Finish
from .._indexing import coordinates, offsets, rows_of
from . import matrix_tiles
from .backlog import Backlog
from .panel import Cells, Panel
from .pixel_terms import fill_pixel_terms
from .streams import Stream
from .tiling import Tiling, filters_in
from .zones import Block, ZonePanel


def multiply(
    src: Ptr,
    packed: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    convert: VectorFormula,
    padding: Scalar,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    band: Ptr,
    partial_sums: Ptr,
    weights_zero: Scalar | None,
    pixel_terms: Ptr | None,
    zoned_blocks: tuple[Ptr, Scalar] | None,
    units: Span,
    *,
    tiling: Tiling,
    batch: tuple[Dim, ...],
    extents: tuple[Extent, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one block."""
    rows, columns, panels = tiling.rows, tiling.columns, tiling.panels
    finish = Finish(formula, operands, extents, panels.groups * panels.filters)
    setting: AbstractContextManager[Callable[..., Panel]]
    setting = nullcontext(ZonePanel if zoned_blocks else Panel)
    if tiling.in_matrix_tiles:
        backlog = Backlog(tiling, partial_sums, dst, pitch, finish, pixel_terms is not None)
        setting = matrix_tiles.configured(backlog)
    with setting as kind, rows_of(units, panels.total) as (block, block_panels):
        image, top, high, left, wide = _bounds(block, tiling, zoned_blocks)
        src_image, weight_set = offsets(image, batch, 2)
        x = src + src_image * (rows.size * columns.size * tiling.channels)
        if tiling.band:
            tiling.band.fill(band, x, convert, padding, corner=(top, left), extent=(high, wide))
        cells = (
            _band_cells(band, top, left, tiling)
            if tiling.band
            else _image_cells(x, top, left, tiling)
        )
        if pixel_terms and weights_zero is not None:
            fill_pixel_terms(pixel_terms, cells, (padding, weights_zero), (high, wide), tiling)
        pixel = (image * rows.outputs + top) * columns.outputs + left
        matrices = [(dst + pixel * pitch, pitch), *finish.moved(pixel, 0).matrices]
        matrices += _input_rows(x, top, left, tiling)
        streams = [Stream.after_block(*matrix, tiling) for matrix in matrices if tiling.streams]

        with loop(block_panels) as index:
            group, within = coordinates(index, (0, panels.per_group))
            first = group * panels.filters + within * panels.width
            for count in filters_in(within, panels.width, panels.filters):
                kind(
                    tiling,
                    count,
                    cells._replace(
                        origin=cells.origin + group * (tiling.channels // panels.groups)
                    ),
                    (high, wide),
                    packed + (weight_set * panels.total + index) * (panels.size * panels.word),
                    None if bias is None else bias + first,
                    dst + (pixel * pitch + first),
                    pitch,
                    finish.moved(pixel, first),
                    partial_sums,
                    pixel_terms,
                    [stream.skipped(index * (panels.words * tiling.tiles)) for stream in streams],
                ).run()


def _bounds(block: Scalar, tiling: Tiling, zoned: tuple[Ptr, Scalar] | None) -> tuple[Scalar, ...]:
    """A block's image, and the fields of a `Block`."""
    if zoned:
        (table, count), fields = zoned, len(Block._fields)
        return block // count, *(table[block % count * fields + n] for n in range(fields))
    image, down, across = coordinates(block, (0, tiling.down.parts, tiling.across.parts))
    return image, *tiling.down.bounds(down), *tiling.across.bounds(across)


def _input_rows(image: Ptr, top: Scalar, left: Scalar, tiling: Tiling) -> list[tuple[Ptr, int]]:
    """The input that is new to a block, as a start and the elements for each output pixel.

    There is none to fetch in order if the windows leave gaps.
    """
    rows, columns = tiling.rows, tiling.columns
    rows_each = rows.stride if rows.outputs > 1 else 1
    if rows_each > rows.reach or columns.stride > columns.reach:
        return []
    run = rows_each * columns.stride * tiling.channels
    row = top * rows_each + (rows.reach - rows.before - 1)
    return [(image + (row * (columns.size * tiling.channels) + left * run), run)]


def _image_cells(image: Ptr, top: Scalar, left: Scalar, tiling: Tiling) -> Cells:
    rows, columns, cell = tiling.rows, tiling.columns, tiling.channels
    pitch = columns.size * cell
    steps = rows.stride * pitch, columns.stride * cell
    padding = rows.before * pitch + columns.before * cell
    origin = image + (top * steps[0] + left * steps[1] - padding)
    return Cells(origin, steps, (rows.dilation * pitch, columns.dilation * cell), (top, left))


def _band_cells(origin: Ptr, top: Scalar, left: Scalar, tiling: Tiling) -> Cells:
    assert tiling.band is not None
    (rows, columns, _, cell), pitch = tiling.band, tiling.band.pitch
    return Cells(
        origin,
        (rows.output_step * pitch, columns.output_step * cell),
        (rows.tap_step * pitch, columns.tap_step * cell),
        (top, left),
    )
