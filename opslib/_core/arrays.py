"""Host memory: viewing callers' tensors as NumPy arrays, and allocating our own."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from opslib._errors import OutOfMemoryError
from .arguments import ExpectedError

Array = NDArray[Any]

CACHE_LINE = 64
PAGE = 4096


def as_array(tensor: Any) -> Array:
    """A view of the tensor's own memory."""
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor)
    if isinstance(tensor, np.generic):
        # Read-only, since a result that is written into a scalar would be lost.
        return np.frombuffer(tensor.tobytes(), tensor.dtype).reshape(())
    if getattr(tensor, "is_neg", bool)():
        raise ExpectedError("a tensor without a pending negation (resolve_neg makes one)")
    if hasattr(tensor, "__dlpack__"):
        try:
            if str(getattr(tensor, "dtype", "")) == "torch.bfloat16" and not tensor.requires_grad:
                # NumPy's DLPack has no bfloat16, so the bits cross as integers.
                bits = tensor.view(sys.modules["torch"].int16)
                return np.asarray(np.from_dlpack(bits).view(ml_dtypes.bfloat16))
            return np.from_dlpack(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ExpectedError(f"a host tensor that DLPack can share ({error})") from None
    try:
        return np.asarray(memoryview(tensor))
    except (TypeError, ValueError):
        raise ExpectedError(
            "a NumPy array, a DLPack tensor or a buffer (numpy.asarray makes one)"
        ) from None


def bytes_of(dense: Array) -> Array:
    """A view for Python's buffer protocol, which has no code for bfloat16."""
    return dense.reshape(-1).view(np.uint8)


def is_device_array(tensor: object) -> bool:
    # Whoever has such an array has imported its module, so nobody else pays for that import.
    module = sys.modules.get("pyopencl.array")
    return isinstance(tensor, getattr(module, "Array", ()))


def is_device_buffer(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("pyopencl"), "Buffer", ()))


def address_of(array: Array) -> int:
    return array.ctypes.data


def _aligned(allocate: Callable[..., Array], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Starts the array on a cache line, so that no vector access is split in two."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        block = allocate(nbytes + CACHE_LINE, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes of host memory") from None
    return np.ndarray(shape, dtype, block, -address_of(block) % CACHE_LINE)


aligned_empty, aligned_zeros = partial(_aligned, np.empty), partial(_aligned, np.zeros)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def even_share(total: int, most: int) -> int:
    """The size of the fewest nearly equal parts that are each at most ``most``."""
    return ceil_div(total, ceil_div(total, most))


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    # Generated code divides without a sign, so this form also serves for its values.
    return (value + (divisor - 1)) // divisor
