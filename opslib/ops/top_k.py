"""The largest or smallest elements along an axis."""

from dataclasses import KW_ONLY, dataclass

from .._arguments import boolean, integer, non_negative
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import FLOATS, INT32, INT64, QUANTIZED, UINT32, UINT64, OutputInfo, TensorInfo
from ._rules import require_axis, require_type

PLAIN = (*FLOATS, *QUANTIZED, INT32, UINT32, INT64, UINT64)


@dataclass(frozen=True, repr=False)
class TopK(Operator):
    """The ``k`` largest or smallest elements along ``axis``, the best first, and their positions.

    Ties go to the lower position. NaN is larger than every number.
    """

    k: int = parameter(non_negative)
    _: KW_ONLY
    axis: int = parameter(integer, -1)
    largest: bool = parameter(boolean, True)

    _slots = Slots(outputs=("values", "indices"))

    def _infer(self, src: TensorInfo, values: OutputInfo, indices: OutputInfo) -> Infos:
        require_type(self, "src", src, plain=PLAIN)
        require_axis(self, "src", src, self.axis)
        if not self.k <= src.shape[self.axis] < 2**31:
            expected = f"from {self.k} to 2**31 - 1 long on axis {self.axis}"
            raise self._error("src", expected=expected, got=src)
        shape = list(src.shape)
        shape[self.axis] = self.k
        return {
            "values": TensorInfo(shape, src.dtype, src.quantization),
            "indices": TensorInfo(shape, INT32),
        }
