"""Transposed convolution over two spatial axes."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from .._arguments import non_negative, positive, several
from .._arrays import ceil_div
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, TensorInfo
from ._products import product_result, require_filters
from ._rules import (
    Layout,
    Rounding,
    channels_last,
    in_layout,
    layout_name,
    rounding_name,
)
from ._sliding import Padding, Pair, padding_form, pair
from .activation import Fused, fused_form

# Kernels keep a table of the output's rows, and one of its columns.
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
                before = max(0, uncropped - outputs) // 2
            else:
                before, after = padding[index]
                outputs = uncropped - before - after
            if outputs < 1 or max(outputs, uncropped) > MAX_SIDE:
                side = ("high", "wide")[index]
                expected = f"from 1 to {MAX_SIDE} cells {side}, before and after padding crops it"
                raise self._error("dst", expected=expected, got=(uncropped, outputs))
            return Spread(size, outputs, taps, stride, dilation, before)

        return axis(0), axis(1)

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_filters(self, src, weights, self.layout, self.groups)
        if 0 in channels_last(src.shape, self.layout)[1:3]:
            raise self._error("src", expected="at least one cell high and wide", got=src)
        filters, *_, depth = channels_last(weights.shape, self.layout)
        rows, columns = self._axes(src, weights)
        result = product_result(
            self,
            src,
            weights,
            bias,
            dst,
            shape=in_layout((src.shape[0], rows.outputs, columns.outputs, filters), self.layout),
            terms=depth * math.prod(ceil_div(x.taps, x.period) for x in (rows, columns)),
            channel_axis=0,
            activation=self.activation,
        )
        return {"dst": result}
