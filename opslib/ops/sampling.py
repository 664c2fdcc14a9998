"""The operators that sample images at positions which are given as tensors."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from opslib._core.arguments import boolean, choice
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import largest
from opslib._core.tensor_info import (
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    QUANTIZED,
    UINT32,
    OutputInfo,
    TensorInfo,
)
from ._checks import (
    Layout,
    channels_last,
    fill_value,
    in_layout,
    layout_name,
    require_rank,
    require_type,
)
from ._sliding import Pair
from .resampling import MAX_SIDE, size_pair

__all__ = ["CropResize", "GridSample"]

Interpolation = Literal["bilinear", "nearest", "cubic"]
Outside = Literal["zeros", "border", "reflection"]

CUBIC_COEFFICIENT = -0.75


def _require_cells(op: Operator, src: TensorInfo, layout: str) -> None:
    *sizes, _ = channels_last(src.shape, layout)
    if not all(0 < size <= MAX_SIDE for size in sizes[1:]) or largest(math.prod(sizes)) >= 2**31:
        expected = f"from 1 to {MAX_SIDE} cells long on each side, with fewer than 2**31 in all"
        raise op._error("src", expected=expected, got=src)


@dataclass(frozen=True, repr=False)
class GridSample(Operator):
    """Samples ``src``, of one to three spatial axes, as ONNX and PyTorch do.

    ``grid`` is (images, outputs..., coordinates), with x first, and -1 and 1 at the image's ends.
    ``layout`` says only whether the channels of ``src`` and ``dst`` come last or second.
    """

    mode: Interpolation = parameter(choice(get_args(Interpolation)), "bilinear")
    _: KW_ONLY
    padding: Outside = parameter(choice(get_args(Outside)), "zeros")
    align_corners: bool = parameter(boolean, False)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(inputs=("src", "grid"))

    def _infer(self, src: TensorInfo, grid: TensorInfo, dst: OutputInfo) -> Infos:
        if not 3 <= src.ndim <= 5:
            raise self._error("src", expected="of rank 3, 4 or 5", got=src)
        for slot, info in ("src", src), ("grid", grid):
            require_type(self, slot, info, quantized=())
        _require_cells(self, src, self.layout)
        images, *sizes, channels = channels_last(src.shape, self.layout)
        if grid.ndim != src.ndim or (grid.shape[0], grid.shape[-1]) != (images, len(sizes)):
            expected = f"of rank {src.ndim}, and of shape ({images}, ..., {len(sizes)})"
            raise self._error("grid", expected=expected, got=grid)
        return {"dst": TensorInfo(in_layout((*grid.shape[:-1], channels), self.layout), src.dtype)}


@dataclass(frozen=True, repr=False)
class CropResize(Operator):
    """Samples a grid of ``size`` over each box, from corner to corner, into float32.

    ``boxes`` are (count, 4): y1, x1, y2, x2, where 0 and 1 are the centres of the outermost cells.
    ``images`` has each one's place in the batch. Whatever lies beyond the input is ``fill``.
    """

    size: Pair = parameter(size_pair)
    _: KW_ONLY
    mode: str = parameter(choice(("bilinear", "nearest")), "bilinear")
    fill: float = parameter(fill_value, 0.0)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(inputs=("src", "boxes", "images"))

    def _infer(
        self, src: TensorInfo, boxes: TensorInfo, images: TensorInfo, dst: OutputInfo
    ) -> Infos:
        require_rank(self, "src", src, 4, self.layout.upper())
        require_type(self, "src", src, plain=(*FLOATS, *QUANTIZED, INT32, UINT32))
        _require_cells(self, src, self.layout)
        require_type(self, "boxes", boxes, quantized=())
        require_type(self, "images", images, plain=(INT32, INT64), quantized=())
        if images.ndim != 1 or boxes.shape != (images.size, 4):
            raise self._error(
                "boxes", expected="of shape (count, 4), for a vector of images", got=boxes
            )
        shape = images.size, *size_pair(self.size), channels_last(src.shape, self.layout)[-1]
        return {"dst": TensorInfo(in_layout(shape, self.layout), FLOAT32)}
