"""The loops of a block product.

    with few rows, for each unit: a panel of filters, or two in step
        for each row                        stream the panel, and unpack it in registers
    with many, for each unit: a block of rows and a panel
        unpack the panel once, into bytes or float32
        for each tile of rows               sum the products in registers

Integer sums of a group become ``(sum - zero_point * sum of cells) * both scales``. What is in the
brackets is below 2**24, so it is exact.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div
from opslib._core.sizes import indicator, size_max
from opslib._core.tensor_info import FLOAT32, INT8, INT32, UINT8, UINT32
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tensors import Tensor, Written, pitch_of
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Var,
    Vec,
    current_target,
    loop,
    minimum,
    multiply_add,
    when,
)
from opslib.cpu._codegen.dot import byte_sums
from opslib.cpu._plan import CpuPlan, Record, Scratch, Units
from ..common.coordinates import part_sizes
from ..common.epilogue import Finish, Piece, finish_of
from ..products.neon import ahead, lane_of, load_words
from ..products.registers import add_products
from . import matrix_tiles, neon
from .layout import FEW_ROWS, VECTORS, Layout
from .panels import Group, Panel, vector
from .weights import pack_numbers

_MAX_BLOCK_ROWS = 240
# So few rows do not repay unpacking for the matrix unit and filling its pipeline.
_FEW_ROWS_FOR_AMX = 24
# Memory serves two streams faster than one, as long as each thread still has several units.
_STREAMS, _LEAST_UNITS_A_THREAD = 2, 4


def plan_multiply(
    plan: CpuPlan, task: BlockProduct, layout: Layout, cells: Tensor, weights: Tensor
) -> None:
    (rows, filters), (panels, _) = task.dst.shape, weights.shape
    codes = task.blocks * layout.padded_block * layout.width
    products_per_cycle = plan.target.lanes * (5 if layout.is_integer else 2)
    cycles = weights.info.nbytes / plan.machine.l3_bandwidth * indicator(rows)
    cycles += rows * (panels * codes / products_per_cycle)
    label = f"{layout.bits}-bit weights in {'int8' if layout.is_integer else 'float32'}"
    step = partial(
        plan.step,
        cells=cells,
        weights=Record(
            partial(Panel, first_block=0, layout=layout),
            weights=weights,
            scales=pack_numbers(plan, task.scales, layout),
            zero_points=pack_numbers(plan, task.zero_points, layout),
            blocks=task.blocks,
        ),
        output=Record(
            partial(_Output, width=layout.width, filters=filters),
            bias=task.bias,
            dst=Written(task.dst),
            finish=finish_of(task),
            pitch=pitch_of(task.dst),
        ),
    )

    def plan_tiles(uses_amx: bool) -> None:
        # The cells of a block of rows stay in L2 while the panels pass.
        fitting = plan.machine.l2_bytes // 2 // cells.shape[1]
        most_tiles = max(min(fitting, _MAX_BLOCK_ROWS // layout.height), 8)
        row_blocks = ceil_div(cells.shape[0], most_tiles)
        unpacked_bytes = codes * (layout.bits == 4) if layout.is_integer else 4 * codes
        if layout.holds_totals:
            unpacked_bytes = neon.unpacked_bytes(layout, task.blocks)
        step(
            f"{label}, {layout.height}x{layout.width} {'AMX ' * uses_amx}tiles",
            multiply_tiles,
            unpacked=Scratch(
                matrix_tiles.unpacked_bytes(layout) if uses_amx else unpacked_bytes, UINT8
            ),
            sums=Scratch((most_tiles if uses_amx else 1) * layout.height * layout.width, FLOAT32),
            rows=rows,
            block_rows=ceil_div(cells.shape[0], size_max(row_blocks, 1)) * layout.height,
            units=Units(row_blocks * panels, cycles),
            uses_amx=uses_amx,
        )

    with plan.choosing():
        for has_few, own in plan.narrow_and_wide(rows, FEW_ROWS):
            if has_few:
                is_large = panels >= _STREAMS * _LEAST_UNITS_A_THREAD * plan.threads
                streams = _STREAMS if is_large else 1
                units = Units(ceil_div(panels, streams), cycles)
                step(f"{label}, by rows", multiply_rows, rows=own, units=units, streams=streams)
            else:
                kinds = (
                    plan.narrow_and_wide(rows, _FEW_ROWS_FOR_AMX)
                    if layout.for_amx
                    else [(True, rows)]
                )
                for in_vectors, _ in kinds:
                    plan_tiles(uses_amx=not in_vectors)


class _Output(NamedTuple):
    bias: Ptr | None
    dst: Ptr
    finish: Finish
    pitch: Scalar
    width: int
    filters: int

    def prefetch(self, panel: Scalar, top: Scalar, rows: int) -> None:
        """A panel's part of each row is too short for the hardware to see a stream."""
        matrices: list[tuple[Ptr, Index]] = [(self.dst, self.pitch), *self.finish.matrices]
        with loop(top, top + rows) as row:
            for start, pitch in matrices:
                own = (start + (row * pitch + panel * self.width)).as_type(UINT8)
                for offset in range(0, self.width * start.dtype.itemsize + 1, CACHE_LINE):
                    (own + offset).prefetch(level=2)

    def store(self, panel: Scalar, top: Index, rows: Index, sums: Ptr) -> None:
        width, left = self.width, panel * self.width
        for length in part_sizes(panel, self.filters, width):
            strip = Strip(left, length, width)
            biases = self.bias.load(strip).to(FLOAT32) if self.bias else None
            with loop(rows) as row:
                total = sums.load(Strip.nth(row, width))
                total = total if biases is None else total + biases
                self.finish.store([Piece(top + row, strip, total)], self.dst, self.pitch)


def multiply_tiles(
    cells: Ptr,
    weights: Panel,
    output: _Output,
    unpacked: Ptr,
    sums: Ptr,
    rows: Scalar,
    block_rows: Scalar,
    units: Span,
    *,
    uses_amx: bool,
) -> None:
    """A unit is one panel of a block of rows."""
    layout, panels = weights.layout, ceil_div(output.filters, output.width)
    tile_bytes = weights.blocks * (layout.groups * layout.tile_step)
    with matrix_tiles.configured(layout) if uses_amx else nullcontext(), loop(units) as unit:
        top, number = unit // panels * block_rows, unit % panels
        count, panel = minimum(rows - top, block_rows), weights.nth(number)
        tiles = cells + top // layout.height * tile_bytes

        def prefetch(row: Scalar) -> None:
            output.prefetch(number, top + row, layout.height)

        if uses_amx:
            matrix_tiles.multiply(panel, tiles, count, unpacked, sums, prefetch)
            output.store(number, top, count, sums)
        else:
            multiply_tile = _tile_multiplier(panel, unpacked)
            with loop(0, count, layout.height) as row:
                prefetch(row)
                multiply_tile(tiles + row // layout.height * tile_bytes, sums)
                output.store(number, top + row, minimum(count - row, layout.height), sums)


def multiply_rows(
    cells: Ptr, weights: Panel, output: _Output, rows: Scalar, units: Span, *, streams: int
) -> None:
    """A unit is a panel from each of ``streams`` parts of the weights, which are read in step."""
    layout, panels = weights.layout, ceil_div(output.filters, output.width)
    apart, sums = ceil_div(panels, streams), Ptr.on_stack(FLOAT32, streams * layout.width)
    with loop(units) as unit, loop(rows) as row:
        own = [weights.nth(minimum(unit + n * apart, panels - 1)) for n in range(streams)]
        totals = [[Var(Vec.full(0)) for _ in range(VECTORS)] for _ in own]
        with loop(weights.blocks) as block, loop(layout.groups) as n:
            for panel, vectors in zip(own, totals, strict=True):
                group = panel.group(block, n)
                group.prefetch()
                tile = cells + group.number * layout.tile_step
                for v, term, scale in _row_terms(group, tile, row):
                    vectors[v].value = multiply_add(term, scale, vectors[v].value)
        for v, total in enumerate(chain(*totals)):
            sums.store(vector(v), total.value)
        with loop(streams) as n, when(unit + n * apart < panels):
            output.store(unit + n * apart, row, 1, sums + n * layout.width)


def _cell_words(record: Ptr, layout: Layout) -> Iterator[Vec]:
    """Each four cells of a row, in every lane."""
    target = current_target()
    pieces = (record.as_type(INT8) + n * layout.piece_step for n in range(layout.group // 8))
    if target.has_lane_factors and target.has_byte_dot:
        for words in ahead((load_words(piece, 0, 2) for piece in pieces), 2 * VECTORS):
            yield from (lane_of(words, n) for n in range(2))
        return
    for piece in pieces:
        for n in range(2):
            yield piece.as_type(UINT32)[n].broadcast(target.lanes).bits_as(INT8)


def _integer_terms(
    group: Group, quads: Iterable[list[Vec]], tile: Ptr, rows: Sequence[Index]
) -> Iterator[tuple[int, Vec, Vec]]:
    """For each vector of each row: its position, its centered sum and its scale."""
    layout = group.layout
    words = [_cell_words(tile + layout.record(row), layout) for row in rows]

    def start(row: Index) -> Vec:
        own = layout.numbers(tile, row)[1].bits_as(INT32) if layout.starts_centered else 0
        return Vec.full(own, INT32)

    sums = [[byte_sums(layout.bits, start(row)) for _ in range(VECTORS)] for row in rows]
    for codes in quads:
        for cells, totals in zip(map(next, words), sums, strict=True):
            for total, own in zip(totals, codes, strict=True):
                total.add(own, cells)
    numbers = [(group.scale(v), -group.zero_point(v)) for v in range(VECTORS)]
    for position, (row, totals) in enumerate(zip(rows, sums, strict=True)):
        cell_scale, cell_sum = (layout.numbers(tile, row)[n] for n in range(2))
        for v, (scale, offset) in enumerate(numbers):
            centered = totals[v].total.to(FLOAT32)
            if group.zero_points is not None or not (layout.is_signed or layout.starts_centered):
                centered = multiply_add(offset, cell_sum, centered)
            yield position * VECTORS + v, centered, scale * cell_scale


def _float_terms(group: Group, record: Ptr) -> Iterator[tuple[int, Vec, Vec]]:
    cells = record.as_type(FLOAT32)
    # Even and odd codes have sums of their own, so that neither waits for the other.
    sums = [[Var(Vec.full(0)) for _ in range(2)] for _ in range(VECTORS)]
    with loop(0, group.layout.group, 8) as first:
        for k in range(8):
            for v, totals in enumerate(sums):
                total = totals[k % 2]
                total.value = multiply_add(
                    group.centered(first, k, v), cells[first + k], total.value
                )
    for v, (even, odd) in enumerate(sums):
        yield v, even.value + odd.value, group.scale(v)


def _row_terms(group: Group, tile: Ptr, row: Scalar) -> Iterator[tuple[int, Vec, Vec]]:
    if group.layout.is_integer:
        return _integer_terms(group, group.quads(), tile, [row])
    return _float_terms(group, tile + group.layout.record(row))


def _tile_multiplier(panel: Panel, unpacked: Ptr) -> Callable[[Ptr, Ptr], None]:
    """Unpacks the panel, and gives the function that multiplies it by a tile of rows."""
    if panel.layout.holds_totals:
        return neon.integer_tiles(panel, unpacked.as_type(INT8))
    if panel.layout.is_integer:
        return _integer_tiles(panel, unpacked.as_type(INT8))
    return _float_tiles(panel, unpacked.as_type(FLOAT32))


def _integer_tiles(panel: Panel, unpacked: Ptr) -> Callable[[Ptr, Ptr], None]:
    layout, vector_bytes = panel.layout, current_target().vector_bytes

    def place(group: Group, n: int, v: int) -> tuple[Ptr, Strip]:
        start = unpacked + group.number * (layout.group * layout.width)
        return start, Strip.nth(n * VECTORS + v, vector_bytes)

    if layout.bits == 4:
        for group in panel.groups():
            group.prefetch()
            for n, codes in enumerate(group.quads()):
                for v, own in enumerate(codes):
                    Ptr.store(*place(group, n, v), own)

    def unpacked_quads(group: Group) -> Iterator[list[Vec]]:
        for n in range(layout.group // 4):
            yield [Ptr.load(*place(group, n, v)) for v in range(VECTORS)]

    def multiply_tile(cells: Ptr, sums: Ptr) -> None:
        # The float sums change only once in a group, so they leave the registers to the others.
        for n in range(layout.height * VECTORS):
            sums.store(vector(n), 0)
        for group in panel.groups():
            quads = unpacked_quads(group) if layout.bits == 4 else group.quads()
            tile = cells + group.number * layout.tile_step
            for n, term, scale in _integer_terms(group, quads, tile, range(layout.height)):
                sums.store(vector(n), multiply_add(term, scale, sums.load(vector(n))))

    return multiply_tile


def _float_tiles(panel: Panel, unpacked: Ptr) -> Callable[[Ptr, Ptr], None]:
    layout = panel.layout
    for group in panel.groups():
        group.prefetch()
        with loop(0, layout.group, 8) as first:
            lines = unpacked + (group.number * layout.group + first) * layout.width
            for k in range(8):
                for v in range(VECTORS):
                    weights = group.centered(first, k, v) * group.scale(v)
                    lines.store(vector(k * VECTORS + v), weights)

    def multiply_tile(cells: Ptr, sums: Ptr) -> None:
        totals = [[Var(Vec.full(0)) for _ in range(VECTORS)] for _ in range(layout.height)]
        with loop(panel.blocks * layout.groups) as number, loop(0, layout.group, 4) as first:
            lines = unpacked + (number * layout.group + first) * layout.width
            tile = (cells + number * layout.tile_step).as_type(FLOAT32) + first
            rows = [tile + row * layout.group for row in range(layout.height)]
            add_products(totals, rows, lines, 4, layout.width)
        for n, total in enumerate(chain(*totals)):
            sums.store(vector(n), total.value)

    return multiply_tile
