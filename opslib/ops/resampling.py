"""Resizing of images."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from opslib._core.arguments import (
    ExpectedError,
    boolean,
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

Mode = Literal["bilinear", "nearest", "cubic", "area"]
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


def cubic_weights(x: Array, a: float) -> Array:
    """Keys' cubic filter at the distances ``x``."""
    near, far = ((a + 2) * x * x - x - 1) * (x - 1), a * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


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

    ``antialias`` widens a bilinear or cubic filter as the image shrinks. Its taps beyond the image
    read the edge, or are dropped with ``exclude_outside``. ``"area"`` takes the mean of what each
    output covers, whatever the coordinates.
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
    antialias: bool = parameter(boolean, False)
    exclude_outside: bool = parameter(boolean, False)
    cubic_coefficient: float = parameter(finite, -0.75)

    _slots = Slots()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.region is not None and self.coordinates != "tf_crop_and_resize":
            expected = "left out unless coordinates is 'tf_crop_and_resize'"
            raise self._error("region", expected=expected, got=self.region)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_rank(self, "src", src, 4, self.layout.upper())
        require_type(self, "src", src, plain=REALS if self.mode == "nearest" else FLOATS)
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
            # A filter still moves beyond the last center, until the next cell's would begin.
            ends = (-0.5, np.nextafter(cells, 0, dtype=np.float32))
            clamped = np.nan_to_num(positions[outputs.start : outputs.stop]).clip(
                *(ends if self._is_filtered else (0, cells - 1))
            )
            if self.mode == "nearest" and self.convention == "onnx":
                halves = np.floor(clamped) + 0.5
                clamped = np.where(abs(clamped - halves) <= _TIE_WIDTH, halves, clamped)
            samples.append(Samples(outputs, clamped))
        return samples

    @property
    def _is_filtered(self) -> bool:
        return self.mode in ("cubic", "area") or (self.antialias and self.mode == "bilinear")

    def _filter(self, axis: int, cells: int, samples: Samples) -> tuple[Array, Array]:
        """The cells that each output reads and their weights, both as (taps, outputs)."""
        outputs = size_pair(self.size)[axis]
        scale = (
            outputs / cells
            if self.scale is None or self.mode == "area"
            else np.array(self.scale)[axis]
        )
        if self.mode == "area":
            # In units of 1 / outputs of a cell, every end is whole.
            starts = np.array(samples.outputs, int) * cells
            read = starts // outputs + np.arange(cells // outputs + 2)[:, None]
            shares = np.minimum((read + 1) * outputs, starts + cells) - np.maximum(
                read * outputs, starts
            )
            return read.clip(0, cells - 1), np.maximum(shares, 0) / cells
        width = min(max(1 / scale, 1), 2 * cells) if self.antialias else 1
        reach, positions = (
            math.ceil(width * (1 + (self.mode == "cubic"))),
            samples.positions.astype(float),
        )
        read = np.floor(positions).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
        distances = np.abs(read - positions) / width
        weights = (
            cubic_weights(distances, self.cubic_coefficient)
            if self.mode == "cubic"
            else np.maximum(1 - distances, 0)
        )
        weights = (
            np.where((read >= 0) & (read < cells), weights, 0) if self.exclude_outside else weights
        )
        return read.clip(0, cells - 1), weights / weights.sum(0)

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
