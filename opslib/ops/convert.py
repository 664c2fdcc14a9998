"""Changes of type: quantizing, dequantizing and casting."""

from dataclasses import dataclass

from numpy.typing import DTypeLike

from .._operator import ELEMENTWISE, Infos, Operator, parameter
from .._tensor_info import FLOAT32, FLOATS, QUANTIZED, REALS, OutputInfo, TensorInfo, element_type
from ._rules import names


@dataclass(frozen=True, repr=False)
class Quantize(Operator):
    """From floats, or from another quantization, to the quantization that ``dst`` is given."""

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if src.quantization is None and src.dtype not in FLOATS:
            raise self._error("src", expected=f"{names(FLOATS)}, or quantized", got=src)
        dtype = src.dtype if dst.dtype is None else dst.dtype
        if dtype not in QUANTIZED or dst.quantization is None:
            expected = (
                f"{names(QUANTIZED)} with a quantization, "
                "as in dst=OutputInfo(dtype, QuantizationInfo(scale, zero_point))"
            )
            raise self._error("dst", expected=expected, got=dst)
        return {"dst": TensorInfo(src.shape, dtype, dst.quantization)}


@dataclass(frozen=True, repr=False)
class Dequantize(Operator):
    """The real values of a quantized tensor: float32, unless ``dst`` is given as float16."""

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if src.quantization is None:
            raise self._error("src", expected="quantized (Cast converts plain tensors)", got=src)
        dtype = FLOAT32 if dst.dtype is None else dst.dtype
        if dtype not in FLOATS:
            raise self._error("dst", expected=names(FLOATS), got=dst)
        return {"dst": TensorInfo(src.shape, dtype)}


@dataclass(frozen=True, repr=False)
class Cast(Operator):
    """The stored values as ``dtype``, whatever their quantization.

    Into an integer type, fractions are dropped, excess saturates and NaN becomes 0.
    """

    dtype: DTypeLike = parameter(element_type)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        for name, dtype in (("src", src.dtype), ("dtype", element_type(self.dtype))):
            if dtype not in REALS:
                raise self._error(name, expected="of a real type", got=dtype.name)
        return {"dst": TensorInfo(src.shape, self.dtype, dst.quantization)}
