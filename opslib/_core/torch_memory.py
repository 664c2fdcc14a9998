"""Memory that belongs to PyTorch, which may move or free it while a pack still holds the tensor.

Nothing here imports PyTorch: whoever has one of its tensors has done so already.
"""

import sys
from typing import Any

import numpy as np

from .arguments import ExpectedError
from .arrays import Array, address_of


def owner_of(tensor: object) -> Any:
    """The object that owns an array's memory: for ``tensor.numpy()``, the PyTorch tensor."""
    while isinstance(tensor, np.ndarray) and tensor.base is not None:
        tensor = tensor.base
    return tensor


def is_torch_tensor(owner: object) -> bool:
    return isinstance(owner, getattr(sys.modules.get("torch"), "Tensor", ()))


def require_storage(array: Array, tensor: Any) -> None:
    """A tensor keeps its shape when its storage shrinks, and a NumPy view keeps a stale address."""
    storage = tensor.untyped_storage()
    low, high = (n - storage.data_ptr() for n in np.lib.array_utils.byte_bounds(array))
    if array.size and not (address_of(array) and low >= 0 and high <= storage.nbytes()):
        raise ExpectedError("a tensor whose storage PyTorch has not freed, shrunk or moved away")


def state_of(tensor: Any) -> tuple[object, ...]:
    """All that the checks of a pack depend on. While this stays equal, they hold."""
    if tensor.is_sparse or not tensor.is_cpu:
        return ()
    place = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_neg()


def announce_write(tensor: Any) -> None:
    """Makes autograd refuse a gradient that needs the tensor's earlier contents."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
