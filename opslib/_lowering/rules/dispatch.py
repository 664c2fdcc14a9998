"""Finds an operator's rule: the function that adds its tasks to a plan."""

from collections.abc import Mapping
from typing import Any

from opslib._core.operator import Operator
from opslib._core.registry import Registry
from ..ir.plan import Plan
from ..ir.tensors import Tensor

# A rule takes the plan, the operator, and a Tensor for each slot by name.
rule_for = Registry()


def lower(plan: Plan[Any], op: Operator, tensors: Mapping[str, Tensor]) -> None:
    if any(tensors[slot].info.size for slot in op._slots.outputs):
        rule_for.of(op)(plan, op, **tensors)
