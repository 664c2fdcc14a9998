"""The rules for If and Loop."""

from collections.abc import Mapping
from typing import Any

from opslib import ops
from opslib._core.sizes import largest
from opslib._core.tensor_info import INT64, TensorInfo, zero_points
from ..ir.jumps import branch, repeating
from ..ir.plan import Plan
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import lower, nested, rule_for
from .elementwise import map_into, mapped
from .indexing import check_range, fill


def _run(plan: Plan[Any], graph: ops.Graph, tensors: Mapping[str, Tensor]) -> None:
    lower(plan, graph, {slot: tensors[slot] for slot in graph._slots.inputs + graph._slots.outputs})


def copy(plan: Plan[Any], src: Tensor, dst: Tensor) -> None:
    if largest(dst.info.size):
        plan.add(Copy.of_bytes(src, dst))


@rule_for(ops.If)
@nested
def lower_if(plan: Plan[Any], op: ops.If, /, **tensors: Tensor) -> None:
    branch(
        plan,
        tensors["condition"],
        lambda: _run(plan, op.then, tensors),
        lambda: _run(plan, op.otherwise, tensors),
    )


@rule_for(ops.Loop)
@nested
def lower_loop(plan: Plan[Any], op: ops.Loop, /, **tensors: Tensor) -> None:
    infos = op._turn_infos({slot: x.info for slot, x in tensors.items()})
    own = tensors | {slot: temporary(infos[slot]) for pair in op.carried for slot in pair}
    stacked = [slot for slot in op.body._slots.outputs if own[slot] is tensors[slot]]
    for first, _ in op.carried:
        copy(plan, tensors[first], own[first])
    if op.condition is not None:
        fill(plan, count := temporary(TensorInfo((), INT64)), 0)
        for slot in (slot for slot in stacked if largest(tensors[slot].info.size)):
            fill(plan, tensors[slot], zero_points(infos[slot]))
    with repeating(plan, op.turns) as turns:
        if op.condition is not None:
            turns.stop_unless(own[op.condition])
            map_into(plan, lambda n: n + 1, [count], count)
        for slot in (*op.scanned, *stacked):
            own[slot] = turns.moving(tensors[slot].reshaped(infos[slot].shape), infos[slot].size)
        _run(plan, op.body, own)
        for first, last in op.carried:
            copy(plan, own[last], own[first])
    if op.condition is not None:
        goes_on = mapped(plan, lambda x: x.to(INT64), own[op.condition])
        fault = f"the condition still holds after {op.turns} turns, which is the bound"
        check_range(plan, op, goes_on, (1,), fault=fault)
        copy(plan, count, tensors["count"])
    for first, last in op.carried:
        copy(plan, own[first], tensors[last])
