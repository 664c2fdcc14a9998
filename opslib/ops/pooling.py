"""Pooling over two spatial axes."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from opslib._core.arguments import boolean, choice, optional
from opslib._core.arrays import ceil_div
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import QUANTIZED, OutputInfo, TensorInfo, set_fields
from ._checks import (
    Layout,
    channels_last,
    in_layout,
    layout_name,
    require_rank,
    require_type,
    result_like,
)
from ._sliding import Axis, Padding, Pair, padding_form, pair, slide
from .elementwise import Fused, fused_form

__all__ = ["Pool2d"]

Kind = Literal["max", "avg", "l2"]


@dataclass(frozen=True, repr=False)
class Pool2d(Operator):
    """The maximum, mean or root mean square of each window.

    With no ``size`` the window is the whole plane. With no ``stride`` it is the size.
    """

    kind: Kind = parameter(choice(get_args(Kind)))
    _: KW_ONLY
    size: Pair | None = parameter(optional(pair), None)
    stride: Pair | None = parameter(optional(pair), None)
    padding: Padding = parameter(padding_form, 0)
    dilation: Pair = parameter(pair, 1)
    ceil_mode: bool = parameter(boolean, False)
    exclude_padding: bool = parameter(boolean, True)
    activation: Fused = parameter(fused_form, None)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None:
            set_fields(self, stride=self.stride or self.size)
        elif self.padding != padding_form(0) or self.dilation != (1, 1):
            raise self._error("size", expected="given with a padding or a dilation", got=None)
        else:
            set_fields(self, stride=None)

    def _axes(self, src: TensorInfo) -> tuple[Axis, ...]:
        plane = channels_last(src.shape, self.layout)[1:3]
        return slide(
            self,
            plane,
            pair(self.size) if self.size else plane,
            stride=self.stride or (1, 1),
            dilation=self.dilation,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
        )

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_rank(self, "src", src, 4, self.layout.upper())
        require_type(self, "src", src, quantized=() if self.kind == "l2" else QUANTIZED)
        images, height, width, channels = channels_last(src.shape, self.layout)
        if not height or not width:
            raise self._error("src", expected="at least one cell high and wide", got=src)
        rows, columns = self._axes(src)
        if has_empty_window(rows) or has_empty_window(columns):
            expected = f"small enough that every window holds a cell of src, {src.shape}"
            raise self._error("padding", expected=expected, got=self.padding)
        shape = in_layout((images, rows.outputs, columns.outputs, channels), self.layout)
        return {"dst": result_like(self, src, dst, shape, src.quantization)}


def has_empty_window(axis: Axis) -> bool:
    if axis.size >= axis.dilation:
        # The taps cannot skip over the input, so only a window at either end can miss it.
        return axis.before >= axis.reach or axis.start(axis.outputs - 1) >= axis.size
    # If any window skips over it, one of the first few that start in the padding does.
    straddling = min(ceil_div(axis.before, axis.stride), axis.size + 1, axis.outputs)
    return not all(axis.real_taps(output) for output in (0, *range(straddling), axis.outputs - 1))
