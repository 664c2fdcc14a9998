"""Reads an ONNX model and walks its graph, with functions and constant branches written out."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from ..._errors import ModelError
from ...ops.graph import MAX_NODES
from .._source import Port, reading, require_operators
from .._values import Value, christen
from . import _contrib, _elementwise, _layers, _movement, _quantized, _reductions
from ._call import Call, Converter, constant_of, dtype_of

FIRST_OPSET = 7

CONVERTERS: dict[str, Converter] = {
    name: converter
    for family in (_contrib, _elementwise, _layers, _movement, _quantized, _reductions)
    for name, converter in family.CONVERTERS.items()
}

_STANDARD = ("", "ai.onnx")


class _Scope(NamedTuple):
    values: MutableMapping[str, Value]
    opset: int
    # Those of the node whose function this is.
    attributes: Mapping[str, onnx.AttributeProto]


class OnnxSource:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph, opset = model.graph, _opset_in(model.opset_import, 0)
        if not graph.output or not model.opset_import:
            raise ModelError("the model is truncated or damaged: it has no outputs or no opset")
        self._opset = opset
        # Parts of a message keep all of it in memory, weights included, so these are copies.
        self._nodes = [*map(_copied, graph.node)]
        self._functions = {(f.domain, f.name, f.overload): _copied(f) for f in model.functions}
        bodies = (node for function in self._functions.values() for node in function.node)
        require_operators(self._missing([*self._nodes, *bodies]))
        if self._operators_in(self._nodes, {}) > MAX_NODES:
            raise ModelError(f"with its functions written out, it has more than {MAX_NODES} nodes")
        last = onnx.defs.onnx_opset_version()
        if not FIRST_OPSET <= opset <= last:
            raise ModelError(f"the opset must be from {FIRST_OPSET} to {last}, got {opset}")
        self._weights = _initializers(graph)
        self.inputs = [_port(x) for x in graph.input if x.name not in self._weights]
        self.outputs = [x.name for x in graph.output]

    @staticmethod
    def of(model: onnx.ModelProto) -> "OnnxSource":
        with reading(model.graph.name or "model"):
            return OnnxSource(model)

    @staticmethod
    def read(file: Path) -> "OnnxSource":
        try:
            return OnnxSource(onnx.load(file, format="protobuf"))
        except DecodeError:
            raise ModelError("not a TFLite or ONNX model, or else truncated or damaged") from None
        except onnx.checker.ValidationError as error:
            raise ModelError(f"its external data cannot be read: {error}") from None

    def _operators_in(self, nodes: Iterable[onnx.NodeProto], known: dict[object, int]) -> int:
        total = 0
        for node in nodes:
            name = node.domain, node.op_type, node.overload
            if name in self._functions and name not in known:
                known[name] = self._operators_in(self._functions[name].node, known)
            branches = (self._operators_in(x.g.node, known) for x in node.attribute)
            total += 1 + known.get(name, 0) + sum(branches)
        return total

    def _missing(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
        for node in nodes:
            if (node.domain, node.op_type, node.overload) in self._functions:
                continue
            if (
                (name := _full_name(node)) not in CONVERTERS
                and name != "If"
                and not _is_function(name)
            ):
                yield name
            for attribute in node.attribute:
                yield from self._missing(attribute.g.node)

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        given = dict(zip((port.name for port in self.inputs), inputs, strict=True))
        scope = _Scope(self._weights | given, self._opset, {})
        self._run(self._nodes, scope)
        return [_look_up(scope, name) for name in self.outputs]

    def _run(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        for node in nodes:
            with reading(f"{node.op_type} {node.name or node.output[0]!r}"):
                results = self._results(node, scope)
                if any(node.output[len(results) :]):
                    raise ModelError(f"only its first {len(results)} outputs are supported")
                for name, result in zip(node.output, results, strict=False):
                    if name and result is not None:
                        christen(result, name)
                        scope.values[name] = result

    def _results(self, node: onnx.NodeProto, scope: _Scope) -> Sequence[Value | None]:
        attributes = {
            x.name: scope.attributes[x.ref_attr_name] if x.ref_attr_name else x
            for x in node.attribute
            if not x.ref_attr_name or x.ref_attr_name in scope.attributes
        }
        # An input that a function's caller left out has a name, but no value.
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        wanted = max(n + 1 for n, name in enumerate(node.output) if name)
        call = Call(inputs, scope.opset, {k: _plain(x) for k, x in attributes.items()}, wanted)

        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function is None and node.op_type == "If":
            branch = call.get("then_branch" if call.number(0) else "else_branch")
            inner = scope._replace(values=ChainMap(_initializers(branch), scope.values))
            self._run(branch.node, inner)
            return [_look_up(inner, output.name) for output in branch.output]
        if function is None:
            results = CONVERTERS.get(_full_name(node), lambda call: None)(call)
            if results is not None:
                return [results] if isinstance(results, Value) else results
            function = _definition(node, call, attributes)

        arguments: dict[str, Any] = dict.fromkeys(function.input)
        arguments |= zip(function.input, inputs, strict=False)
        defaults = {x.name: x for x in function.attribute_proto}
        inner = _Scope(
            arguments, _opset_in(function.opset_import, scope.opset), defaults | attributes
        )
        require_operators(self._missing(function.node))
        self._run(function.node, inner)
        return [inner.values.get(name) for name in function.output]


def _full_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _copied(message: Any) -> Any:
    return type(message).FromString(message.SerializeToString())


def _opset_in(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return next((x.version for x in imports if x.domain in _STANDARD), default)


def _initializers(graph: onnx.GraphProto) -> dict[str, Value]:
    if graph.sparse_initializer:
        raise ModelError("sparse initializers are not supported")
    return {tensor.name: constant_of(tensor) for tensor in graph.initializer}


def _port(declared: onnx.ValueInfoProto) -> Port:
    with reading(f"input {declared.name!r}"):
        if not declared.type.HasField("tensor_type"):
            raise ModelError("only tensors are supported, not sequences, maps or optional values")
        tensor = declared.type.tensor_type
        # Some exporters mark an open size with -1.
        sizes = tuple(
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?"
            for x in tensor.shape.dim
        )
        shape = sizes if tensor.HasField("shape") else None
        return Port(declared.name, shape, dtype_of(tensor.elem_type))


def _look_up(scope: _Scope, name: str) -> Value:
    if name not in scope.values:
        raise ModelError(f"nothing before it makes the tensor {name!r}")
    return scope.values[name]


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _is_function(op_type: str) -> bool:
    if not onnx.defs.has(op_type):
        return False
    schema: Any = onnx.defs.get_schema(op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)


def _definition(
    node: onnx.NodeProto, call: Call, attributes: Mapping[str, onnx.AttributeProto]
) -> onnx.FunctionProto:
    """The node in terms of simpler operators, as ONNX itself defines it."""
    schema: Any = onnx.defs.get_schema(node.op_type, call.opset)
    if versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(max(versions))
    elif versions := schema.context_dependent_function_opset_versions:
        names = [name if x else "" for name, x in zip(node.input, call.inputs, strict=True)]
        resolved = onnx.helper.make_node(node.op_type, names, node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        types = [_type_of(x).SerializeToString() for x in call.inputs]
        build = schema.get_context_dependent_function_with_opset_version
        body = build(max(versions), resolved.SerializeToString(), types)
    if not versions or not body:
        raise ModelError(f"this form of it is not supported in opset {call.opset}")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    function.attribute_proto.extend(
        x.default_value for x in schema.attributes.values() if x.default_value.type
    )
    return function


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(code, value.shape)
