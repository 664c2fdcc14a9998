"""The tolerance of resizing."""

import numpy as np

from ..._tensor_info import scales, zero_points
from ...ops.resize import Resize
from ...reference.resampling import resized
from ...reference.values import Value, store
from .._case import Case
from .common import EPSILON, NEGLIGIBLE, Interval, magnitude, within


def resize(case: Case, slot: str) -> Interval | None:
    """A few float32 roundings. A code may differ only where those cross a tie."""
    op, src, dst = case.op, case.infos["src"], case.infos["dst"]
    assert isinstance(op, Resize)
    if op.mode == "nearest":
        return None
    real = Value(case.inputs["src"], src).real
    if src.quantization is None:
        error = 4 * EPSILON * magnitude(resized(op, src, magnitude(real), dst))
        return within(case, slot, error + NEGLIGIBLE)
    # Stored codes are mixed, so the error goes with their size and not with the real value's.
    largest = np.abs(case.inputs["src"].astype(np.int64)).max(initial=0) + abs(zero_points(src))
    exact, error = resized(op, src, real, dst), 8 * EPSILON * largest * scales(src)
    return Interval(store(exact - error, dst), store(exact + error, dst))
