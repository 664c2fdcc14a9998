"""Where a tensor's elements lie in its storage, and NumPy's view of them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from opslib._core.arrays import Array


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
    """How the elements of a float32 tensor are stored."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    extent: int
    # The axes by decreasing stride. In this order, a channels-last tensor is C-contiguous.
    order: tuple[int, ...]
    permuted_shape: tuple[int, ...]
    is_dense: bool

    @staticmethod
    def of(x: Any) -> "Layout":
        shape, strides, order = x.shape, x.stride(), list(range(x.ndim))
        if not x.is_contiguous():
            order.sort(key=lambda axis: -strides[axis])
        size = extent(shape, strides)
        is_dense = size == x.numel() and not overlaps_itself(shape, strides)
        permuted = tuple(shape[axis] for axis in order)
        return Layout(shape, strides, size, tuple(order), permuted, is_dense)

    def describes(self, x: Any) -> bool:
        """Whether ``x`` has this layout and all its memory, as a storage can be shrunk."""
        return bool(
            x.dtype is torch.float32
            and x.shape == self.shape
            and x.stride() == self.strides
            and x.untyped_storage().nbytes() >= (x.storage_offset() + self.extent) * 4
            and x.data_ptr()
        )

    def densified(self, x: Any) -> Any:
        return x if self.is_dense else x.permute(self.order).contiguous()

    def array_of(self, x: Any) -> Array:
        """The permuted tensor as a C-contiguous array, which is a copy only if it has to be."""
        array = np.asarray(_Exported(self.densified(x.resolve_neg()), self.permuted_shape))
        return array if array.flags.aligned else array.copy()


class _Exported:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it ever again."""

    def __init__(self, x: Any, shape: tuple[int, ...]) -> None:
        self._owner, data = x, (x.data_ptr(), False)
        self.__array_interface__ = {"shape": shape, "typestr": "=f4", "data": data, "version": 3}
