"""Finds an operator's rule: the function that adds its tasks to a plan."""

from collections.abc import Callable, Mapping
from typing import Any

from opslib._core.operator import Operator, naming_the_axis, resolve
from opslib._core.registry import Registry
from opslib._core.sizes import largest
from opslib._core.tensor_info import OutputInfo
from ..ir.plan import Plan
from ..ir.tasks.control import Nested
from ..ir.tensors import Tensor, temporary

# A rule takes the plan, the operator, and a Tensor for each slot by name.
rule_for = Registry()


def lower(plan: Plan[Any], op: Operator, tensors: Mapping[str, Tensor]) -> None:
    if any(largest(tensors[slot].info.size) for slot in op._slots.outputs):
        with naming_the_axis(op, {slot: tensor.info for slot, tensor in tensors.items()}):
            rule_for.of(op)(plan, op, **tensors)


def nested(rule: Callable[..., None]) -> Callable[..., None]:
    """Marks a rule that loops or branches. It is put off until it can add to a backend's plan."""

    def add_task(plan: Plan[Any], op: Operator, /, **tensors: Tensor) -> None:
        outputs = op._slots.outputs
        inputs = tuple(slot for slot in tensors if slot not in outputs)
        sources, dst = (tuple(tensors[slot] for slot in slots) for slots in (inputs, outputs))
        plan.add(
            Nested(lambda plan, /, **own: rule(plan, op, **own), inputs + outputs, sources, dst)
        )

    return add_task


def applied(plan: Plan[Any], op: Operator, /, **given: Tensor | OutputInfo | None) -> Any:
    """Lowers another operator within a rule. Gives its output, or a tuple of them.

    An output that is not given as a tensor becomes a temporary.
    """
    tensors = {slot: x for slot, x in given.items() if isinstance(x, Tensor)}
    infos = resolve(op, {s: x.info if isinstance(x, Tensor) else x for s, x in given.items()})
    tensors = {slot: tensors.get(slot) or temporary(info) for slot, info in infos.items()}
    lower(plan, op, tensors)
    outputs = tuple(tensors[slot] for slot in op._slots.outputs)
    return outputs[0] if len(outputs) == 1 else outputs
