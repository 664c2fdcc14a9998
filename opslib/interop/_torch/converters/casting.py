"""PyTorch's conversions between types, and its numbers as values."""

import numpy as np

from opslib._core.sizes import Size, largest, smallest
from opslib._core.tensor_info import FLOAT32, HALVES, INT64, DType, kind_of
from opslib._errors import ModelError
from ..._ir.forms import cast, reshape, wrapping_cast
from ..._ir.values import Value, constant

Operand = Value | float


def as_type(x: Operand, dtype: DType) -> Value:
    if not isinstance(x, Value):
        return _number(x, dtype)
    # PyTorch reaches a 16-bit float by way of float32, and so rounds twice.
    return wrapping_cast(cast(x, FLOAT32) if dtype in HALVES and x.dtype != dtype else x, dtype)


def _number(x: float, dtype: DType) -> Value:
    """Like PyTorch, it rounds a float, even to infinity."""
    if dtype.kind in "iu":
        codes = np.iinfo(dtype)
        if isinstance(x, float) or not codes.min <= smallest(x) <= largest(x) <= codes.max:
            raise ModelError(f"{x} is no {dtype}")
    if isinstance(x, Size):
        return as_type(reshape(constant([x], INT64), ()), dtype)
    with np.errstate(over="ignore"):
        wide = np.asarray(x).astype(FLOAT32 if dtype in HALVES else dtype)
        return constant(wide.astype(dtype))


def computing_type(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def is_float(x: Value) -> bool:
    return kind_of(x.dtype) == "f"
