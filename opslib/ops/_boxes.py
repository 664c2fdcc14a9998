"""Rules about boxes that the detection operators share."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from opslib._core.arguments import ExpectedError, choice, finite, positive_finite, several
from opslib._core.operator import Operator
from opslib._core.tensor_info import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOATS,
    UINT16,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
)

Convention = Literal["acl", "caffe2", "nnapi"]
Scale = float | tuple[float, float]

EIGHTHS = QuantizationInfo(0.125)
MAX_BOXES = 2**31 - 1

convention_name = choice(get_args(Convention))
scale_pair = several(positive_finite, 2)

_BOX_TYPES = "float32, float16, bfloat16, or uint16 with QuantizationInfo(0.125)"
# A batch index has the coordinates' dtype, which holds only this many integers exactly.
_MAX_IMAGES = {FLOAT32: 2**24, FLOAT16: 2**11, BFLOAT16: 2**8, UINT16: 2**16}


class Geometry(NamedTuple):
    """The details in which the box conventions differ."""

    # Whether x2 names a box's last pixel, so that its width is x2 - x1 + 1.
    counts_pixels: bool
    # Subtracted from a decoded x2 and y2.
    corner_correction: int
    max_size_delta: float
    # Whether an IoU of exactly the threshold, or a side of exactly min_size, removes a box.
    drops_equal: bool
    scales_min_size: bool
    # Whether quantized proposals are rounded before suppression, and not only after it.
    rounds_early: bool


GEOMETRIES: dict[Convention, Geometry] = {
    "acl": Geometry(True, 0, math.log(1000 / 16), False, True, True),
    "caffe2": Geometry(True, 1, math.log(1000 / 16), False, True, False),
    "nnapi": Geometry(False, 0, math.inf, True, False, False),
}


def fraction(value: Any) -> float:
    if not 0 <= (result := finite(value)) <= 1:
        raise ExpectedError("a number from 0 to 1")
    return result


def length(value: Any) -> float:
    if (result := finite(value)) < 0:
        raise ExpectedError("a finite number from 0 up")
    return result


def _holds_boxes(info: TensorInfo | OutputInfo) -> bool:
    if info.quantization is None:
        return info.dtype in FLOATS
    return info.dtype == UINT16 and info.quantization == EIGHTHS


def require_boxes(
    op: Operator, slot: str, info: TensorInfo, widths: Sequence[int], axes: str
) -> None:
    """Requires a matrix of pixel coordinates, whose width is one of ``widths``."""
    if info.ndim != 2 or info.shape[1] not in widths:
        raise op._error(slot, expected=f"of shape {axes}", got=info)
    if not _holds_boxes(info):
        raise op._error(slot, expected=_BOX_TYPES, got=info)


def require_image_sizes(op: Operator, info: TensorInfo, images: int | None) -> None:
    rows = "images" if images is None else images
    axes = f"({rows}, 2) or ({rows}, 3): height, width and an optional scale for each image"
    require_boxes(op, "image_sizes", info, (2, 3), axes)
    if images not in (None, info.shape[0]):
        raise op._error("image_sizes", expected=f"of shape {axes}", got=info)


def require_indexable(op: Operator, slot: str, images: int, rois: TensorInfo) -> None:
    if images > (most := _MAX_IMAGES[rois.dtype]):
        expected = f"for at most {most} images, which a {rois.dtype} batch index tells apart"
        raise op._error(slot, expected=expected, got=images)


def box_result(
    op: Operator, slot: str, shape: Sequence[int], request: OutputInfo, like: TensorInfo
) -> TensorInfo:
    """Boxes of the requested type, or else of the type of ``like``."""
    dtype = like.dtype if request.dtype is None else request.dtype
    result = OutputInfo(dtype, EIGHTHS if dtype == UINT16 else None)
    if not _holds_boxes(result):
        raise op._error(slot, expected=_BOX_TYPES, got=request)
    return TensorInfo(shape, dtype, result.quantization)
