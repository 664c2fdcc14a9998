"""Convolution over two spatial axes."""

from dataclasses import KW_ONLY, dataclass

from .._arguments import positive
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
        require_filters(self, src, weights, self.layout, self.groups)
        filters, height, width, depth = channels_last(weights.shape, self.layout)
        rows, columns = self._axes(src, weights)
        result = product_result(
            self,
            src,
            weights,
            bias,
            dst,
            shape=in_layout((src.shape[0], rows.outputs, columns.outputs, filters), self.layout),
            terms=height * width * depth,
            channel_axis=0,
            activation=self.activation,
        )
        return {"dst": result}
