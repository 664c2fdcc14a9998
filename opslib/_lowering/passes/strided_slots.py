"""Slots with strides. Rules see dense stand-ins for them, which are replaced at the end."""

from collections.abc import Mapping
from typing import Any

from opslib._core.operator import Infos
from opslib._core.tensor_info import TensorInfo, byte_strides, is_strided, layout_of, packed
from ..ir.plan import Plan
from ..ir.strides import collapse, dense_strides
from ..ir.tasks.movement import Copy
from ..ir.tensors import Buffer, Tensor
from .task_list import TaskList
from .views import scatter


def slot_tensor(slot: str, info: TensorInfo) -> Tensor:
    """A dense slot's own tensor, or a temporary that stands in for a strided one."""
    return Tensor(Buffer(info.nbytes, None if is_strided(info) else slot), packed(info))


def hand_over(
    tasks: TaskList, plan: Plan[Any], infos: Infos, tensors: Mapping[str, Tensor]
) -> None:
    """Tasks that can work on a strided slot do so. For the others, its stand-in is a copy."""
    last = []
    for slot, info in infos.items():
        if not is_strided(info):
            continue
        dense, (lead, nbytes) = tensors[slot], layout_of(info).span
        home = Tensor(Buffer(nbytes, slot, lead), dense.info, lead)
        strides = tuple(stride // info.dtype.itemsize for stride in byte_strides(info))
        users = tasks.readers[dense.buffer] | tasks.writers[dense.buffer]
        axes = collapse(info.shape, dense_strides(info.shape), strides)
        if scatter(tasks, users, dense.buffer, home, axes):
            continue
        if tasks.writers[dense.buffer]:
            last.append(Copy(dense, home.strided(strides), dense_strides(info.shape)))
        else:
            plan.add(Copy(home, dense, strides))
    tasks.hand_to(plan)
    for copy in last:
        plan.add(copy)
    plan.in_place = tuple(pair for pair in tasks.in_place if _lie_alike(*map(infos.get, pair)))


def _lie_alike(source: Any, target: Any) -> bool:
    if not is_strided(source) and not is_strided(target):
        return True
    first, second = (collapse(x.shape, byte_strides(x)) for x in (source, target))
    return first == second
