"""Packs the rows of a block product's input into tiles, quantized or as float32."""

import math

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import FLOAT32, INT8, INT32, UINT8, TensorInfo
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tensors import Tensor, Written, pitch_of, temporary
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
    maximum,
    minimum,
    strips,
    where,
)
from opslib.cpu._codegen.narrowing import saturate_to_byte
from opslib.cpu._plan import CpuPlan, Scratch, Units
from opslib.ops.blocks import NEGLIGIBLE_BLOCK
from ..common.folds import combine_all
from .layout import FEW_ROWS, Layout

# Adding this to a small float rounds it to a whole number, which is then in the low bits.
_ROUNDER = 1.5 * 2**23


def pack_cells(plan: CpuPlan, task: BlockProduct, layout: Layout) -> Tensor:
    rows, depth = task.src.shape
    tile_bytes = task.blocks * layout.groups * layout.tile_step
    cells = temporary(TensorInfo((ceil_div(rows, layout.height), tile_bytes), UINT8))
    is_padded = depth != task.blocks * task.block or task.block != layout.padded_block
    plan.step(
        "quantizing rows" if layout.is_integer else "packing rows",
        pack,
        src=task.src,
        dst=Written(cells),
        padded=Scratch(layout.padded_block, FLOAT32) if is_padded else None,
        rows=rows,
        depth=depth,
        pitch=pitch_of(task.src),
        units=Units(rows, rows * depth * (0.8 if layout.is_integer else 0.2)),
        block=task.block,
        layout=layout,
    )
    return cells


def pack(
    src: Ptr,
    dst: Ptr,
    padded: Ptr | None,
    rows: Scalar,
    depth: Scalar,
    pitch: Scalar,
    units: Span,
    *,
    block: int,
    layout: Layout,
) -> None:
    """A unit is a row. The last one also fills its tile, where stale bytes could be subnormal."""
    blocks, height = (depth + (block - 1)) // block, layout.height
    fills = units.end.eq(rows) & (rows > FEW_ROWS) & (units.begin < units.end)
    end = where(fills, (rows + (height - 1)) // height * height, units.end)
    with loop(units.begin, end) as row, loop(blocks) as number:
        values = src + (minimum(row, rows - 1) * pitch + number * block)
        if padded:
            for strip in strips(layout.padded_block):
                padded.store(strip, 0)
            for strip in strips(minimum(depth - number * block, block)):
                padded.store(strip, values.load(strip).to(FLOAT32))
            values = padded
        groups = (row // height * blocks + number) * layout.groups
        tiles = dst + groups * layout.tile_step
        (_quantize if layout.is_integer else _copy)(values, tiles, row % height, layout)


def _load_group(values: Ptr, number: Index, layout: Layout) -> Vec:
    return values.load(Strip.nth(number, layout.group)).to(FLOAT32)


def _copy(values: Ptr, tiles: Ptr, row: Scalar, layout: Layout) -> None:
    with loop(layout.groups) as n:
        record = (tiles + (n * layout.tile_step + layout.record(row))).as_type(FLOAT32)
        record.store(Strip.whole(0, layout.group), _load_group(values, n, layout))


def _quantize(values: Ptr, tiles: Ptr, row: Scalar, layout: Layout) -> None:
    lanes, run = math.gcd(layout.group, current_target().lanes), math.gcd(layout.group, 32)
    # As integers, magnitudes keep their order, and NaN is above them all.
    peaks = Var(Vec.full(0, INT32, lanes))
    with loop(layout.groups) as n:
        magnitudes = abs(_load_group(values, n, layout)).bits_as(INT32)
        peaks.value = combine_all(maximum, [peaks.value, *magnitudes.parts(lanes)])
    peak = peaks.value.fold(maximum).bits_as(FLOAT32)
    gain = where(peak > NEGLIGIBLE_BLOCK, 127 / peak, 0)
    # A block with an infinity gets the scale NaN, since its codes mean nothing.
    scale = peak / 127 + (peak - peak)
    # A word of 4-bit weights unpacks into its even codes and then its odd ones.
    order = [0, 2, 4, 6, 1, 3, 5, 7] if layout.bits == 4 else range(8)
    with loop(layout.groups) as n:
        rounded = _load_group(values, n, layout) * gain + _ROUNDER
        codes = rounded.bits_as(INT32) - Vec.full(_ROUNDER, FLOAT32, 1).bits_as(INT32)
        tile = tiles + n * layout.tile_step
        record = tile + layout.record(row)
        for number, part in enumerate(codes.parts(run)):
            narrow = saturate_to_byte(part, INT8)
            ordered = narrow.shuffle(start + k for start in range(0, run, 8) for k in order)
            for k, piece in enumerate(ordered.parts(8 if layout.for_mmla else run)):
                start = (number * run // 8 + k) * layout.piece_step
                record.as_type(INT8).store(Strip.whole(start, piece.lanes), piece)
        numbers = layout.numbers(tile, row)
        numbers[0] = scale
        total = combine_all(Vec.__add__, codes.parts(lanes)).sum()
        centering = (total * -(1 << layout.bits - 1)).bits_as(FLOAT32)
        numbers[1] = centering if layout.starts_centered else total.to(FLOAT32)
