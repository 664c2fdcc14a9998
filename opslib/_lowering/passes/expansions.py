"""The rule for the operators that users write. It is here since it runs the passes on a graph."""

from functools import partial
from typing import Any

from opslib import ops
from opslib._core.operator import name_of, resolve
from opslib._errors import ConfigError
from ..ir.plan import Plan
from ..ir.tasks.control import Nested
from ..ir.tasks.custom import Custom
from ..ir.tensors import Tensor, temporary
from ..rules.control import copy
from ..rules.dispatch import rule_for
from .inlining import list_graph


@rule_for(ops.CustomOperator)
def lower_custom(plan: Plan[Any], op: ops.CustomOperator, /, **tensors: Tensor) -> None:
    if not op._defines("on_cpu") and not op._defines("on_cl"):
        # Its tasks then join those of the graph around it, and can be fused with them.
        _lower_expansion(op, "on_cpu and on_cl", plan, **tensors)
        return
    outputs = op._slots.outputs
    inputs = tuple(slot for slot in tensors if slot not in outputs)
    sources, dst = (tuple(tensors[slot] for slot in slots) for slots in (inputs, outputs))
    plan.add(Custom(op, inputs + outputs, sources, dst, _expand))


def _expand(plan: Plan[Any], task: Custom, missing: str) -> None:
    rule = partial(_lower_expansion, task.op, missing)
    plan.add_nested(Nested(rule, task.names, task.sources, task.dst))


def _lower_expansion(
    op: ops.CustomOperator, missing: str, plan: Plan[Any], /, **tensors: Tensor
) -> None:
    infos = {slot: tensor.info for slot, tensor in tensors.items()}
    if (graph := op._expansion(infos)) is None:
        raise ConfigError(f"{name_of(op)}: it has no expand to stand in for {missing}")
    own = {slot: tensors[slot] for slot in graph._slots.inputs + graph._slots.outputs}
    resolved = resolve(graph, {slot: infos[slot] for slot in own})
    tasks = list_graph(graph, resolved, own)
    # The graph may still read an input after it has written the output that takes its place.
    unsafe = [a for a, b in op._in_place(infos) if a in own and (a, b) not in tasks.in_place]
    for slot in dict.fromkeys(unsafe):
        copy(plan, tensors[slot], spare := temporary(infos[slot]))
        own[slot] = spare
    (list_graph(graph, resolved, own) if unsafe else tasks).hand_to(plan)
