"""The operators for softmax and the normalizations."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from opslib._core.arguments import (
    ExpectedError,
    boolean,
    bound,
    finite,
    integer,
    optional,
    positive,
    positive_finite,
)
from opslib._core.operator import ELEMENTWISE, Infos, Operator, Slots, parameter
from opslib._core.tensor_info import BYTES, FLOAT32, OutputInfo, QuantizationInfo, TensorInfo
from ._checks import (
    Layout,
    broadcast,
    channels_last,
    layout_name,
    require_axis,
    require_type,
    result_like,
)
from .elementwise import Fused, fused_form

__all__ = ["BatchNorm", "GroupNorm", "L2Normalize", "LayerNorm", "LocalResponseNorm", "Softmax"]


@dataclass(frozen=True, repr=False)
class Softmax(Operator):
    """``exp(beta * src)``, scaled to sum to one along ``axis``; its logarithm if ``log``."""

    axis: int = parameter(integer, -1)
    _: KW_ONLY
    beta: float = parameter(positive_finite, 1.0)
    log: bool = parameter(boolean, False)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        require_type(self, "src", src, quantized=BYTES)
        if src.quantization is None:
            return {"dst": src}
        # The output's range is known in advance, [-16, 0] or [0, 1], so it takes all 256 codes.
        codes = np.iinfo(src.dtype)
        scale, zero_point = (16 / 256, codes.max) if self.log else (1 / 256, codes.min)
        return {"dst": result_like(self, src, dst, src.shape, QuantizationInfo(scale, zero_point))}


_SCALED = ELEMENTWISE._replace(inputs=("src", "scale", "bias"), optional=("scale", "bias"))


def _epsilon(value: Any) -> float:
    if not 0 <= (result := bound(value)) < math.inf:
        raise ExpectedError("a finite float32 number from 0 up")
    return result


def _channels(op: Operator, src: TensorInfo, layout: str) -> int:
    require_type(op, "src", src, quantized=())
    if src.ndim < 2:
        raise op._error("src", expected="of rank 2 or more, with images and channels", got=src)
    return channels_last(src.shape, layout)[-1]


def _require_weights(op: Operator, slot: str, info: TensorInfo, src: TensorInfo) -> None:
    require_type(op, slot, info, plain=list(dict.fromkeys((src.dtype, FLOAT32))), quantized=())


def _require_per_channel(op: Operator, src: TensorInfo, channels: int, weights: Infos) -> None:
    for slot, info in weights.items():
        _require_weights(op, slot, info, src)
        if info.shape != (channels,):
            raise op._error(slot, expected=f"of shape ({channels},), one a channel", got=info)


@dataclass(frozen=True, repr=False)
class LayerNorm(Operator):
    """``(src - mean) / sqrt(variance + epsilon) * scale + bias`` over the axes from ``axis`` on.

    Without ``center`` the mean is taken as zero, which is RMS normalization.
    """

    axis: int = parameter(integer, -1)
    _: KW_ONLY
    epsilon: float = parameter(_epsilon, 1e-5)
    center: bool = parameter(boolean, True)

    _slots = _SCALED

    def _infer(self, src: TensorInfo, dst: OutputInfo, **weights: TensorInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        require_type(self, "src", src, quantized=())
        normalized = src.shape[self.axis :]
        padded = (1,) * (src.ndim - len(normalized)) + normalized
        for slot, info in weights.items():
            _require_weights(self, slot, info, src)
            if broadcast(info.shape, padded) != padded:
                expected = f"of a shape that broadcasts to the normalized axes, {normalized}"
                raise self._error(slot, expected=expected, got=info)
        return {"dst": src}


@dataclass(frozen=True, repr=False)
class GroupNorm(Operator):
    """As `LayerNorm`, over each group of channels of each image; the weights are per channel.

    With no ``groups`` each channel is its own, which is instance normalization.
    """

    groups: int | None = parameter(optional(positive), None)
    _: KW_ONLY
    epsilon: float = parameter(_epsilon, 1e-5)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = _SCALED

    def _infer(self, src: TensorInfo, dst: OutputInfo, **weights: TensorInfo) -> Infos:
        channels = _channels(self, src, self.layout)
        if self.groups and channels % self.groups:
            expected = f"a divisor of the {channels} channels"
            raise self._error("groups", expected=expected, got=self.groups)
        _require_per_channel(self, src, channels, weights)
        return {"dst": src}


@dataclass(frozen=True, repr=False)
class BatchNorm(Operator):
    """``(src - mean) / sqrt(variance + epsilon) * scale + bias``, all four given per channel."""

    epsilon: float = parameter(_epsilon, 1e-5)
    _: KW_ONLY
    activation: Fused = parameter(fused_form, None)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = _SCALED._replace(inputs=("src", "mean", "variance", "scale", "bias"))

    def _infer(self, src: TensorInfo, dst: OutputInfo, **weights: TensorInfo) -> Infos:
        _require_per_channel(self, src, _channels(self, src, self.layout), weights)
        return {"dst": src}


@dataclass(frozen=True, repr=False)
class L2Normalize(Operator):
    """``src / max(norm, epsilon)``, with the Euclidean norm along ``axis``. Zeros stay zeros."""

    axis: int = parameter(integer, -1)
    _: KW_ONLY
    epsilon: float = parameter(_epsilon, 1e-6)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        require_type(self, "src", src, quantized=BYTES)
        if src.quantization is None:
            return {"dst": src}
        # The output's range is known in advance, [-1, 1], so it takes all 256 codes.
        natural = QuantizationInfo(1 / 128, np.iinfo(src.dtype).min + 128)
        return {"dst": result_like(self, src, dst, src.shape, natural)}


@dataclass(frozen=True, repr=False)
class LocalResponseNorm(Operator):
    """``src / (bias + alpha / size * squares) ** beta``, summing squares over ``size`` channels.

    The window is cut off at the first and last channel. An even one reaches further up than down.
    """

    size: int = parameter(positive)
    _: KW_ONLY
    alpha: float = parameter(finite, 1e-4)
    beta: float = parameter(finite, 0.75)
    bias: float = parameter(finite, 1.0)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        _channels(self, src, self.layout)
        return {"dst": src}
