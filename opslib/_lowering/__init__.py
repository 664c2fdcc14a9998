"""From operators to what a backend runs: `rules` give tasks, and `passes` improve a graph's."""

from typing import Any

from opslib import ops
from opslib._core.operator import Operator, Resolved
from opslib._core.tensor_info import is_strided
from .ir.plan import Plan
from .passes import expansions  # noqa: F401
from .passes.inlining import list_graph
from .passes.strided_slots import hand_over, slot_tensor
from .passes.task_list import TaskList
from .rules.dispatch import lower


def lower_kernel(plan: Plan[Any], op: Operator, infos: Resolved) -> None:
    """Plans ``op`` on the tensors of a kernel's own slots."""
    tensors = {slot: slot_tensor(slot, info) for slot, info in infos.items()}
    if isinstance(op, ops.Graph):
        hand_over(list_graph(op, infos, tensors), plan, infos, tensors)
    elif any(map(is_strided, infos.values())):
        tasks = TaskList(tensor.buffer for tensor in tensors.values())
        tasks.in_place = op._in_place(infos)
        tasks.begin_node(None, op, infos)
        lower(tasks, op, tensors)
        hand_over(tasks, plan, infos, tensors)
    else:
        plan.in_place = op._in_place(infos)
        lower(plan, op, tensors)
