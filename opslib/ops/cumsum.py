"""Running sums."""

from dataclasses import KW_ONLY, dataclass

from .._arguments import boolean, integer
from .._operator import ELEMENTWISE, Infos, Operator, parameter
from .._tensor_info import FLOATS, INT32, INT64, OutputInfo, TensorInfo
from ._rules import require_axis, require_type


@dataclass(frozen=True, repr=False)
class CumSum(Operator):
    """Each element plus those before it along ``axis``, or those after it if ``reverse``.

    ``exclusive`` leaves the element itself out. Integers wrap.
    """

    axis: int = parameter(integer, 0)
    _: KW_ONLY
    exclusive: bool = parameter(boolean, False)
    reverse: bool = parameter(boolean, False)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        require_type(self, "src", src, plain=(*FLOATS, INT32, INT64), quantized=())
        return {"dst": src}
