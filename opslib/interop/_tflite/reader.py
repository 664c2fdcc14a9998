"""Reads the tables of a TFLite model and walks its operators."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tflite

from opslib._core.arrays import Array
from opslib._core.tensor_info import OutputInfo
from opslib._errors import ModelError, listing
from opslib.ops.graph import MAX_NODES
from .._ir.forms import filled, quantized_as
from .._ir.values import Value, assign_name, constant
from .._own_operators import OwnConverter, OwnOperators, applied
from .._source import (
    Declared,
    Port,
    converters_in,
    reading,
    require_operators,
    state_name,
    supported,
)
from . import recurrent
from .call import Call, Converter, Scope, Tensor, names_in
from .control import CALLERS, subgraphs_of
from .quantization import per_tensor
from .schema import NEWEST_VERSIONS, options_of
from .tables import CustomOptions, Options, OwnOptions, RawOptions, Table, damaged, item
from .tensors import tensors_of

CONVERTERS: dict[str, Converter] = converters_in("opslib.interop._tflite.{}")

_OPERATORS, _OPTIONS = names_in(tflite.BuiltinOperator), names_in(tflite.BuiltinOptions)
_BUILTINS = set(_OPERATORS.values())
_MAX_NESTING = 16


class Operation(NamedTuple):
    name: str
    # Positions among the tensors; -1 for an optional input that is left out.
    inputs: list[int]
    outputs: list[int]
    intermediates: list[int]
    options: Options
    # What the caller has given for a custom operator.
    own: OwnConverter | None = None


class _Subgraph:
    def __init__(self, model: Table, number: int, file: bytes | Array, own: OwnOperators) -> None:
        graph = item(model["subgraphs"], number, "subgraph")
        self.tensors = [
            x if x.state is None else x._replace(state=f"{x.state}#{number}.{n}")
            for n, x in enumerate(tensors_of(graph["tensors"], model["buffers"], file))
        ]
        self.operations = [self._operation(_name_of(model, x), x, own) for x in graph["operators"]]
        self.inputs, self.outputs = (self.positions(graph[x]) for x in ("inputs", "outputs"))

    def positions(self, vector: Array, first: int = 0) -> list[int]:
        positions: list[int] = vector.tolist()
        if strays := [n for n in positions if not first <= n < len(self.tensors)]:
            raise damaged(f"it has no tensor {strays[0]}")
        return positions

    def _operation(self, name: str, operator: Table, own: OwnOperators) -> Operation:
        inputs, outputs = (
            self.positions(operator["inputs"], first=-1),
            self.positions(operator["outputs"]),
        )
        if not outputs and name not in ("ASSIGN_VARIABLE", *CALLERS):
            raise damaged(f"a {name} has no outputs")
        with reading(self._place(name, outputs)):
            is_recurrent = name in recurrent.CONVERTERS
            if operator["mutating_variable_inputs"].any() and not is_recurrent:
                raise ModelError("Operator.mutating_variable_inputs is not supported")
            intermediates = self.positions(operator["intermediates"]) if is_recurrent else []
            converter = None if name in _BUILTINS else own.get(name.removeprefix("custom "))
            options = _options(name, operator, is_own=converter is not None)
            operator.require_all_read()
        return Operation(name, inputs, outputs, intermediates, options, converter)

    def _place(self, name: str, outputs: Sequence[int]) -> str:
        return f"{name} {self.tensors[outputs[0]].name!r}" if outputs else name

    def run(self, inputs: Sequence[Value], outputs: Sequence[int], scope: Scope) -> list[Value]:
        if len(inputs) != len(self.inputs):
            raise ModelError(f"a subgraph takes {len(self.inputs)} inputs, got {len(inputs)}")
        values = dict(zip(self.inputs, inputs, strict=True))

        def value(position: int) -> Value:
            tensor = self.tensors[position]
            if tensor.state is not None and tensor.state in scope.variables:
                return scope.variables[tensor.state]
            if (found := values.get(position, tensor.data)) is None:
                raise ModelError(f"nothing before it makes the tensor {tensor.name!r}")
            return found

        for operation in self.operations:
            with reading(self._place(operation.name, operation.outputs)):
                call = Call(
                    [None if n < 0 else value(n) for n in operation.inputs],
                    operation.options.unread(),
                    [None if n < 0 else self.tensors[n] for n in operation.inputs],
                    [self.tensors[n] for n in operation.outputs],
                    [self.tensors[n] for n in operation.intermediates],
                    scope,
                )
                values |= zip(operation.outputs, _results(operation, call), strict=True)
        return [*map(value, outputs)]


def _results(operation: Operation, call: Call) -> list[Value]:
    if operation.own is None:
        found = CONVERTERS[operation.name](call)
        call.require_all_read()
    else:
        assert isinstance(call.options, OwnOptions)
        requests = [
            OutputInfo(x.dtype, x.quantization) if x.quantization else None for x in call.outputs
        ]
        found = applied(operation.own, call.options, call.inputs, requests)
    results = [found] if isinstance(found, Value) else found
    if len(results) != len(call.outputs):
        raise ModelError(f"it makes {len(results)} outputs, but lists {len(call.outputs)}")
    for x, tensor in zip(results, call.outputs, strict=True):
        if x.dtype != tensor.dtype:
            raise ModelError(f"it makes {x.dtype}, but {tensor.name!r} is {tensor.dtype}")
        assign_name(x, tensor.name)
    return [quantized_as(x, y.quantization) for x, y in zip(results, call.outputs, strict=True)]


class TfliteSource:
    """The subgraph of one of a TFLite file's signatures, or else its first."""

    def __init__(self, file: bytes | Array, signature: str | None, own: OwnOperators) -> None:
        model = Table("Model", file, 0)
        supported("the schema version", model["version"], [3])
        chosen = _signature(model, signature)
        self._main, self._handles = chosen["subgraph_index"] if chosen else 0, list[str]()
        numbers = _reachable(model, self._main)
        operators = (x for n in numbers for x in model["subgraphs"][n]["operators"])
        names = {_name_of(model, x) for x in operators}
        if replaced := names & _BUILTINS & own.keys():
            raise ModelError(f"only custom operators can be given, but {min(replaced)} is built in")
        require_operators(
            x for x in names - CONVERTERS.keys() if x.removeprefix("custom ") not in own
        )
        self._graphs = {n: _Subgraph(model, n, file, own) for n in numbers}
        main = self._graphs[self._main]
        aliases, ends = (
            [(x["name"], x["tensor_index"]) for x in chosen[side]] if chosen else []
            for side in ("inputs", "outputs")
        )
        self._outputs = main.positions(np.array([n for _, n in ends])) if chosen else main.outputs
        if not self._outputs:
            raise damaged("it has no outputs")
        model.require_all_read()

        self.inputs: list[Port] = []
        for n, x in ((n, main.tensors[n]) for n in main.inputs):
            name = next((alias for alias, position in aliases if position == n), x.name)
            # A stripped model has no names, but shapes are given by name.
            name = (
                f"{name}#{len(self.inputs)}"
                if any(port.name == name for port in self.inputs)
                else name
            )
            # LiteRT lets a caller resize any input.
            self.inputs.append(Port(name, x.shape, x.dtype, x.quantization, is_strict=False))
        self.outputs = [name for name, _ in ends] or [main.tensors[n].name for n in self._outputs]
        self._variables = self._first_values()
        self.states: dict[str, Value] = {}
        for name, value in self._variables.items():
            self.states[
                state_name(name, [*self.outputs, *(x.name for x in self.inputs), *self.states])
            ] = value

    def _first_values(self) -> dict[str, Value]:
        """Variable tensors start at real zero, and other variables as CALL_ONCE leaves them."""
        variables = {
            x.state: _zeros(x)
            for graph in self._graphs.values()
            for n, x in enumerate(graph.tensors)
            if x.state is not None and n not in graph.inputs
        }
        onces = (
            x for graph in self._graphs.values() for x in graph.operations if x.name == "CALL_ONCE"
        )
        for number in dict.fromkeys(n for x in onces for n in subgraphs_of(x.name, x.options)):
            self._run(number, [], variables)
        return variables

    def declared_outputs(self) -> list[Declared]:
        tensors = (self._graphs[self._main].tensors[n] for n in self._outputs)
        return [Declared(x.dtype, x.quantization, x.shape) for x in tensors]

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        count = len(self.inputs)
        variables = dict(zip(self._variables, inputs[count:], strict=True))
        outputs = self._run(self._main, inputs[:count], variables, self._outputs)
        for name, first in self._variables.items():
            if variables[name].info != first.info:
                raise ModelError(
                    f"the variable {name!r} turns from {first.info} to {variables[name].info}"
                )
        return [*outputs, *(variables[name] for name in self._variables)]

    def _run(
        self,
        number: int,
        inputs: Sequence[Value],
        variables: dict[str, Value],
        outputs: Sequence[int] = (),
    ) -> list[Value]:
        graph = self._graphs[number]
        return graph.run(
            inputs,
            outputs or graph.outputs,
            Scope(variables, self._run, self._handles, self._handed_on),
        )

    def _handed_on(self, number: int) -> set[int]:
        pairs = zip(self._graphs[number].inputs, self._graphs[number].outputs, strict=False)
        return {n for n, (first, last) in enumerate(pairs) if first == last}


def _zeros(tensor: Tensor) -> Value:
    zero = per_tensor(tensor.quantization, "a variable")[1] if tensor.quantization else 0
    return filled(tensor.shape, constant(zero, tensor.dtype, tensor.quantization))


def _signature(model: Table, key: str | None) -> Table | None:
    # These copies go unchecked, as a signature that is not chosen cannot affect a result.
    known = {x["signature_key"]: x for x in (x.unread() for x in model["signature_defs"])}
    if key is not None and key not in known:
        raise ModelError(f"it has no signature {key!r}; it has {listing(list(known)) or 'none'}")
    return None if key is None else known[key]


def _reachable(model: Table, first: int) -> list[int]:
    """The numbers of a subgraph and of all that it calls."""
    found, level = {first: None}, Counter([first])
    for _ in range(_MAX_NESTING):
        callers, level = level, Counter()
        for number, times in callers.items():
            for operator in item(model["subgraphs"], number, "subgraph")["operators"]:
                if (name := _name_of(model, operator)) in CALLERS:
                    for callee in subgraphs_of(name, _options(name, operator)):
                        level[callee] += times
        if not level:
            return list(found)
        if level.total() > MAX_NODES:
            break
        found |= dict.fromkeys(level)
    raise ModelError(f"its subgraphs call themselves, or nest over {_MAX_NESTING} deep")


def _name_of(model: Table, operator: Table) -> str:
    code = item(model["operator_codes"], operator["opcode_index"], "operator code")
    # Old files have only the first field, which stops at 127, and some have only the second.
    number = max(code["deprecated_builtin_code"], code["builtin_code"])
    name, custom = _OPERATORS.get(number, f"builtin number {number}"), code["custom_code"]
    if name == "CUSTOM":
        name = f"custom {custom}" if custom in _BUILTINS else custom
    is_known = code["version"] <= NEWEST_VERSIONS.get(name, 1) or name not in CONVERTERS
    return name if is_known else f"{name} version {code['version']}"


def _options(name: str, operator: Table, *, is_own: bool = False) -> Options:
    wanted, number = options_of(name), operator["builtin_options_type"]
    found = _OPTIONS.get(number, f"number {number}")
    table = operator.union("builtin_options", wanted or found)
    # Writers leave out a table of defaults, and give any empty one to an operator that has none.
    if found != wanted and not (table.is_empty and (wanted is None or not number)):
        raise ModelError(f"it takes {wanted or 'no options'}, but has options of type {found}")
    if name in _BUILTINS:
        return table
    data = operator["custom_options"].tobytes()
    if is_own:
        return OwnOptions.of(data)
    return RawOptions(data) if name == "Convolution2DTransposeBias" else CustomOptions(data)
