"""From operators to what a backend runs: `rules` give tasks, and `passes` improve a graph's."""

from typing import Any

from opslib import ops
from opslib._core.operator import Operator, Resolved
from .ir.plan import Plan
from .ir.tensors import Buffer, Tensor
from .passes.inlining import plan_graph
from .rules.dispatch import lower


def lower_kernel(plan: Plan[Any], op: Operator, infos: Resolved) -> None:
    """Plans ``op`` on the tensors of a kernel's own slots."""
    tensors = {slot: Tensor(Buffer(info.nbytes, slot), info) for slot, info in infos.items()}
    if isinstance(op, ops.Graph):
        plan.in_place = plan_graph(plan, op, infos, tensors)
    else:
        plan.in_place = op._in_place(infos)
        lower(plan, op, tensors)
