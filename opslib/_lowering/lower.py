"""From an operator to the tasks of a plan."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import ops
from .._operator import Infos, Operator
from . import elementwise, movement, pooling, products
from .plan import Buffer, Plan, Tensor

_LOWERINGS: dict[type, Callable[..., None]] = {
    ops.Activation: elementwise.lower_activation,
    ops.Binary: elementwise.lower_binary,
    ops.Conv2d: products.lower_conv,
    ops.Flatten: movement.lower_reshape,
    ops.FullyConnected: products.lower_fully_connected,
    ops.MatMul: products.lower_matmul,
    ops.Permute: movement.lower_permute,
    ops.Pool2d: pooling.lower_pool,
    ops.Reshape: movement.lower_reshape,
    ops.Softmax: pooling.lower_softmax,
}


def lower_kernel(plan: Plan[Any], op: Operator, infos: Infos) -> None:
    """Plans ``op`` on the tensors of a kernel's own slots."""
    tensors = {slot: Tensor(Buffer(info.nbytes, slot), info) for slot, info in infos.items()}
    lower(plan, op, tensors)


def lower(plan: Plan[Any], op: Operator, tensors: Mapping[str, Tensor]) -> None:
    if any(tensors[slot].info.size for slot in op._slots.outputs):
        lowering = next(_LOWERINGS[kind] for kind in type(op).__mro__ if kind in _LOWERINGS)
        lowering(plan, op, **tensors)
