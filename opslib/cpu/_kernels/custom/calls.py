"""The generated calls of a user's function. Each gives a step's result (see `CpuPlan`)."""

import math
from typing import NamedTuple

from opslib._core.tensor_info import INT32, INT64, UINT32, DType
from opslib.cpu._codegen import Index, Ptr, Scalar, Span, where
from opslib.cpu._codegen.system import call_address

# The results of numba's native functions besides zero: for None, and the first for an exception.
_NONE, _RAISED = -2, 1


class Given(NamedTuple):
    address: Scalar
    tensors: tuple[Ptr | None, ...]
    shapes: tuple[tuple[Scalar, ...] | None, ...]
    arguments: tuple[Scalar, ...]
    serial: Scalar

    def numbers(self, units: Span, dtypes: tuple[DType, ...]) -> list[Scalar]:
        return [x.to(dtype) for x, dtype in zip((*self.arguments, *units), dtypes, strict=True)]


class Convention(NamedTuple):
    dtypes: tuple[DType, ...]
    has_status: bool
    is_numba: bool
    takes_arrays: bool


def call(given: Given, units: Span, *, convention: Convention) -> Scalar:
    dtypes, has_status, is_numba, takes_arrays = convention
    pairs = zip(given.tensors, given.shapes, strict=True)
    tensors = [x for pair in pairs for x in (_array(*pair) if takes_arrays else [pair[0] or 0])]
    arguments = *tensors, *given.numbers(units, dtypes)
    if not is_numba:
        return _failure(
            call_address(given.address, *arguments, result=INT32 if has_status else None)
        )
    # numba's own convention starts with places for the result and for an exception.
    returned, exception = Ptr.on_stack(INT64, 1), Ptr.on_stack(INT64, 1)
    returned[0] = 0
    status = call_address(given.address, returned, exception, *arguments, result=INT32)
    own = returned[0].to(INT32) if has_status else 0
    failure = _failure(where(status.eq(_NONE) | status.eq(0), own, status))
    return where(status >= _RAISED, -exception[0], failure)


def _failure(status: Scalar) -> Scalar:
    """Zero stays zero. Any other status gains a high bit, which tells it from a failed check."""
    return status.to(UINT32).to(INT64) | status.ne(0).to(INT64) << 32


def _array(data: Ptr | None, shape: tuple[Scalar, ...] | None) -> list[Index | Ptr]:
    """No owner and no Python object, the size, an element's bytes, the data, shape and strides."""
    if data is None or shape is None:
        return [0]
    itemsize = data.dtype.itemsize
    strides = [math.prod(shape[axis + 1 :], start=itemsize) for axis in range(len(shape))]
    return [0, 0, math.prod(shape), itemsize, data, *shape, *strides]
