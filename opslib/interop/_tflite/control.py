"""TFLite's variables, branches and loops. A branch or a turn gives all variables as results too."""

from collections.abc import Sequence
from typing import Any

from opslib._errors import ModelError
from .._ir.control import Turn, branch, loop
from .._ir.forms import quantized_as
from .._ir.values import Value, constant
from .._source import supported
from .call import Call, Converter

# The options of these operators name subgraphs, for these roles.
CALLERS = {"CALL_ONCE": ["init"], "IF": ["then", "else"], "WHILE": ["cond", "body"]}


def subgraphs_of(name: str, options: Any) -> list[int]:
    return [options[f"{role}_subgraph_index"] for role in CALLERS[name]]


def _handle(call: Call) -> Value:
    name, handles = (
        "/".join(filter(None, (call.options["container"], call.options["shared_name"]))),
        call.scope.handles,
    )
    if name not in handles:
        handles.append(name)
    return constant(handles.index(name), call.outputs[0].dtype)


def _variable(call: Call) -> str:
    supported("the handle", number := call.integer(0), range(len(call.scope.handles)))
    return call.scope.handles[number]


def _read(call: Call) -> Value:
    if (name := _variable(call)) not in call.scope.variables:
        raise ModelError(f"nothing before it assigns the variable {name!r}")
    return call.scope.variables[name]


def _assign(call: Call) -> list[Value]:
    call.scope.variables[_variable(call)] = quantized_as(call[1], None)
    return []


def _once(call: Call) -> list[Value]:
    """The reader has run its subgraph already, to find the first states."""
    subgraphs_of("CALL_ONCE", call.options)
    return []


def _run(call: Call, number: int, values: Sequence[Value]) -> list[Value]:
    """Both ``values`` and the results end with the variables."""
    names, count = list(call.scope.variables), len(values) - len(call.scope.variables)
    variables = dict(zip(names, values[count:], strict=True))
    return [
        *call.scope.run(number, values[:count], variables),
        *(variables[name] for name in names),
    ]


def _finished(call: Call, results: list[Value]) -> list[Value]:
    count = len(results) - len(call.scope.variables)
    call.scope.variables.update(zip(list(call.scope.variables), results[count:], strict=True))
    return results[:count]


def _if(call: Call) -> list[Value]:
    values, (then, otherwise) = (
        [*call.operands[1:], *call.scope.variables.values()],
        subgraphs_of("IF", call.options),
    )
    return _finished(
        call, branch(call[0], lambda way: _run(call, then if way else otherwise, values))
    )


def _while(call: Call) -> list[Value]:
    firsts, (test, step) = (
        [*call.operands, *call.scope.variables.values()],
        subgraphs_of("WHILE", call.options),
    )
    # A constant that the body hands on as it is, such as a weight or a handle, stays a constant.
    changing = [
        n for n, x in enumerate(firsts) if not x.is_constant or n not in call.scope.handed_on(step)
    ]

    def merged(carried: Sequence[Value]) -> list[Value]:
        new = dict(zip(changing, carried, strict=True))
        return [new.get(n, x) for n, x in enumerate(firsts)]

    def turn(values: Sequence[Value]) -> Turn:
        if len(values) != len(firsts) or not (flags := _run(call, test, values)):
            raise ModelError("its body must have as many outputs as inputs, and its condition one")
        # The condition may assign variables too.
        count = len(call.scope.variables)
        values = [*values[: len(values) - count], *flags[len(flags) - count :]]
        return Turn(flags[0], [values[n] for n in changing])

    def body(number: Value, carried: Sequence[Value], slices: Sequence[Value]) -> Turn:
        return turn(_run(call, step, merged(carried)))

    return _finished(call, merged(loop(body, None, turn(firsts))))


CONVERTERS: dict[str, Converter] = {
    "ASSIGN_VARIABLE": _assign,
    "CALL_ONCE": _once,
    "IF": _if,
    "READ_VARIABLE": _read,
    "VAR_HANDLE": _handle,
    "WHILE": _while,
}
