"""Operators that trade an image's channels for square blocks of its cells."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from .._arguments import choice, positive
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, TensorInfo
from ._rules import Layout, channels_last, in_layout, layout_name, require_movable, require_rank

Order = Literal["dcr", "crd"]


@dataclass(frozen=True, repr=False)
class _Blocks(Operator):
    size: int = parameter(positive)
    _: KW_ONLY
    order: Order = parameter(choice(get_args(Order)), "dcr")
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots()

    def _image_shape(self, src: TensorInfo) -> tuple[int, ...]:
        require_movable(self, "src", src)
        require_rank(self, "src", src, 4, self.layout.upper())
        return channels_last(src.shape, self.layout)

    def _result(self, src: TensorInfo, *nhwc: int) -> Infos:
        return {"dst": TensorInfo(in_layout(nhwc, self.layout), src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class DepthToSpace(_Blocks):
    """Spreads each cell's channels over a block that is ``size`` high and wide.

    Channels count (block row, block column, channel); with ``"crd"``, (channel, row, column).
    """

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        (images, height, width, channels), size = self._image_shape(src), self.size
        if channels % size**2:
            raise self._error("src", expected=f"of a multiple of {size**2} channels", got=src)
        return self._result(src, images, height * size, width * size, channels // size**2)


@dataclass(frozen=True, repr=False)
class SpaceToDepth(_Blocks):
    """The inverse of `DepthToSpace`."""

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        (images, height, width, channels), size = self._image_shape(src), self.size
        if height % size or width % size:
            raise self._error("src", expected=f"a multiple of {size} high and wide", got=src)
        return self._result(src, images, height // size, width // size, channels * size**2)
