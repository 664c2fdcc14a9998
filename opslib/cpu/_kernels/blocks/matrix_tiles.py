"""Block products on AMX. The sums of each group must leave the matrix tiles to be scaled.

    for each k-block of groups              unpack it into int8, which stays in L1
        for each tile of rows               its float sums stay in vector registers
            for each group                  start the products of a later group,
                                            spill those of the one before that,
                                            and scale this group's spilled sums

The matrix unit runs ahead into the next tile of rows, so it waits only at a k-block's ends.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import product

from opslib._core.arrays import CACHE_LINE
from opslib._core.tensor_info import FLOAT32, INT8, INT32
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Strip,
    Var,
    amx,
    loop,
    minimum,
    multiply_add,
    when,
    where,
)
from .layout import VECTORS, Layout
from .panels import Panel, vector

# Two sets of tiles take turns, since a tile register cannot be refilled while it is in use.
_SUMS, _CELLS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
_K_BLOCK_DEPTH = 768
# The matrix unit is this many groups ahead of the vector unit.
_LEAD = 4


def configured(layout: Layout) -> AbstractContextManager[None]:
    height, words = layout.height, layout.group // 4
    shapes = [(height, amx.WORDS)] * 4 + [(height, words)] * 2 + [(words, amx.WORDS)] * 2
    return amx.configured(shapes)


def _k_block(layout: Layout) -> int:
    return _K_BLOCK_DEPTH // (2 * layout.group) * 2


def _group_bytes(layout: Layout) -> int:
    """Unpacked, a group has a line of scales, one of offsets, and then its codes."""
    return (8 + layout.group) * layout.width


def _spill_bytes(layout: Layout) -> int:
    return 4 * layout.height * layout.width


def unpacked_bytes(layout: Layout) -> int:
    return _LEAD * _spill_bytes(layout) + _k_block(layout) * _group_bytes(layout)


def multiply(
    panel: Panel,
    cells: Ptr,
    rows: Scalar,
    scratch: Ptr,
    sums: Ptr,
    prefetch: Callable[[Scalar], None],
) -> None:
    """Stores the sums of the rows, and of those that fill their last tile.

    ``prefetch`` gets the first row of each tile, shortly before its sums are done.
    """
    layout = panel.layout
    groups, tiles = panel.blocks * layout.groups, (rows + (layout.height - 1)) // layout.height
    with loop(tiles * (layout.height * VECTORS)) as n:
        sums.store(vector(n), 0)
    with loop(0, groups, _k_block(layout)) as first:
        _KBlock(panel, cells, tiles, scratch, first).add_to(sums, prefetch)


class _KBlock:
    """Its groups go in pairs. An odd last one is repeated, with a scale of zero."""

    def __init__(self, panel: Panel, cells: Ptr, tiles: Scalar, scratch: Ptr, first: Scalar):
        layout = panel.layout
        self.panel, self.layout, self.tiles, self.scratch = panel, layout, tiles, scratch
        self.first, self.groups = first, panel.blocks * layout.groups
        self.count = minimum(self.groups - first, _k_block(layout))
        self.even_count = self.count + (self.count & 1)
        self.tile_bytes = self.groups * layout.tile_step
        self.cells = cells + first * layout.tile_step
        self.first_unpacked = scratch + _LEAD * _spill_bytes(layout)
        # The cells and the group that the matrix unit takes next.
        self.next_tile, self.next_group = Var(0), Var(0)

    def _pair(self, tile_offset: Scalar, n: Scalar) -> list[tuple[Ptr, Ptr]]:
        """The cells and the unpacked weights of group ``n``, and of the next."""
        cells = (self.cells + (tile_offset + n * self.layout.tile_step)).opaque()
        weights = (self.first_unpacked + n * _group_bytes(self.layout)).opaque()
        second = cells + where(n + 1 < self.count, self.layout.tile_step, n - n)
        return [(cells, weights), (second, weights + _group_bytes(self.layout))]

    def _codes(self, unpacked: Ptr, v: int) -> Ptr:
        return (unpacked + (8 * self.layout.width + v * self.layout.group * amx.WORDS)).as_type(
            INT8
        )

    def _unpack(self) -> None:
        """Takes the middle code off, so that the default zero point needs no correction."""
        middle, parts = 1 << self.layout.bits - 1, self.layout.groups
        with loop(self.even_count) as n:
            number = self.first + minimum(n, self.count - 1)
            group = self.panel.group(number // parts, number % parts)
            group.prefetch()
            unpacked = self.first_unpacked + n * _group_bytes(self.layout)
            numbers = unpacked.as_type(FLOAT32)
            for v in range(VECTORS):
                numbers.store(vector(v), where(n < self.count, group.scale(v), 0))
                numbers.store(vector(VECTORS + v), middle - group.zero_point(v))
            for line, quad in enumerate(group.quads()):
                for v, codes in enumerate(quad):
                    self._codes(unpacked, v).store(Strip.nth(line, codes.lanes), codes + -middle)

    def _next_pair(self) -> list[tuple[Ptr, Ptr]]:
        """Beyond the last tile of rows, it starts that one again."""
        tile, n = self.next_tile.value, self.next_group.value
        is_last = (n + 2).eq(self.even_count)
        later = minimum(tile + self.tile_bytes, (self.tiles - 1) * self.tile_bytes)
        self.next_tile.value = where(is_last, later, tile)
        self.next_group.value = where(is_last, 0, n + 2)
        return self._pair(tile, n)

    def _start(self, turn: int, cells: Ptr, unpacked: Ptr) -> None:
        amx.load(_CELLS[turn], cells, self.layout.group)
        for v in range(VECTORS):
            amx.load(_WEIGHTS[v], self._codes(unpacked, v), 4 * amx.WORDS)
            amx.clear(_SUMS[turn][v])
            amx.add_products(_SUMS[turn][v], _CELLS[turn], _WEIGHTS[v], INT8)

    def _spill(self, turn: int, spilled: Ptr) -> None:
        for v in range(VECTORS):
            amx.store(_SUMS[turn][v], spilled.as_type(INT32) + v * amx.WORDS, self.layout.width)

    def _scale(self, totals: list[Var], spilled: Ptr, cells: Ptr, unpacked: Ptr) -> None:
        lines = [unpacked.as_type(FLOAT32).load(vector(v)) for v in range(2 * VECTORS)]
        for position, (row, v) in enumerate(product(range(self.layout.height), range(VECTORS))):
            own, total = self.layout.numbers(cells, row), totals[position]
            term = spilled.as_type(INT32).load(vector(position)).to(FLOAT32)
            if self.panel.zero_points:
                term = multiply_add(lines[VECTORS + v], own[1], term)
            total.value = multiply_add(term, lines[v] * own[0], total.value)

    def add_to(self, sums: Ptr, prefetch: Callable[[Scalar], None]) -> None:
        layout, size = self.layout, _spill_bytes(self.layout)
        self._unpack()
        for early, sides in enumerate(self._next_pair() + self._next_pair()):
            self._start(early % 2, *sides)
            if early:
                self._spill(1 - early % 2, self.scratch + (early - 1) * size)
        end, ring = self.first + self.count, Var(0)
        later = Var(self.panel.group(end // layout.groups, end % layout.groups).words.address)
        with loop(self.tiles) as tile:
            with when(end.eq(self.groups)):
                prefetch(tile * layout.height)
            own = sums + tile * (layout.height * layout.width)
            totals = [Var(own.load(vector(n))) for n in range(layout.height * VECTORS)]
            with loop(0, self.even_count, 2) as n:
                # The ring has two halves, each with room for the sums of a pair.
                now, other = self.scratch + ring.value, self.scratch + (2 * size - ring.value)
                ring.value = 2 * size - ring.value
                pairs = zip(self._next_pair(), self._pair(tile * self.tile_bytes, n), strict=True)
                for turn, (ahead, current) in enumerate(pairs):
                    self._start(turn, *ahead)
                    self._spill(1 - turn, now if turn else other + size)
                    self._scale(totals, now + turn * size, *current)
                    Ptr.at(later.value, INT8).prefetch(level=2)
                    later.value += CACHE_LINE
            for number, total in enumerate(totals):
                own.store(vector(number), total.value)
