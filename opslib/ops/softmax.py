"""Softmax and its logarithm."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from .._arguments import boolean, integer, positive_finite
from .._operator import ELEMENTWISE, Infos, Operator, parameter
from .._tensor_info import BYTES, OutputInfo, QuantizationInfo, TensorInfo
from ._rules import require_axis, require_type, result_like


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
