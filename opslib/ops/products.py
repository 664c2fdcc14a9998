"""The operators for convolutions, fully connected layers and matrix products."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from opslib._core.arguments import boolean, choice, non_negative, positive, several
from opslib._core.arrays import ceil_div
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import size_max
from opslib._core.tensor_info import INT8, INT32, UINT8, OutputInfo, TensorInfo
from ._checks import (
    Layout,
    Rounding,
    broadcast,
    channels_last,
    in_layout,
    layout_name,
    require_rank,
    require_type,
    rounding_name,
)
from ._product_types import product_result, require_exact_sums, require_filters
from ._sliding import Axis, Padding, Pair, padding_form, pair, slide
from .elementwise import Fused, fused_form

# Two such weights times bytes fit an int16.
REDUCED_RANGE = 64

__all__ = ["Conv2d", "ConvTranspose2d", "DynamicFullyConnected", "FullyConnected", "MatMul"]


@dataclass(frozen=True, repr=False)
class Conv2d(Operator):
    """Cross-correlation of ``src`` with ``weights``, plus ``bias``, then ``activation``.

    Weights are OHWI, or OIHW for ``layout="nchw"``. Depthwise is ``groups`` = input channels.
    """

    stride: Pair = parameter(pair, 1)
    _: KW_ONLY
    padding: Padding = parameter(padding_form, 0)
    dilation: Pair = parameter(pair, 1)
    groups: int = parameter(positive, 1)
    activation: Fused = parameter(fused_form, None)
    layout: Layout = parameter(layout_name, "nhwc")
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("src", "weights", "bias"), optional=("bias",))

    def _axes(self, src: TensorInfo, weights: TensorInfo) -> tuple[Axis, ...]:
        return slide(
            self,
            channels_last(src.shape, self.layout)[1:3],
            channels_last(weights.shape, self.layout)[1:3],
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
        )

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_filters(self, src, weights, self.layout, self.groups)
        filters, height, width, depth = channels_last(weights.shape, self.layout)
        rows, columns = self._axes(src, weights)
        shape = in_layout((src.shape[0], rows.outputs, columns.outputs, filters), self.layout)
        terms = height * width * depth
        return {"dst": product_result(self, src, weights, bias, dst, shape, terms)}


# The limit on a transposed convolution's output, since kernels tabulate its rows and columns.
MAX_SIDE = 2**22

_extra_cells = several(non_negative, 2)


class Spread(NamedTuple):
    """One axis: tap ``t`` of input ``i`` adds to output ``i * stride - before + t * dilation``."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def period(self) -> int:
        """Taps that are this far apart add to the same outputs."""
        return self.stride // math.gcd(self.stride, self.dilation)


@dataclass(frozen=True, repr=False)
class ConvTranspose2d(Operator):
    """Each cell of ``src`` adds its product with ``weights`` to a window of the output.

    Weights are OHWI, or OIHW for ``layout="nchw"``. ``padding`` crops the output, and
    ``output_padding`` extends it downward and to the right. ``"same"`` gives ``stride`` outputs
    for each input.
    """

    stride: Pair = parameter(pair, 1)
    _: KW_ONLY
    padding: Padding = parameter(padding_form, 0)
    output_padding: Pair = parameter(_extra_cells, 0)
    dilation: Pair = parameter(pair, 1)
    groups: int = parameter(positive, 1)
    activation: Fused = parameter(fused_form, None)
    layout: Layout = parameter(layout_name, "nhwc")
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("src", "weights", "bias"), optional=("bias",))

    def _axes(self, src: TensorInfo, weights: TensorInfo) -> tuple[Spread, Spread]:
        def axis(index: int) -> Spread:
            size, taps = (channels_last(x.shape, self.layout)[1 + index] for x in (src, weights))
            stride, dilation = pair(self.stride)[index], pair(self.dilation)[index]
            extra = _extra_cells(self.output_padding)[index]
            uncropped = (size - 1) * stride + dilation * (taps - 1) + 1 + extra
            padding = padding_form(self.padding)
            if isinstance(padding, str):
                outputs = size * stride
                before = size_max(0, uncropped - outputs) // 2
            else:
                before, after = padding[index]
                outputs = uncropped - before - after
            if outputs < 1 or size_max(outputs, uncropped) > MAX_SIDE:
                side = ("high", "wide")[index]
                expected = f"from 1 to {MAX_SIDE} cells {side}, before and after padding crops it"
                raise self._error("dst", expected=expected, got=(uncropped, outputs))
            return Spread(size, outputs, taps, stride, dilation, before)

        return axis(0), axis(1)

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_filters(self, src, weights, self.layout, self.groups)
        if not all(channels_last(src.shape, self.layout)[1:3]):
            raise self._error("src", expected="at least one cell high and wide", got=src)
        filters, *_, depth = channels_last(weights.shape, self.layout)
        rows, columns = self._axes(src, weights)
        shape = in_layout((src.shape[0], rows.outputs, columns.outputs, filters), self.layout)
        terms = depth * math.prod(ceil_div(x.taps, x.period) for x in (rows, columns))
        return {"dst": product_result(self, src, weights, bias, dst, shape, terms)}


@dataclass(frozen=True, repr=False)
class FullyConnected(Operator):
    """``src @ weights.T + bias``, then ``activation``. ``src`` is flattened to (rows, in)."""

    activation: Fused = parameter(fused_form, None)
    _: KW_ONLY
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("src", "weights", "bias"), optional=("bias",))

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_rank(self, "weights", weights, 2, "(out, in)")
        outputs, depth = weights.shape
        if src.ndim < 2 or math.prod(src.shape[1:]) != depth:
            expected = f"(rows, ...) with {depth} elements a row, as weights are {weights.shape}"
            raise self._error("src", expected=expected, got=src)
        shape = src.shape[0], outputs
        return {
            "dst": product_result(self, src, weights, bias, dst, shape, depth, mixes_floats=True)
        }


@dataclass(frozen=True, repr=False)
class DynamicFullyConnected(Operator):
    """As `FullyConnected` along the last axis, from floats to floats by way of 8-bit integers.

    ``src`` is quantized by its own range in each run: ``per`` row, or as a whole tensor. With
    ``reduce_range``, int8 weights beyond -64 and 64 count as those two.
    """

    activation: Fused = parameter(fused_form, None)
    _: KW_ONLY
    per: str = parameter(choice(("row", "tensor")), "row")
    symmetric: bool = parameter(boolean, False)
    reduce_range: bool = parameter(boolean, False)

    _slots = Slots(inputs=("src", "weights", "bias"), optional=("bias",))

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_type(self, "src", src, quantized=())
        require_rank(self, "weights", weights, 2, "(out, in)")
        outputs, depth = weights.shape
        if weights.quantization is None or depth < 1:
            raise self._error("weights", expected="quantized, and not 0 deep", got=weights)
        if self.reduce_range and weights.dtype != INT8:
            raise self._error("weights", expected="int8 with reduce_range", got=weights)
        if src.shape[-1:] != (depth,):
            raise self._error("src", expected=f"{depth} long at the end", got=src)
        if bias not in (None, wanted := TensorInfo((outputs,), src.dtype)):
            raise self._error("bias", expected=repr(wanted), got=bias)
        require_exact_sums(self, TensorInfo((depth,), UINT8), weights, depth)
        return {"dst": TensorInfo((*src.shape[:-1], outputs), src.dtype)}


class Matrices(NamedTuple):
    """An operand of MatMul: a batch of matrices, each ``outer`` long and ``depth`` deep."""

    batch: tuple[int, ...]
    outer: int
    depth: int
    depth_is_last: bool


@dataclass(frozen=True, repr=False)
class MatMul(Operator):
    """``lhs @ rhs`` as in NumPy: batch axes broadcast, and a vector's axis is dropped."""

    transpose_lhs: bool = parameter(boolean, False)
    _: KW_ONLY
    transpose_rhs: bool = parameter(boolean, False)
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("lhs", "rhs"))

    def _operands(self, lhs: TensorInfo, rhs: TensorInfo) -> tuple[Matrices, Matrices]:
        def matrices(slot: str, info: TensorInfo, depth_is_last: bool) -> Matrices:
            if info.ndim == 0:
                raise self._error(slot, expected="of rank 1 or more", got=info)
            if info.ndim == 1:
                return Matrices((), 1, info.size, True)
            outer, depth = info.shape[-2:] if depth_is_last else info.shape[:-3:-1]
            return Matrices(info.shape[:-2], outer, depth, depth_is_last)

        left = matrices("lhs", lhs, not self.transpose_lhs)
        return left, matrices("rhs", rhs, self.transpose_rhs)

    def _infer(self, lhs: TensorInfo, rhs: TensorInfo, dst: OutputInfo) -> Infos:
        left, right = self._operands(lhs, rhs)
        if left.depth != right.depth:
            expected = f"of inner size {left.depth}, to match lhs of shape {lhs.shape}"
            raise self._error("rhs", expected=expected, got=rhs)
        if (shape := broadcast(left.batch, right.batch)) is None:
            expected = f"of batch axes that broadcast with those of lhs, {left.batch}"
            raise self._error("rhs", expected=expected, got=rhs)
        shape += (left.outer,) * (lhs.ndim > 1) + (right.outer,) * (rhs.ndim > 1)
        if lhs.dtype == INT32:
            for slot, info in (("lhs", lhs), ("rhs", rhs)):
                require_type(self, slot, info, plain=(INT32,), quantized=())
            return {"dst": TensorInfo(shape, INT32)}
        channel_axis = rhs.ndim - 1 - self.transpose_rhs if rhs.ndim > 1 else None
        return {"dst": product_result(self, lhs, rhs, None, dst, shape, left.depth, channel_axis)}
