"""A quantized product as an ONNX model, in the types that x86 runtimes are quickest with.

Those are uint8 activations and int8 weights. Recoding changes no real value, and is not timed.
"""

from dataclasses import replace

import numpy as np

from opslib import QuantizationInfo, TensorInfo, ops
from ..case import Array, Case
from .onnx_model import OnnxModel, is_nhwc

_TYPES = {"src": "uint8", "weights": "int8", "dst": "uint8"}


def _shift(given: object, wanted: object) -> int:
    return np.iinfo(wanted).min - np.iinfo(given).min


def _recoded(codes: Array, dtype: object) -> Array:
    return (codes.astype(np.int16) + _shift(codes.dtype, dtype)).astype(dtype)


class IntegerOnnxModel(OnnxModel):
    """A float layer between conversions, which runtimes turn into an integer one."""

    def __init__(self, case: Case, *, keep_layout: bool = False) -> None:
        infos, self.output_type = dict(case.infos), case.infos["dst"].dtype
        for slot, dtype in _TYPES.items():
            old = infos[slot].quantization
            zero_point = np.add(old.zero_point, _shift(infos[slot].dtype, dtype))
            new = QuantizationInfo(old.scale, zero_point, old.axis)
            infos[slot] = replace(infos[slot], dtype=dtype, quantization=new)
        weights = infos["weights"].quantization
        scale = np.multiply(weights.scale, infos["src"].quantization.scale)
        of_bias = QuantizationInfo(scale, 0, weights.axis)
        infos["bias"] = TensorInfo.of(case.inputs["bias"], of_bias)
        given = {slot: _recoded(case.inputs[slot], _TYPES[slot]) for slot in ("src", "weights")}
        recoded = replace(case, infos=infos, given=case.inputs | given)
        super().__init__(recoded, keep_layout=keep_layout)

    @staticmethod
    def supports(case: Case) -> bool:
        is_product = isinstance(case.op, ops.Conv2d | ops.FullyConnected)
        return is_product and case.infos["src"].quantization is not None

    def in_case_layout(self, answer: Array) -> Array:
        return _recoded(super().in_case_layout(answer), self.output_type)

    def _operand(self, slot: str, array: Array) -> str:
        codes = super()._operand(slot, array)
        return self._scaling("DequantizeLinear", codes, self.case.infos[slot])

    def _stored(self, result: str) -> str:
        return self._scaling("QuantizeLinear", result, self.case.infos["dst"])


def onnx_forms(case: Case) -> list[OnnxModel]:
    """The case in each layout, or nothing if ONNX lacks it."""
    layouts = {False, is_nhwc(case)}
    kinds = (kind for kind in (OnnxModel, IntegerOnnxModel) if kind.supports(case))
    return [kind(case, keep_layout=keep) for kind in kinds for keep in layouts]
