"""Packs the weights of a block product into panels, each slot apart, as it may be prepared."""

from functools import partial

from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import UINT8, UINT16, UINT32, TensorInfo
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cpu._codegen import Ptr, Scalar, Span, Strip, Var, loop, minimum, when
from opslib.cpu._codegen.shuffles import transpose
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, Units
from .layout import Layout

# A square of this many words and filters is transposed at once.
_SIDE = 4


def pack_numbers(plan: CpuPlan, numbers: Tensor | None, layout: Layout) -> Tensor | None:
    """Packs scales or zero points."""
    if numbers is None:
        return None
    filters, blocks = numbers.shape
    panels = ceil_div(filters, layout.width)
    packed = temporary(TensorInfo((panels, blocks, layout.width), numbers.dtype))
    with plan.packing():
        plan.step(
            "packing",
            _transpose_panels,
            src=numbers,
            dst=Written(packed),
            filters=filters,
            blocks=blocks,
            units=Units(panels, 2 * packed.info.size),
            width=layout.width,
        )

    def unpack(data: Array) -> Array:
        by_filter = data.view(numbers.dtype).reshape(packed.shape).transpose(0, 2, 1)
        return by_filter.reshape(-1, blocks)[:filters]

    plan.can_unpack(numbers, packed, unpack)
    return packed


def _transpose_panels(
    src: Ptr, dst: Ptr, filters: Scalar, blocks: Scalar, units: Span, *, width: int
) -> None:
    with loop(units) as panel, loop(width) as lane, loop(blocks) as block:
        row = minimum(panel * width + lane, filters - 1)
        dst[(panel * blocks + block) * width + lane] = src[row * blocks + block]


def pack_weights(plan: CpuPlan, task: BlockProduct, layout: Layout) -> Tensor:
    filters = task.dst.shape[1]
    panels = ceil_div(filters, layout.width)
    packed = temporary(
        TensorInfo((panels, task.blocks * layout.groups * layout.group_bytes), UINT8)
    )
    with plan.packing():
        plan.step(
            "packing",
            pack,
            weights=task.weights,
            dst=Written(packed),
            filters=filters,
            depth=task.src.shape[1],
            row_bytes=task.weights.info.nbytes // filters,
            block=task.block,
            units=Units(panels, packed.info.nbytes / 2),
            layout=layout._replace(height=0, starts_centered=False),
        )
    is_unpadded = task.weights.info.nbytes * 8 == filters * task.src.shape[1] * layout.bits
    if is_unpadded and task.block * layout.bits % 8 == 0:
        plan.can_unpack(task.weights, packed, partial(_unpack, task, layout))
    return packed


def _unpack(task: BlockProduct, layout: Layout, data: Array) -> Array:
    filters, (_, depth) = task.dst.shape[1], task.src.shape
    words = layout.padded_block // layout.word_codes
    panels = data.reshape(-1, task.blocks, words, layout.width, layout.word.itemsize)
    blocks = panels.transpose(0, 3, 1, 2, 4).reshape(-1, task.blocks, words * layout.word.itemsize)
    rows = blocks[:filters, :, : task.block * layout.bits // 8].reshape(filters, -1)
    codes: Array = rows[:, : depth * layout.bits // 8] ^ 0x80 * layout.is_signed
    return codes


def pack(
    weights: Ptr,
    dst: Ptr,
    filters: Scalar,
    depth: Scalar,
    row_bytes: Scalar,
    block: Scalar,
    units: Span,
    *,
    layout: Layout,
) -> None:
    """A unit is a panel. Lanes beyond the last filter repeat it."""
    blocks, words = (depth + block - 1) // block, layout.padded_block // layout.word_codes
    word = UINT16 if layout.bits == 16 else UINT32
    flip = 0x80808080 * layout.is_signed
    with loop(units) as panel, loop(0, layout.width, _SIDE) as left, loop(blocks) as number:
        own = [minimum(panel * layout.width + left + n, filters - 1) for n in range(_SIDE)]
        rows = [weights.as_type(UINT8) + row * row_bytes for row in own]
        first = number * block
        lines = dst.as_type(word) + ((panel * blocks + number) * (words * layout.width) + left)
        # Squares may read into the next block, which meets the cells' zeros, but not past the row.
        squares = minimum((depth - first) // layout.word_codes, words) // _SIDE * _SIDE
        squares *= (first * layout.bits % 8).eq(0).to(squares.dtype)
        with loop(0, squares, _SIDE) as n:
            starts = ((row + first * layout.bits // 8).as_type(word) for row in rows)
            square = transpose([start.load(Strip.whole(n, _SIDE)) for start in starts])
            for line, values in enumerate(square):
                lines.store(Strip.whole((n + line) * layout.width, _SIDE), values ^ flip)
        with loop(squares, words) as n:
            for lane, row in enumerate(rows):
                value = _word_at(row, first + n * layout.word_codes, depth, layout)
                lines[n * layout.width + lane] = value.to(word) ^ flip


def _word_at(row: Ptr, first: Scalar, depth: Scalar, layout: Layout) -> Scalar:
    """Gathers a word code by code, with zeros beyond the row."""
    word = Var(scalar(0, UINT32))
    with loop(layout.word_codes) as n, when(first + n < depth):
        if layout.bits == 16:
            word.value = row.as_type(UINT16)[first].to(UINT32)
        else:
            bit = (first + n) * layout.bits
            code = row[bit // 8].to(UINT32) >> (bit % 8).to(UINT32) & (1 << layout.bits) - 1
            word.value |= code << (n * layout.bits).to(UINT32)
    return word.value
