"""Matrix products with 16-bit weights. The block kernel keeps those at 16 bits in memory."""

from opslib._core.sizes import varies
from opslib._core.tensor_info import HALVES
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, pitch_of
from opslib._lowering.rules.movement import permuted
from opslib.cpu._plan import CpuPlan

_BLOCK = 32


def suits_halves(task: Product) -> bool:
    """Smaller weights would mostly be padding there, and take little memory anyway."""
    is_plain = (
        task.is_matrix and task.groups == 1 and task.weights.shape[0] == 1 == task.src.shape[0]
    )
    if not is_plain or task.weights.dtype not in HALVES or varies(task.weights.shape):
        return False
    return task.src.shape[-1] >= 2 * _BLOCK and task.dst.shape[-1] >= _BLOCK


def plan_halves(plan: CpuPlan, task: Product) -> None:
    def matrix(x: Tensor) -> Tensor:
        return x.start(x.dtype).viewed(x.shape[2:]).strided((pitch_of(x), 1))

    with plan.packing():
        weights = task.weights if task.depth_is_last else permuted(plan, task.weights, (0, 2, 1))
    block_task = BlockProduct(
        *(matrix(task.src), weights.viewed(weights.shape[1:]), None, None, task.bias),
        dst=matrix(task.dst),
        epilogue=task.epilogue,
        bits=16,
        block=_BLOCK,
        quantizes_src=False,
    )
    plan.add(block_task)
