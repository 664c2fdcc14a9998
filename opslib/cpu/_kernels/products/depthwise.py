"""Depthwise convolution: each output channel reads one input channel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opslib._core.arrays import CACHE_LINE, Array
from opslib._core.sizes import largest
from opslib._core.tensor_info import BYTES, FLOAT32, FLOATS, INT16, INT32, TensorInfo
from opslib._lowering.ir.formulas.quantization import widening
from opslib._lowering.ir.formulas.tracing import Expr, setting, trace
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Vec,
    VectorFormula,
    concat,
    loop,
    minimum,
    overlapping_strips,
)
from opslib.cpu._codegen.dot import INDEPENDENT_SUMS, dot
from opslib.cpu._plan import CpuPlan, MayVary, Units
from ..common.epilogue import Finish, Piece, finish_of
from ..common.sliding import Place, Walk, slide
from .arithmetic import centred_arithmetic, raw_weights


def suits_depthwise(plan: CpuPlan, task: Product) -> bool:
    """With many filters a channel, a channel is better served as a small dense convolution."""
    channels, filters = task.src.shape[-1], task.dst.shape[-1]
    return task.groups == channels > 1 and filters // channels < plan.target.lanes


def plan_depthwise(plan: CpuPlan, task: Product) -> None:
    images = task.src.shape[0]
    _, filters, taps = task.weights.shape
    with plan.packing():
        weights = _pack(plan, task)
    vectors = _vectors_abreast(task, plan.target)
    # A long row of weights stays in memory, rather than take registers from the sums.
    most, widen = INDEPENDENT_SUMS // vectors, widening(task.src.dtype, task.src_zero_point)
    if weights.dtype == INT16:
        most, widen = INDEPENDENT_SUMS, centred_arithmetic(task).convert_src
    walk = Walk.of(task, most=most)
    cycles = task.dst.info.size / min(plan.target.lanes, filters) * (0.8 * taps + 2)
    plan.step(
        f"depthwise, {walk.tile} cells a tile",
        depthwise,
        src=task.src,
        weights=weights,
        bias=task.bias,
        dst=Written(task.dst),
        widen=widen,
        finish=finish_of(task),
        units=Units(images * task.rows.outputs, cycles),
        walk=MayVary(walk),
        lanes=vectors * plan.target.lanes,
    )


def _vectors_abreast(task: Product, target: Target) -> int:
    """The vectors of channels to take at once. One gives the longest tile and fewest loads."""
    channels, columns = task.src.shape[-1], task.columns
    if task.src.dtype in BYTES and not target.is_x86:
        # A register of int16 has the factors for two of sums.
        return 1 + (task.dst.shape[-1] > target.lanes)
    if task.src.dtype != FLOAT32 or task.dst.shape[-1] != channels:
        return 1
    wanted = min(4, INDEPENDENT_SUMS // min(largest(columns.outputs), INDEPENDENT_SUMS))
    if channels >= 64 and channels.bit_count() == 1:
        # Such pixels map to few cache sets, so a half-read line is evicted before its next use.
        wanted = max(wanted, 4 if columns.dilation >= 4 else CACHE_LINE // target.vector_bytes)
    return max(1, min(wanted, channels // target.lanes))


def _pack(plan: CpuPlan, task: Product) -> Tensor:
    """Packs the weights as (taps, filters), widened to what is multiplied."""
    _, filters, taps = task.weights.shape
    dtype = task.weights.dtype

    def widen(weight: Expr) -> Expr:
        if dtype in FLOATS:
            return weight.to(FLOAT32)
        # x86 multiplies pairs of int16. A zero upper half cancels the input's sign extension.
        return (weight.to(INT32) - setting(task.weights_zero_point, INT32)) & 0xFFFF

    is_int16 = dtype in BYTES and not plan.target.is_x86
    formula = centred_arithmetic(task).convert_weights if is_int16 else trace(widen, dtype)
    packed = temporary(TensorInfo((taps, filters), formula.dtype))
    plan.step(
        "pack weights",
        pack_by_tap,
        weights=task.weights,
        packed=Written(packed),
        widen=formula,
        filters=filters,
        taps=taps,
        units=Units(taps, taps * filters),
        lanes=min(filters, plan.target.lanes),
    )

    def unpack(data: Array) -> Array:
        by_filter = data.view(formula.dtype).reshape(taps, filters).T
        return raw_weights(by_filter if dtype in FLOATS else by_filter.astype(INT16), task)

    plan.can_unpack(task.weights, packed, unpack)
    return packed


def pack_by_tap(
    weights: Ptr,
    packed: Ptr,
    widen: VectorFormula,
    filters: Scalar,
    taps: Scalar,
    units: Span,
    *,
    lanes: int,
) -> None:
    """A unit is a tap. Sizes are data, so that all layers of a network share this code."""
    with loop(units) as tap:
        with loop(0, filters, lanes) as start:
            first = minimum(start, filters - lanes)
            column = concat([weights[(first + n) * taps + tap] for n in range(lanes)])
            packed.store(Strip.whole(tap * filters + first, lanes), widen(column))


def depthwise(
    src: Ptr,
    weights: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    widen: VectorFormula,
    finish: Finish,
    units: Span,
    *,
    walk: Walk,
    lanes: int,
) -> None:
    slide(src, units, walk, _Filtering(dst, walk, lanes, weights, bias, widen, finish))


@dataclass
class _Filtering:
    dst: Ptr
    walk: Walk
    lanes: int
    weights: Ptr
    bias: Ptr | None
    widen: VectorFormula
    finish: Finish

    @property
    def multiplier(self) -> int:
        return self.walk.dst_channels // self.walk.src_channels

    @property
    def finished_together(self) -> int:
        return self.finish.pieces_together(self.dst)

    def strips(self) -> Iterator[Strip]:
        """Strips of output channels that hold all the filters of their input channels."""
        lanes = self.lanes
        return overlapping_strips(self.walk.dst_channels, lanes - lanes % self.multiplier, lanes)

    def start(self, strip: Strip) -> Vec:
        dtype = FLOAT32 if self.weights.dtype == FLOAT32 else INT32
        return (
            Vec.full(0, dtype, self.lanes) if self.bias is None else self.bias.load(strip).to(dtype)
        )

    def load(self, cell: Ptr, strip: Strip) -> Vec:
        each = self.multiplier
        channels = self.widen(
            cell.load(Strip(strip.offset // each, strip.length // each, strip.lanes))
        )
        return channels if each == 1 else channels.shuffle(n // each for n in range(strip.lanes))

    def weight(self, tap: Index, strip: Strip) -> Vec:
        return (self.weights + tap * self.walk.dst_channels).load(strip)

    def add(self, total: Vec, cell: Vec, weight: Vec | None) -> Vec:
        assert weight is not None
        if total.is_float:
            return dot(total, cell, weight)
        if cell.dtype == INT16:
            return total + cell.to(INT32) * weight.to(INT32)
        return dot(total, cell.bits_as(INT16), weight.bits_as(INT16))

    def store(self, strip: Strip, totals: Sequence[tuple[Vec, Place]]) -> None:
        pieces = [Piece(place.pixel, strip, total) for total, place in totals]
        self.finish.store(pieces, self.dst, self.walk.dst_pitch)
