"""The operators that find positions. Where the data decides how many, they also give a count."""

from dataclasses import KW_ONLY, dataclass

from opslib._core.arguments import boolean, bound, non_negative, optional
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import largest, size_min
from opslib._core.tensor_info import (
    BOOL,
    FLOATS,
    INT32,
    INT64,
    QUANTIZED,
    REALS,
    UINT32,
    OutputInfo,
    TensorInfo,
)
from ._boxes import fraction
from ._checks import Layout, channels_last, layout_name, require_rank, require_type
from ._sliding import Padding, Pair, padding_form, pair
from .pooling import Pool2d

__all__ = ["ArgMaxPool2d", "InTopK", "NonMaxSuppression", "NonZero"]

_COUNT = TensorInfo((), INT64)


@dataclass(frozen=True, repr=False)
class NonZero(Operator):
    """The coordinates of the elements that are not real zero, in order, and their ``count``.

    ``indices`` has a row for each axis and a column for each element. The spare columns are 0.
    """

    _slots = Slots(outputs=("indices", "count"))

    def _infer(self, src: TensorInfo, indices: OutputInfo, count: OutputInfo) -> Infos:
        require_type(self, "src", src, plain=REALS)
        return {"indices": TensorInfo((src.ndim, src.size), INT64), "count": _COUNT}


@dataclass(frozen=True, repr=False)
class NonMaxSuppression(Operator):
    """Selects up to ``limit`` boxes in each image and class, as ONNX does.

    ``boxes`` are (images, boxes, 4): two opposite corners, or if ``centered`` a centre and two
    sides. ``scores`` are (images, classes, boxes). The first ``count`` rows of ``selected`` hold an
    image, a class and a box each, and the others are 0.
    """

    limit: int = parameter(non_negative)
    _: KW_ONLY
    iou_threshold: float = parameter(fraction, 0.0)
    score_threshold: float | None = parameter(optional(bound), None)
    centered: bool = parameter(boolean, False)

    _slots = Slots(inputs=("boxes", "scores"), outputs=("selected", "count"))

    def _infer(
        self, boxes: TensorInfo, scores: TensorInfo, selected: OutputInfo, count: OutputInfo
    ) -> Infos:
        require_rank(self, "scores", scores, 3, "(images, classes, boxes)")
        images, classes, rows = scores.shape
        if boxes.shape != (images, rows, 4):
            raise self._error("boxes", expected=f"of shape {(images, rows, 4)}", got=boxes)
        for slot, info in ("boxes", boxes), ("scores", scores):
            require_type(self, slot, info, quantized=())
        if largest(scores.size) >= 2**31:
            raise self._error("scores", expected="of fewer than 2**31 elements", got=scores)
        most = images * classes * size_min(self.limit, rows)
        return {"selected": TensorInfo((most, 3), INT64), "count": _COUNT}


@dataclass(frozen=True, repr=False)
class InTopK(Operator):
    """For each row of ``scores``, whether fewer than ``k`` exceed that of its class in ``targets``.

    It is false for a target that is out of range, or whose score is NaN.
    """

    k: int = parameter(non_negative)

    _slots = Slots(inputs=("scores", "targets"))

    def _infer(self, scores: TensorInfo, targets: TensorInfo, dst: OutputInfo) -> Infos:
        require_rank(self, "scores", scores, 2, "(rows, classes)")
        require_type(self, "scores", scores, plain=(*FLOATS, *QUANTIZED, INT32))
        require_type(self, "targets", targets, plain=(INT32, UINT32, INT64), quantized=())
        if targets.shape != scores.shape[:1]:
            raise self._error("targets", expected=f"of shape {scores.shape[:1]}", got=targets)
        return {"dst": TensorInfo(targets.shape, BOOL)}


@dataclass(frozen=True, repr=False)
class ArgMaxPool2d(Operator):
    """Max pooling as by `Pool2d`, and for each maximum ``row * width + column`` in its plane.

    Ties go to the lower index. NaN is larger than every number.
    """

    size: Pair = parameter(pair)
    _: KW_ONLY
    stride: Pair | None = parameter(optional(pair), None)
    padding: Padding = parameter(padding_form, 0)
    dilation: Pair = parameter(pair, 1)
    ceil_mode: bool = parameter(boolean, False)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(outputs=("dst", "indices"))

    def _pooling(self) -> Pool2d:
        names = "size", "stride", "padding", "dilation", "ceil_mode", "layout"
        return Pool2d("max", **{name: getattr(self, name) for name in names})

    def _infer(self, src: TensorInfo, dst: OutputInfo, indices: OutputInfo) -> Infos:
        result = self._pooling()._infer(src, OutputInfo())["dst"]
        _, height, width, _ = channels_last(src.shape, self.layout)
        if largest(height * width) >= 2**31:
            raise self._error("src", expected="of fewer than 2**31 cells in a plane", got=src)
        return {"dst": result, "indices": TensorInfo(result.shape, INT32)}
