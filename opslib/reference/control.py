"""The references of If and Loop."""

from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import resolve
from opslib._core.tensor_info import zero_points
from opslib._errors import OutOfRangeError
from ._run import evaluate
from ._values import Value, reference_for


@reference_for(ops.If)
def branch(op: ops.If, /, **slots: Any) -> tuple[Array, ...]:
    graph = op.then if slots["condition"].stored.item() else op.otherwise
    inputs = {slot: slots[slot] for slot in graph._slots.inputs}
    infos = resolve(graph, {slot: x.info for slot, x in inputs.items()})
    results = evaluate(graph, infos, {slot: x.stored for slot, x in inputs.items()})
    return tuple(results[slot] for slot in op._slots.outputs)


@reference_for(ops.Loop)
def loop(op: ops.Loop, /, **slots: Any) -> tuple[Array, ...]:
    given = {slot: x for slot, x in slots.items() if isinstance(x, Value)}
    infos = resolve(op.body, op._turn_infos({slot: x.info for slot, x in given.items()}))
    inputs, carried = {slot: x.stored for slot, x in given.items()}, dict(op.carried)
    stacks = {
        slot: np.full(slots[slot].shape, zero_points(infos[slot]), infos[slot].dtype)
        for slot in op.body._slots.outputs
        if slot not in carried.values()
    }
    turn = 0
    while inputs[op.condition].item() if op.condition is not None else turn < op.turns:
        if turn == op.turns:
            raise OutOfRangeError(f"Loop: the condition still holds after {op.turns} turns")
        slices = {slot: given[slot].stored[turn, ...] for slot in op.scanned}
        results = evaluate(op.body, infos, inputs | slices)
        inputs |= {first: results[last] for first, last in carried.items()}
        for slot, stack in stacks.items():
            stack[turn] = results[slot]
        turn += 1
    outputs = {last: inputs[first] for first, last in carried.items()} | stacks
    return tuple(outputs.get(slot, np.array(turn, np.int64)) for slot in op._slots.outputs)
