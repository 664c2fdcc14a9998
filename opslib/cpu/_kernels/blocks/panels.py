"""Reading the packed weights of a block product: a panel of filters, one group at a time."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE
from opslib._core.tensor_info import FLOAT32, INT8, INT32, UINT8
from opslib.cpu._codegen import Index, Ptr, Scalar, Strip, Vec, current_target, loop
from ..products.neon import ahead
from .layout import VECTORS, Layout

_PREFETCH_BYTES = 1024


class Group(NamedTuple):
    """One group of a panel. Its methods take the number of a vector of filters."""

    number: Scalar
    words: Ptr
    scales: Ptr | None
    zero_points: Ptr | None
    layout: Layout

    def prefetch(self) -> None:
        for offset in range(0, self.layout.group_bytes, CACHE_LINE):
            (self.words + (_PREFETCH_BYTES + offset)).prefetch(level=1)
        if self.scales:
            (self.scales + _PREFETCH_BYTES // 8).prefetch(level=1)

    def scale(self, v: int) -> Vec:
        return self.scales.load(vector(v)).to(FLOAT32) if self.scales else Vec.full(1)

    def zero_point(self, v: int) -> Vec:
        is_signed = self.layout.is_signed
        if self.zero_points is None:
            return Vec.full(0 if is_signed else 1 << (self.layout.bits - 1))
        return self.zero_points.load(vector(v)).to(FLOAT32) - 128 * is_signed

    def _word(self, n: Index, v: int) -> Vec:
        return self.words.as_type(self.layout.word).load(vector(n * VECTORS + v))

    def quads(self) -> Iterator[list[Vec]]:
        """For each four cells, the four bytes of codes that meet them, in each vector."""
        vectors, parts = range(VECTORS), 8 // self.layout.bits
        rows = range(self.layout.group // 4 // parts)
        if current_target().is_x86:
            for n, part in product(rows, range(parts)):
                words = (self._word(n, v) for v in vectors)
                codes = words if parts == 1 else (x >> 4 * part & 0x0F0F0F0F for x in words)
                yield [x.bits_as(INT8) for x in codes]
            return
        for row in ahead(([self._word(n, v).bits_as(UINT8) for v in vectors] for n in rows), 4):
            # Arm shifts bytes, so the upper codes need no mask.
            halves = [row] if parts == 1 else [[x & 15 for x in row], [x >> 4 for x in row]]
            yield from [[x.pinned().bits_as(INT8) for x in half] for half in halves]

    def centered(self, first: Index, k: int, v: int) -> Vec:
        """The codes at ``first + k``, less their zero point. ``first`` is a multiple of 8."""
        bits, codes = self.layout.bits, self.layout.word_codes
        word = self._word(first // codes + k // codes, v)
        if bits == 16:
            return word.to(FLOAT32)
        code = word >> bits * (k % codes) & (1 << bits) - 1
        return code.bits_as(INT32).to(FLOAT32) - self.zero_point(v)


def vector(number: Index) -> Strip:
    return Strip.nth(number, current_target().lanes)


class Panel(NamedTuple):
    weights: Ptr
    scales: Ptr | None
    zero_points: Ptr | None
    first_block: Index
    blocks: Scalar
    layout: Layout

    def nth(self, number: Index) -> "Panel":
        return self._replace(first_block=number * self.blocks)

    def group(self, block: Scalar, n: Scalar) -> Group:
        layout, at = self.layout, self.first_block + block
        words = self.weights + (at * layout.groups + n) * layout.group_bytes
        scales, zeros = (x and x + at * layout.width for x in (self.scales, self.zero_points))
        return Group(block * layout.groups + n, words, scales, zeros, layout)

    def groups(self) -> Iterator[Group]:
        """Emits the ``for`` body as a loop."""
        with loop(self.blocks) as block, loop(self.layout.groups) as n:
            yield self.group(block, n)
