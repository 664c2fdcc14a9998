"""Resizing of images, by bilinear interpolation or to the nearest cell."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from opslib._core.arguments import (
    ExpectedError,
    choice,
    finite,
    integer_in,
    is_sequence,
    optional,
    positive_finite,
    several,
)
from opslib._core.arrays import Array
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import FLOATS, REALS, OutputInfo, TensorInfo
from ._boxes import Scale
from ._checks import (
    Layout,
    channels_last,
    fill_value,
    in_layout,
    layout_name,
    require_rank,
    require_storable,
    require_type,
    result_like,
)
from ._sliding import Pair

__all__ = ["Resize"]

Mode = Literal["bilinear", "nearest"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Convention = Literal["onnx", "tflite"]

# Positions are float32, which must resolve fractions of a cell, and kernels keep tables of them.
MAX_SIDE = 2**20
# ONNX Runtime takes a position that is this near the middle of two cells for a tie.
_TIE_WIDTH = 1e-6

size_pair = several(integer_in(0, MAX_SIDE), 2)


def _region(value: Any) -> tuple[tuple[float, ...], ...]:
    if not is_sequence(value) or len(value) != 2 or not all(map(is_sequence, value)):
        raise ExpectedError("((top, bottom), (left, right)), as fractions of the image")
    return tuple(map(several(finite, 2), value))


class Samples(NamedTuple):
    """Along one axis: the outputs that fall inside the input, and their positions in it."""

    outputs: range
    positions: Array


@dataclass(frozen=True, repr=False)
class Resize(Operator):
    """Samples ``src`` on a grid of ``size`` cells, which ``coordinates`` places as ONNX does.

    ``scale`` is output over input, where that is not the ratio of their sizes. ``region`` and
    ``fill``, the real value beyond the image, belong to ``"tf_crop_and_resize"``. ``convention``
    says whose float32 rounding the positions have, which decides ties between nearest cells.
    """

    size: Pair = parameter(size_pair)
    _: KW_ONLY
    mode: Mode = parameter(choice(get_args(Mode)), "bilinear")
    coordinates: Coordinates = parameter(choice(get_args(Coordinates)), "half_pixel")
    scale: Scale | None = parameter(optional(several(positive_finite, 2)), None)
    nearest: Nearest = parameter(choice(get_args(Nearest)), "round_prefer_floor")
    region: Sequence[Sequence[float]] | None = parameter(optional(_region), None)
    fill: float = parameter(fill_value, 0.0)
    layout: Layout = parameter(layout_name, "nhwc")
    convention: Convention = parameter(choice(get_args(Convention)), "onnx")

    _slots = Slots()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.region is not None and self.coordinates != "tf_crop_and_resize":
            expected = "left out unless coordinates is 'tf_crop_and_resize'"
            raise self._error("region", expected=expected, got=self.region)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_rank(self, "src", src, 4, self.layout.upper())
        require_type(self, "src", src, plain=FLOATS if self.mode == "bilinear" else REALS)
        images, height, width, channels = channels_last(src.shape, self.layout)
        if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
            raise self._error("src", expected=f"from 1 to {MAX_SIDE} cells high and wide", got=src)
        require_storable(self, "fill", self.fill, src)
        shape = in_layout((images, *size_pair(self.size), channels), self.layout)
        return {"dst": result_like(self, src, dst, shape, src.quantization)}

    def _samples(self, src: TensorInfo) -> list[Samples]:
        """The samples of the vertical axis and of the horizontal axis."""
        samples = []
        for axis, cells in enumerate(channels_last(src.shape, self.layout)[1:3]):
            with np.errstate(all="ignore"):
                positions = self._positions(axis, cells)
            outputs = range(len(positions))
            if self.region:
                (inside,) = np.nonzero((positions >= 0) & (positions <= cells - 1))
                outputs = range(inside[0], inside[-1] + 1) if inside.size else range(0)
            clamped = np.nan_to_num(positions[outputs.start : outputs.stop]).clip(0, cells - 1)
            if self.mode == "nearest" and self.convention == "onnx":
                halves = np.floor(clamped) + 0.5
                clamped = np.where(abs(clamped - halves) <= _TIE_WIDTH, halves, clamped)
            samples.append(Samples(outputs, clamped))
        return samples

    def _positions(self, axis: int, cells: int) -> Array:
        """The input position of each output, rounded step by step as ONNX Runtime or TFLite do."""
        n, m = np.float32(cells), np.float32(size_pair(self.size)[axis])
        scale = m / n if self.scale is None else np.float32(np.array(self.scale)[axis])
        x: Array = np.arange(m, dtype=np.float32)

        def over_scale(y: Array) -> Array:
            if self.convention == "onnx":
                return y / scale
            return y * (n / m if self.scale is None else 1 / scale)

        def over_corners(y: Array) -> Array:
            return y * (n - 1) / (m - 1) if self.convention == "onnx" else y * ((n - 1) / (m - 1))

        match self.coordinates:
            case "align_corners" | "pytorch_half_pixel" if m == 1:
                return x
            case "half_pixel" | "pytorch_half_pixel":
                return over_scale(x + 0.5) - 0.5
            case "half_pixel_symmetric":
                offset = n / 2 * (1 - m / (scale * n))
                return np.asarray(offset + (x + 0.5).astype(np.float64) / scale - 0.5, np.float32)
            case "align_corners":
                return over_corners(x)
            case "asymmetric":
                return over_scale(x)
            case "tf_half_pixel_for_nn":
                return over_scale(x + 0.5)
        start, stop = map(np.float32, self.region[axis] if self.region else (0, 1))
        if m == 1:
            return x + (start + stop) / 2 * (n - 1)
        return start * (n - 1) + over_corners(x * (stop - start))
