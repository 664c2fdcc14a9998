"""Operators that change a tensor's shape and keep its bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._arguments import integer, several
from .._operator import ELEMENTWISE, Infos, Operator, parameter
from .._tensor_info import OutputInfo, QuantizationInfo, TensorInfo


@dataclass(frozen=True, repr=False)
class Reshape(Operator):
    """The same elements in the same order, as ``shape``. One size may be -1, to be inferred."""

    shape: Sequence[int] = parameter(several(integer))

    _slots = ELEMENTWISE

    def __post_init__(self) -> None:
        super().__post_init__()
        if [size for size in self.shape if size < 0] not in ([], [-1]):
            raise self._error(
                "shape", expected="sizes from 0 up, and one -1 at most", got=self.shape
            )

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        known = math.prod(size for size in self.shape if size != -1)
        if known == 0 and -1 in self.shape:
            raise self._error("shape", expected="free of -1 if it has a 0", got=self.shape)
        shape = tuple(src.size // known if size == -1 else size for size in self.shape)
        if math.prod(shape) != src.size:
            expected = f"one that holds the {src.size} elements of src, {src.shape}"
            raise self._error("shape", expected=expected, got=self.shape)
        return {"dst": _reshaped(self, src, shape)}


@dataclass(frozen=True, repr=False)
class Flatten(Operator):
    """To two axes: those before ``axis`` become the first, and the others the second."""

    axis: int = parameter(integer, 1)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if not -src.ndim <= self.axis <= src.ndim:
            expected = f"from {-src.ndim} to {src.ndim} for src of shape {src.shape}"
            raise self._error("axis", expected=expected, got=self.axis)
        shape = math.prod(src.shape[: self.axis]), math.prod(src.shape[self.axis :])
        return {"dst": _reshaped(self, src, shape)}


def _reshaped(op: Operator, src: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    quantization = src.quantization
    if quantization is None or quantization.axis is None:
        return TensorInfo(shape, src.dtype, quantization)
    channels, outer = src.shape[quantization.axis], math.prod(src.shape[: quantization.axis])
    for axis, size in enumerate(shape):
        if size == channels and math.prod(shape[:axis]) == outer:
            moved = QuantizationInfo(quantization.scale, quantization.zero_point, axis)
            return TensorInfo(shape, src.dtype, moved)
    raise op._error("dst", expected=f"of a shape that keeps the channel axis of {src}", got=shape)
