"""Convolution over two spatial axes."""

from dataclasses import KW_ONLY, dataclass

from .._arguments import positive
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, TensorInfo
from ._products import product_result
from ._rules import (
    Layout,
    Rounding,
    channels_last,
    in_layout,
    layout_name,
    require_rank,
    rounding_name,
)
from ._sliding import Axis, Padding, Pair, padding_form, pair, slide
from .activation import Fused, fused_form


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

    def _axes(self, src: TensorInfo, weights: TensorInfo) -> tuple[Axis, Axis]:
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
        order = "OHWI" if self.layout == "nhwc" else "OIHW"
        require_rank(self, "src", src, 4, self.layout.upper())
        require_rank(self, "weights", weights, 4, order)
        images, _, _, channels = channels_last(src.shape, self.layout)
        filters, height, width, depth = channels_last(weights.shape, self.layout)
        if channels % self.groups or filters % self.groups:
            expected = f"a divisor of the {channels} input and the {filters} output channels"
            raise self._error("groups", expected=expected, got=self.groups)
        if depth * self.groups != channels:
            expected = (
                f"{order} with I = {channels // self.groups}, "
                f"for {channels} input channels and groups={self.groups}"
            )
            raise self._error("weights", expected=expected, got=weights)
        if not height or not width:
            raise self._error("weights", expected="at least one cell high and wide", got=weights)
        rows, columns = self._axes(src, weights)
        result = product_result(
            self,
            src,
            weights,
            bias,
            dst,
            shape=in_layout((images, rows.outputs, columns.outputs, filters), self.layout),
            terms=height * width * depth,
            channel_axis=0,
            activation=self.activation,
        )
        return {"dst": result}
