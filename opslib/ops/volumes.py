"""Convolution and pooling over three spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal, get_args

from opslib._core.arguments import boolean, choice, optional, positive, several
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import QUANTIZED, OutputInfo, TensorInfo, set_fields
from ._checks import (
    Rounding,
    channels_last,
    in_layout,
    require_rank,
    require_type,
    result_like,
    rounding_name,
)
from ._product_types import product_result, require_filters
from ._sliding import Axis, Padding, padding_form, slide
from .elementwise import Fused, fused_form
from .pooling import Kind, has_empty_window

__all__ = ["Conv3d", "Pool3d"]

VolumeLayout = Literal["ndhwc", "ncdhw"]
Triple = int | Sequence[int]

_layout = choice(get_args(VolumeLayout))
_triple = several(positive, 3)
_padding = partial(padding_form, axes=3)


@dataclass(frozen=True, repr=False)
class Conv3d(Operator):
    """As `Conv2d`. Weights are ODHWI, or OIDHW for ``layout="ncdhw"``."""

    stride: Triple = parameter(_triple, 1)
    _: KW_ONLY
    padding: Padding = parameter(_padding, 0)
    dilation: Triple = parameter(_triple, 1)
    groups: int = parameter(positive, 1)
    activation: Fused = parameter(fused_form, None)
    layout: VolumeLayout = parameter(_layout, "ndhwc")
    rounding: Rounding = parameter(rounding_name, "float")

    _slots = Slots(inputs=("src", "weights", "bias"), optional=("bias",))

    def _axes(self, src: TensorInfo, weights: TensorInfo) -> tuple[Axis, ...]:
        sizes, taps = (channels_last(x.shape, self.layout)[1:4] for x in (src, weights))
        return slide(
            self, sizes, taps, stride=self.stride, dilation=self.dilation, padding=self.padding
        )

    def _infer(
        self, src: TensorInfo, weights: TensorInfo, dst: OutputInfo, bias: TensorInfo | None = None
    ) -> Infos:
        require_filters(self, src, weights, self.layout, self.groups)
        outputs = (axis.outputs for axis in self._axes(src, weights))
        shape = in_layout((src.shape[0], *outputs, weights.shape[0]), self.layout)
        return {
            "dst": product_result(
                self, src, weights, bias, dst, shape, math.prod(weights.shape[1:])
            )
        }


@dataclass(frozen=True, repr=False)
class Pool3d(Operator):
    """As `Pool2d`. With no ``size`` the window is the whole volume."""

    kind: Kind = parameter(choice(get_args(Kind)))
    _: KW_ONLY
    size: Triple | None = parameter(optional(_triple), None)
    stride: Triple | None = parameter(optional(_triple), None)
    padding: Padding = parameter(_padding, 0)
    dilation: Triple = parameter(_triple, 1)
    ceil_mode: bool = parameter(boolean, False)
    exclude_padding: bool = parameter(boolean, True)
    activation: Fused = parameter(fused_form, None)
    layout: VolumeLayout = parameter(_layout, "ndhwc")

    _slots = Slots()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is None and (self.padding != _padding(0) or self.dilation != (1, 1, 1)):
            raise self._error("size", expected="given with a padding or a dilation", got=None)
        set_fields(self, stride=self.size and (self.stride or self.size))

    def _axes(self, src: TensorInfo) -> tuple[Axis, ...]:
        sizes = channels_last(src.shape, self.layout)[1:4]
        return slide(
            self,
            sizes,
            _triple(self.size) if self.size else sizes,
            stride=self.stride or (1, 1, 1),
            dilation=self.dilation,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
        )

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_rank(self, "src", src, 5, self.layout.upper())
        require_type(self, "src", src, quantized=() if self.kind == "l2" else QUANTIZED)
        images, *sizes, channels = channels_last(src.shape, self.layout)
        if not all(sizes):
            raise self._error("src", expected="at least one cell deep, high and wide", got=src)
        if any(map(has_empty_window, axes := self._axes(src))):
            expected = f"small enough that every window holds a cell of src, {src.shape}"
            raise self._error("padding", expected=expected, got=self.padding)
        shape = in_layout((images, *(axis.outputs for axis in axes), channels), self.layout)
        return {"dst": result_like(self, src, dst, shape, src.quantization)}
