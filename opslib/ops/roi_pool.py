"""Max pooling of regions of interest."""

from dataclasses import KW_ONLY, dataclass

from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, TensorInfo
from ._boxes import Scale, scale_pair
from ._rules import Layout, layout_name
from ._sliding import Pair, pair
from .roi_align import binned_result


@dataclass(frozen=True, repr=False)
class RoiPool(Operator):
    """Cuts each of ``rois``, (batch index, x1, y1, x2, y2), into ``size`` bins of ``src``.

    A roi's corners are rounded to cells, and both belong to it. A bin is the largest of the cells
    that it touches, or zero if it lies outside the map.
    """

    size: Pair = parameter(pair)
    _: KW_ONLY
    spatial_scale: Scale = parameter(scale_pair, 1.0)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(inputs=("src", "rois"))

    def _infer(self, src: TensorInfo, rois: TensorInfo, dst: OutputInfo) -> Infos:
        return {"dst": binned_result(self, src, rois, dst, self.size, self.layout)}
