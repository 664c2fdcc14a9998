"""Finds an operator's rule: the function that adds its tasks to a plan."""

from collections.abc import Mapping
from typing import Any

from opslib._core.operator import Operator, naming_the_axis
from opslib._core.registry import Registry
from opslib._core.sizes import largest
from ..ir.plan import Plan
from ..ir.tensors import Tensor

# A rule takes the plan, the operator, and a Tensor for each slot by name.
rule_for = Registry()


def lower(plan: Plan[Any], op: Operator, tensors: Mapping[str, Tensor]) -> None:
    if any(largest(tensors[slot].info.size) for slot in op._slots.outputs):
        with naming_the_axis(op, {slot: tensor.info for slot, tensor in tensors.items()}):
            rule_for.of(op)(plan, op, **tensors)
