"""Applying a rule to every node of a model."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass

from opslib._core.operator import Operator
from opslib._errors import VaryingSizeError
from .._ir.values import Node, Value, apply_all, assign_name, in_order, request_for

# Whether nothing else reads a value. If something does, absorbing it would compute it twice.
UsedOnce = Callable[[Value], bool]
# A rule returns the values that replace a node's outputs, or None to keep them.
Rule = Callable[[Value, UsedOnce], Value | list[Value] | None]


def rewritten(outputs: Sequence[Value], rule: Rule) -> list[Value]:
    """Calls ``rule`` on each node's first output, after the node's inputs have been rewritten."""
    nodes = in_order(outputs, into=lambda node: not node.is_constant)
    nodes = [node for node in nodes if node.op is not None and not node.is_constant]
    readers = Counter([*outputs, *(x for node in nodes for x in node.inputs.values())])
    replaced: dict[Value, Value] = {}
    for node in nodes:
        node.inputs = {slot: replaced.get(x, x) for slot, x in node.inputs.items()}
        try:
            results = rule(node.outputs[0], lambda value: readers[value] <= 1)
        except VaryingSizeError:
            # A rule that would suit only some of the sizes is left out.
            results = None
        if results is None:
            continue
        new_values = results if isinstance(results, list) else [results]
        for old, new in zip(node.outputs, new_values, strict=True):
            assert old.info == new.info
            replaced[old] = new
            readers[new] += readers[old]
            assign_name(new, node.name)
    return [replaced.get(x, x) for x in outputs]


def remade(node: Node, op: Operator | None = None, /, **inputs: Value | None) -> list[Value]:
    """Rebuilds a node with another operator or some other inputs, keeping its output types."""
    chosen = op or node.op
    assert chosen is not None
    requests = {x.slot: request_for(x.info) for x in node.outputs}
    results = apply_all(chosen, **(node.inputs | inputs), **requests)
    results[0].node.name = node.name
    return results


def _signs_of_zeros(parameter: object) -> Iterator[float]:
    """Operators compare equal if one has 0.0 where the other has -0.0, but their results differ."""
    if is_dataclass(parameter):
        parameter = tuple(getattr(parameter, field.name) for field in fields(parameter))
    if isinstance(parameter, tuple):
        for part in parameter:
            yield from _signs_of_zeros(part)
    elif isinstance(parameter, int | float) and parameter == 0:
        yield math.copysign(1, parameter)


def _identity(value: Value) -> object:
    """Each layer of a model has its own copies of numbers such as 1, so those go by their bytes."""
    is_number = value.is_constant and value.info.size == 1
    return (value.info, value.data.tobytes()) if is_number else value


def merging_duplicates() -> Rule:
    """Returns a rule that merges nodes with the same operator and the same inputs."""
    known: dict[object, Node] = {}

    def merge(value: Value, used_once: UsedOnce) -> list[Value] | None:
        node = value.node
        op = node.op, *_signs_of_zeros(node.op)
        inputs = ((slot, _identity(x)) for slot, x in node.inputs.items())
        first = known.setdefault((op, *inputs, *(x.info for x in node.outputs)), node)
        return None if first is node else first.outputs

    return merge
