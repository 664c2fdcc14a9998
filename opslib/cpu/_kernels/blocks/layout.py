"""How both sides of a block product are packed. Each lane of a vector is a filter.

A block is padded to whole *groups*, the codes whose products are summed before they are scaled.

    codes     for each panel of filters, for each word along the depth: words[filter]
    scales    for each panel, for each block: scales[filter]. Zero points are the same.
    cells     for each tile of rows, for each group, for each row:
                  its codes, their scale and their sum; or its values as float32

A word is four bytes of a filter's codes, or one 16-bit float. The padding of the cells is zero.
For Arm's mmla, the records of two rows take turns in *pieces* of eight bytes. For AMX, the codes
of all the rows come before their numbers, so that no row spans two cache lines.
"""

from typing import NamedTuple

from opslib._core.arrays import CACHE_LINE, ceil_div, round_up
from opslib._core.tensor_info import FLOAT32, UINT32, DType
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib.cpu._codegen import Index, Ptr, Target

VECTORS = 2
# Up to this many rows each unpack the weights for themselves, in registers.
FEW_ROWS = 3
# Moving and scaling the sums of shorter blocks takes AMX as long as VNNI takes for everything.
_LEAST_AMX_BLOCK = 64


class Layout(NamedTuple):
    bits: int
    group: int
    groups: int
    # A tile's filters and rows.
    width: int
    height: int
    word: DType
    is_integer: bool
    # Whether 8-bit codes are kept as int8, which makes them and their zero points 128 lower.
    is_signed: bool
    # Whether a tile's float sums stay in registers too, as they do with Arm's sdot and mmla.
    holds_totals: bool
    for_mmla: bool
    for_amx: bool
    # Whether the cells' sum is kept as the int32 that takes the default zero point off a product.
    starts_centered: bool

    @staticmethod
    def of(task: BlockProduct, target: Target) -> "Layout":
        has_many_registers = target.registers >= 32
        in_pairs = target.is_x86 and not target.has_byte_dot
        for_amx = task.quantizes_src and target.has_matrix_tiles and task.block >= _LEAST_AMX_BLOCK
        if not task.quantizes_src and not target.is_x86:
            longest, height = 32, 10
        elif not task.quantizes_src:
            longest, height = 32, 12 if has_many_registers else 6 if target.has_fma else 4
        elif in_pairs:
            longest, height = 32, 8 if has_many_registers else 5 if task.bits == 4 else 4
        elif not target.is_x86:
            plain = 6 if task.bits == 4 else 3
            longest, height = 64, 6 if target.has_mmla else 5 if target.has_byte_dot else plain
        elif for_amx:
            longest, height = 64, 12
        else:
            longest, height = 64, 8 if has_many_registers else 5
        groups = ceil_div(task.block, longest)
        is_signed = task.quantizes_src and task.bits == 8 and (in_pairs or not target.is_x86)
        return Layout(
            task.bits,
            round_up(ceil_div(task.block, groups), 8),
            groups,
            VECTORS * target.lanes,
            height,
            word=task.weights.dtype if task.bits == 16 else UINT32,
            is_integer=task.quantizes_src,
            is_signed=is_signed,
            holds_totals=task.quantizes_src and target.has_byte_dot and not target.is_x86,
            for_mmla=task.quantizes_src and target.has_mmla,
            for_amx=for_amx,
            starts_centered=target.is_x86 and task.zero_points is None and not is_signed,
        )

    @property
    def padded_block(self) -> int:
        return self.groups * self.group

    @property
    def word_codes(self) -> int:
        return 8 * self.word.itemsize // self.bits

    @property
    def group_bytes(self) -> int:
        return self.width * self.group * self.bits // 8

    @property
    def cell_bytes(self) -> int:
        """Of one group of one row."""
        return self.group + 8 if self.is_integer else 4 * self.group

    @property
    def tile_step(self) -> int:
        """The bytes from one group of a tile of rows to the next."""
        return round_up(self.height * self.cell_bytes, CACHE_LINE if self.for_amx else 1)

    @property
    def piece_step(self) -> int:
        """The bytes from one piece of a row's record to the next."""
        return 16 if self.for_mmla else 8

    def record(self, row: Index) -> Index:
        """Where a row starts within a group of its tile."""
        if self.for_mmla:
            return row // 2 * (2 * self.cell_bytes) + row % 2 * 8
        return row * (self.group if self.for_amx else self.cell_bytes)

    def numbers(self, tile: Ptr, row: Index) -> Ptr:
        """The scale and the sum of a row, within a group of its tile."""
        if self.for_amx:
            return (tile + self.height * self.group).as_type(FLOAT32) + 2 * row
        return (tile + self.record(row) + self.group // 8 * self.piece_step).as_type(FLOAT32)
