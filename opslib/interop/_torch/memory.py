"""Where a tensor's elements lie in its storage, and NumPy's view of them."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from opslib._core.arrays import Array
from opslib._core.tensor_info import REALS

# PyTorch's wider unsigned types have too few operators to be worth taking.
DTYPES = {getattr(torch, x.name): x for x in REALS if x.kind != "u" or x.itemsize == 1}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def is_plain(x: Any) -> bool:
    """Whether strides and an offset say all about how the tensor's elements are stored."""
    if x.layout != torch.strided or torch._C._functorch.is_functorch_wrapped_tensor(x):
        return False
    return not (x.is_nested or x.is_quantized or x.is_neg() or x.is_conj())


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of storage elements from a tensor's first element to its last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 1 + sum(steps) if all(shape) else 0


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share an address, as those of an expanded tensor do."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def storages_in(values: Any) -> set[int]:
    """Identifies the storages of all the tensors in a nested structure."""
    return {x.untyped_storage()._cdata for x in tree_leaves(values) if torch.is_tensor(x)}


def share_memory(tensors: Sequence[Any], positions: Collection[int]) -> bool:
    """Whether the storage of a tensor at one of the positions overlaps that of any other."""
    storages = [(x.untyped_storage(), n) for n, x in enumerate(tensors) if torch.is_tensor(x)]
    end_of_any = end_of_chosen = 0
    for start, nbytes, n in sorted((x.data_ptr(), x.nbytes(), n) for x, n in storages):
        if start < (end_of_any if n in positions else end_of_chosen):
            return True
        end_of_any = max(end_of_any, start + nbytes)
        end_of_chosen = start + nbytes if n in positions else end_of_chosen
    return False


class Layout(NamedTuple):
    """How the elements of a tensor are stored."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extent: int
    # The axes by decreasing stride. In this order, a channels-last tensor is C-contiguous.
    order: tuple[int, ...]
    is_dense: bool

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Layout":
        size, order = extent(shape, strides), list(range(len(shape)))
        is_dense = size == math.prod(shape) and not overlaps_itself(shape, strides)
        steps = [stride for stride, n in zip(strides, shape, strict=True) if n != 1]
        # A tensor that is not dense is copied anyway, and an expanded axis has no place of its own.
        if steps != sorted(steps, reverse=True) and all(steps):
            order.sort(key=lambda axis: -strides[axis])
        return Layout(dtype, shape, strides, size, tuple(order), is_dense)

    @staticmethod
    def of_tensor(x: Any) -> "Layout":
        return Layout.of(x.dtype, tuple(x.shape), x.stride())

    def describes(self, x: Any) -> bool:
        """Whether ``x`` has this layout and all its memory, as a storage can be shrunk."""
        needed = (x.storage_offset() + self.extent) * self.dtype.itemsize
        return bool(
            x.dtype is self.dtype
            and x.shape == self.shape
            and x.stride() == self.strides
            and x.untyped_storage().nbytes() >= needed
            and (x.data_ptr() or not self.extent)
            and not x.is_neg()
        )

    def is_aligned(self, x: Any) -> bool:
        return not x.data_ptr() % self.dtype.itemsize

    def densified(self, x: Any, *, aligned: bool = False) -> Any:
        """A tensor with the same elements and no gaps. It is ``x`` if that will do."""
        if self.is_dense and (not aligned or self.is_aligned(x)):
            return x
        return x.permute(self.order).clone(memory_format=torch.contiguous_format)

    def array_at(self, address: int) -> Array:
        """NumPy's view of a densified tensor, with its axes in order. It keeps no tensor alive."""
        shape, dtype = tuple([self.shape[axis] for axis in self.order]), DTYPES[self.dtype]
        return np.asarray(_Exported(address, shape, dtype.itemsize)).view(dtype)


class _Exported:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it ever again."""

    def __init__(self, address: int, shape: tuple[int, ...], itemsize: int) -> None:
        kind, data = f"=u{itemsize}", (address, False)
        self.__array_interface__ = {"shape": shape, "typestr": kind, "data": data, "version": 3}
