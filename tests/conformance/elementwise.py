"""NNAPI's further element-wise operations in terms of opslib's operators."""

from functools import partial

from opslib import ops
from .nnapi import Call, activation, binary, with_two


def prelu(call):
    return call.run(ops.Binary("prelu"), lhs=call.tensor("input"), rhs=call.tensor("alpha"))


def compare(relation, call):
    return with_two(ops.Compare(relation), call)


def select(call):
    condition, lhs, rhs = map(call.tensor, ("condition", "a", "b"))
    return call.run(ops.Select(), condition=condition, lhs=lhs, rhs=rhs)


OPERATIONS = {
    "PRELU": prelu,
    "POW": partial(binary, "pow"),
    "SELECT": select,
    **{name: partial(activation, name.lower()) for name in ("RSQRT", "EXP", "LOG", "NEG", "FLOOR")},
    **{
        name: partial(compare, name.lower())
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    },
}

NNAPI = {
    name: lambda backend, case, operation=operation: operation(Call(backend, case))
    for name, operation in OPERATIONS.items()
}
