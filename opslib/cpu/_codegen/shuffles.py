"""Rearranging lanes: transposition, interleaving and table look-up."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from opslib._core.tensor_info import INT8
from .memory import Ptr, Strip
from .session import call, current_target
from .values import Vec, concat, where

# x86 shuffles are cheap within each 16 bytes of a register, and dearer across them.
BLOCK_BYTES = 16


def transpose(rows: Sequence[Vec]) -> list[Vec]:
    """The columns of a square matrix whose side is a power of two."""
    side = len(rows)
    block = min(side, BLOCK_BYTES // rows[0].dtype.itemsize)
    within = [_zip_rounds(rows[top : top + block], 1, block) for top in range(0, side, block)]
    across = [_zip_rounds(parts, block, side) for parts in zip(*within, strict=True)]
    return [across[column % block][column // block] for column in range(side)]


def _zip_rounds(rows: Sequence[Vec], grain: int, span: int) -> list[Vec]:
    """Transposes groups of ``grain`` lanes within each ``span`` lanes."""
    lanes, half = rows[0].lanes, len(rows) // 2
    for _ in range(len(rows).bit_length() - 1):
        rows = [
            a.shuffle(zip_order(lanes, grain, span, upper), b)
            for a, b in zip(rows[:half], rows[half:], strict=True)
            for upper in (False, True)
        ]
    return list(rows)


def zip_order(lanes: int, grain: int, span: int, upper: bool) -> list[int]:
    return [
        operand + start + upper * span // 2 + group + lane
        for start in range(0, lanes, span)
        for group in range(0, span // 2, grain)
        for operand in (0, lanes)
        for lane in range(grain)
    ]


def interleave(rows: Sequence[Vec]) -> Vec:
    """The first lane of each row, then the second of each, and so on."""
    lanes = rows[0].lanes
    return concat(rows).shuffle(r * lanes + lane for lane in range(lanes) for r in range(len(rows)))


def deinterleave(mixed: Vec, count: int) -> list[Vec]:
    return [mixed.shuffle(range(first, mixed.lanes, count)) for first in range(count)]


def gather(table: Ptr, indices: Vec) -> Vec:
    """Looks up ``table[indices]`` lane by lane, for targets that are too rare to need better."""
    return concat([table[indices.part(lane, 1)] for lane in range(indices.lanes)])


class Table:
    """256 bytes, brought once into the form that the target looks them up in."""

    def __init__(self, entries: Vec) -> None:
        self._dtype, target = entries.dtype, current_target()
        blocks = [entries.part(start, 16).bits_as(INT8) for start in range(0, 256, 16)]
        if "avx512vbmi" in target.features:
            blocks = [entries.part(start, 64).bits_as(INT8) for start in range(0, 256, 64)]
        elif target.is_x86 and not target.is_stand_in:
            differences = [b ^ blocks[n - 1] if n % 8 else b for n, b in enumerate(blocks)]
            lanes = [lane % 16 for lane in range(target.vector_bytes)]
            blocks = [differences[n + half].shuffle(lanes) for n in range(8) for half in (0, 8)]
        # The prefetch pins the blocks in memory. Otherwise LLVM works them out again in the loop.
        self._blocks = Ptr.on_stack(INT8, 16 * target.vector_bytes)
        for n, block in enumerate(blocks):
            self._blocks.store(Strip.whole(n * block.lanes, block.lanes), block)
        self._blocks.prefetch(level=1)

    def __getitem__(self, indices: Vec) -> Vec:
        if current_target().is_stand_in:
            return gather(self._blocks.as_type(self._dtype), indices)
        width = current_target().vector_bytes
        padded = indices.resized(max(indices.lanes, width)).bits_as(INT8)
        parts = padded.parts(width)
        blocks = (self._blocks.load(Strip.whole(n * width, width)) for n in range(16))
        if "avx512vbmi" in current_target().features:
            results = list(map(partial(_look_up_vbmi, list(islice(blocks, 4))), parts))
        elif current_target().is_x86:
            results = _look_up_x86(blocks, parts)
        else:
            results = list(map(partial(_look_up_neon, list(blocks)), parts))
        return concat(results).part(0, indices.lanes).bits_as(self._dtype)


def _look_up_x86(differences: Iterator[Vec], parts: list[Vec]) -> list[Vec]:
    # pshufb gives zero for a negative index. Counting down by 16 therefore visits every block up
    # to the right one, and the differences between those blocks add up to it.
    lanes = parts[0].lanes
    name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[lanes]

    def add(sums: list[Vec], difference: Vec) -> list[Vec]:
        picked = (call(f"llvm.x86.{name}", x.ir.type, difference.ir, x.ir) for x in remaining)
        return [(total ^ total.like(x)).pinned() for total, x in zip(sums, picked, strict=True)]

    # Both halves of the table share one countdown. Unpinned, LLVM would reorder and spill.
    lower = upper = [Vec.full(0, INT8, lanes)] * len(parts)
    remaining = [part & 127 for part in parts]
    for number in range(8):
        if number:
            remaining = [(x - 16).pinned() for x in remaining]
        lower, upper = add(lower, next(differences)), add(upper, next(differences))
    return [where(x < 0, a, b) for x, a, b in zip(parts, upper, lower, strict=True)]


def _look_up_vbmi(blocks: list[Vec], indices: Vec) -> Vec:
    name = "llvm.x86.avx512.vpermi2var.qi.512"
    halves = (
        call(name, indices.ir.type, a.ir, indices.ir, b.ir) for a, b in (blocks[:2], blocks[2:])
    )
    lower, upper = map(indices.like, halves)
    return where(indices < 0, upper, lower)


def _look_up_neon(blocks: list[Vec], indices: Vec) -> Vec:
    # tbl reads 64 bytes of table, and gives zero for an index beyond them.
    result = Vec.full(0, INT8, 16)
    for quarter in range(4):
        registers = (block.ir for block in blocks[4 * quarter : 4 * quarter + 4])
        local = (indices.bits_as(INT8) ^ (64 * quarter - 256 * (quarter > 1))).ir
        result |= result.like(call("llvm.aarch64.neon.tbl4.v16i8", local.type, *registers, local))
    return result
