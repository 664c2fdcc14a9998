"""Tiles of integer block products for Arm's sdot and mmla.

A group of 32 is only eight sdot a sum, so each other instruction on a multiplier's pipeline counts.
The unpacked panel therefore has, for each group, codes without their default zero point and then
scales and offsets as float32. An integer sum starts from the bits of 1.5 * 2**23, which are loaded
rather than made. It is then a float already, and a subtraction replaces the slower conversion.
"""

from collections.abc import Callable, Iterator
from itertools import product

from opslib._core.tensor_info import FLOAT32, INT8, INT32
from opslib.cpu._codegen import Ptr, Strip, Var, Vec, loop, multiply_add
from opslib.cpu._codegen.shuffles import interleave
from ..products.neon import add_by_element, add_squares, ahead, lane_of, load_words, zipped
from .layout import VECTORS, Layout
from .panels import Group, Panel, vector

_ORIGIN = 1.5 * 2**23
_REGISTER = 16


def _columns(layout: Layout) -> int:
    """The registers that a row of sums has. For mmla, each has two filters of two rows."""
    return VECTORS * (1 + layout.for_mmla)


def _group_bytes(layout: Layout) -> int:
    return layout.group * layout.width + 2 * _columns(layout) * _REGISTER


def unpacked_bytes(layout: Layout, blocks: int) -> int:
    return _REGISTER + blocks * layout.groups * _group_bytes(layout)


def _unpacked(group: Group) -> Iterator[Vec]:
    layout, vectors = group.layout, range(VECTORS)
    middle = 8 * (layout.bits == 4 and group.zero_points is None)
    quads = ([x - middle for x in codes] for codes in group.quads())
    for first, second in zip(quads, quads, strict=True):
        if layout.for_mmla:
            for a, b in zip(first, second, strict=True):
                yield from interleave([a.bits_as(INT32), b.bits_as(INT32)]).parts(4)
        else:
            yield from first + second
    for x in (*map(group.scale, vectors), *(-group.zero_point(v) for v in vectors)):
        yield from zipped(x, x) if layout.for_mmla else [x]


def _add_products(sums: list[list[Var]], tile: Ptr, codes: Ptr, layout: Layout) -> None:
    if not layout.for_mmla:
        records = [tile + layout.record(row) for row in range(layout.height)]
        starts = range(0, VECTORS * _REGISTER, _REGISTER)
        add_by_element(sums, records, codes, layout.group // 4, VECTORS * _REGISTER, starts)
        return
    places = list(product(range(layout.group // 8), range(_columns(layout))))
    loads = (codes.load(Strip.nth(n, _REGISTER)) for n in range(len(places)))
    for (piece, v), columns in zip(places, ahead(loads, len(sums)), strict=True):
        if v == 0:
            pairs = (tile + layout.record(row) for row in range(0, layout.height, 2))
            rows = [pair.load(Strip.nth(piece, _REGISTER)) for pair in pairs]
        add_squares(sums, v, rows, columns)


def _cell_numbers(tile: Ptr, line: int, layout: Layout) -> list[Vec]:
    """The scale and the sum of the cells, for each lane of a line of sums."""
    if not layout.for_mmla:
        both = load_words(layout.numbers(tile, line), 0, 2)
        return [lane_of(both, n) for n in range(2)]
    both = layout.numbers(tile, 2 * line).load(vector(0))
    return [both.shuffle((n, n, n + 2, n + 2)) for n in range(2)]


def integer_tiles(panel: Panel, unpacked: Ptr) -> Callable[[Ptr, Ptr], None]:
    """Unpacks the panel, and gives the function that multiplies it by a tile of rows."""
    layout, origin, groups = panel.layout, unpacked.as_type(INT32), unpacked + _REGISTER
    lines, columns = range(layout.height // (1 + layout.for_mmla)), range(_columns(layout))
    unpacked.as_type(FLOAT32).store(vector(0), _ORIGIN)
    for group in panel.groups():
        group.prefetch()
        start = groups + group.number * _group_bytes(layout)
        for n, value in enumerate(_unpacked(group)):
            start.store(Strip.nth(n, _REGISTER), value.bits_as(INT8))

    def multiply_tile(cells: Ptr, out: Ptr) -> None:
        totals = [[Var(Vec.full(0)) for _ in columns] for _ in lines]
        with loop(panel.blocks * layout.groups) as number:
            codes = groups + number * _group_bytes(layout)
            tile = cells.as_type(INT8) + number * layout.tile_step
            sums = [[Var(origin.load(vector(0)).pinned()) for _ in columns] for _ in lines]
            _add_products(sums, tile, codes, layout)
            numbers = (codes + layout.group * layout.width).as_type(FLOAT32)
            for line in lines:
                cell_scale, cell_sum = _cell_numbers(tile, line, layout)
                terms = [(x.value.bits_as(FLOAT32) - _ORIGIN).pinned() for x in sums[line]]
                scales = [numbers.load(vector(v)) for v in columns]
                for v in columns if panel.zero_points is not None else ():
                    offset = numbers.load(vector(len(columns) + v))
                    terms[v] = multiply_add(offset, cell_sum, terms[v])
                scales = [(scale * cell_scale).pinned() for scale in scales]
                for total, term, scale in zip(totals[line], terms, scales, strict=True):
                    total.value = multiply_add(term, scale, total.value).pinned()
        for line, v in product(lines, range(VECTORS)):
            if layout.for_mmla:
                pair = zipped(totals[line][2 * v].value, totals[line][2 * v + 1].value)
                for row, value in enumerate(pair, 2 * line):
                    out.store(vector(row * VECTORS + v), value)
            else:
                out.store(vector(line * VECTORS + v), totals[line][v].value)

    return multiply_tile
