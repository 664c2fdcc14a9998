"""Reads an ONNX model and walks its graph, with its functions written out."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from opslib._core.arrays import Array
from opslib._core.tensor_info import INT64
from opslib._errors import ModelError, as_out_of_memory
from opslib.ops.graph import MAX_NODES
from .._ir.forms import widened
from .._ir.values import Value, assign_name, constant
from .._mapping import contents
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
from . import _attention, _contrib, _creation, _decoding, _spectral
from ._call import Call, Converter, counted
from ._definitions import WITHOUT_NEGATIVE_INDICES, definition, has_definition, narrowed
from ._fields import check_fields
from ._peepholes import FUSED_OPERATORS, fused
from ._schemas import as_parameter, by_name, plain, standard_schema
from ._tensors import NIBBLES, constant_of, dtype_of, load_external_data
from ._wire import without_weights

FIRST_OPSET = 7
# Functions and branches are walked by recursion, which must stay within Python's limit.
_MAX_NESTING = 100
# This odd number spreads seeds apart, so that adding a count to one gives no other.
_SEED_FACTOR = 0x5851F42D4C957F2D

CONVERTERS: dict[str, Converter] = (
    converters_in("opslib.interop.onnx._{}")
    | _attention.CONVERTERS
    | _decoding.CONVERTERS
    | _contrib.CONVERTERS
    | _creation.CONVERTERS
    | _spectral.CONVERTERS
)

_STANDARD = ("", "ai.onnx")


class _Scope(NamedTuple):
    # An input that a function's caller left out has a name, but no value.
    values: ChainMap[str, Value | None]
    opset: int
    # The attributes of the node that called the current function, which its body may refer to.
    attributes: Mapping[str, onnx.AttributeProto]
    # The seed of this run and of this turn of any loop, and a count of the draws so far.
    seed: Value
    draws: Iterator[int]
    allows_negative: bool = True


class OnnxSource:
    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path | None = None,
        weights: Mapping[int, Array] = {},
        own: Mapping[str, OwnConverter] = {},
    ) -> None:
        """External data is read from ``folder``. ``weights`` is what `without_weights` took out."""
        graph = model.graph
        # ONNX's own messages write the domain with two colons.
        self._own = {name.replace("::", "."): converter for name, converter in own.items()}
        if not graph.output or not model.opset_import:
            raise ModelError("the model is truncated or damaged: it has no outputs or no opset")
        check_fields(model)
        if any(x.ref_attr_name for node in graph.node for x in node.attribute):
            raise ModelError("an attribute refers to that of a function, outside any function")
        if folder is not None:
            weights = {**weights, **load_external_data(model, folder)}
        # A part of a protobuf message keeps the whole in memory, weights included, so copy them.
        self._nodes = [*map(_copied, graph.node)]
        self._functions = {(f.domain, f.name, f.overload): _copied(f) for f in model.functions}
        if len(self._functions) < len(model.functions):
            raise ModelError("two of its functions have the same name")
        bodies = (node for function in self._functions.values() for node in function.node)
        require_operators(self._missing(everything := [*self._nodes, *bodies]))
        if self._size_and_depth(self._nodes, {}, 0)[0] > MAX_NODES:
            raise ModelError(f"with its functions written out, it has more than {MAX_NODES} nodes")
        self._opset = _opset_in(model.opset_import, 0)
        supported("the IR version", model.ir_version, range(onnx.IR_VERSION + 1))
        self._weights = _initializers(graph, weights)
        self._nibbles = {self._weights[x.name] for x in graph.initializer if x.data_type in NIBBLES}
        self.inputs = [_port(x) for x in graph.input if x.name not in self._weights]
        self.outputs = [x.name for x in graph.output]
        self.states: dict[str, Value] = {}
        if _draws(everything):
            names = [*self.outputs, *(x.name for x in self.inputs)]
            self.states[state_name("seed", names)] = constant(0, INT64)
        self._output_types = [x.type.tensor_type.elem_type for x in graph.output]
        self._output_shapes = {x.name: _shape_of(x) for x in graph.output}

    @staticmethod
    def read(file: Path | bytes, own: OwnOperators) -> "OnnxSource":
        data = file if isinstance(file, bytes) else contents(file)
        data, weights = (data, {}) if isinstance(data, bytes) else without_weights(data)
        try:
            model = onnx.load_from_string(data)
        except DecodeError:
            raise ModelError("not a TFLite or ONNX model, or else truncated or damaged") from None
        return OnnxSource(
            model, None if isinstance(file, bytes) else file.absolute().parent, weights, own
        )

    def declared_outputs(self) -> list[Declared]:
        pairs = zip(self._output_types, map(self._output_shapes.get, self.outputs), strict=True)
        return [Declared(dtype_of(code) if code else None, None, shape) for code, shape in pairs]

    def _size_and_depth(
        self, nodes: Iterable[onnx.NodeProto], known: dict[object, tuple[int, int]], depth: int
    ) -> tuple[int, int]:
        """Returns the node count and nesting depth once functions and branches are inlined."""
        total = height = 0
        for node in nodes if depth <= _MAX_NESTING else ():
            name = node.domain, node.op_type, node.overload
            graphs = [x.g for x in node.attribute if x.HasField("g")]
            inner = [self._size_and_depth(x.node, known, depth + 1) for x in graphs]
            if function := self._functions.get(name):
                # A graph passed to a function could be made to run inside itself forever.
                if graphs or any(x.HasField("g") for x in function.attribute_proto):
                    raise ModelError("a graph as the attribute of a function is not supported")
                if name not in known:
                    known[name] = self._size_and_depth(function.node, known, depth + 1)
                inner.append(known[name])
            total += 1 + sum(count for count, _ in inner)
            height = max([height, *(1 + below for _, below in inner)])
        if depth + height > _MAX_NESTING:
            raise ModelError(f"its functions call themselves, or nest over {_MAX_NESTING} deep")
        return total, height

    def _missing(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
        for node in nodes:
            if (node.domain, node.op_type, node.overload) in self._functions or self._own_for(node):
                continue
            name = _full_name(node)
            if name not in CONVERTERS and not has_definition(name):
                yield name
            supported(f"{name}: the overload", node.overload, [""])
            for attribute in node.attribute:
                yield from self._missing(attribute.g.node)

    def _own_for(self, node: onnx.NodeProto) -> OwnConverter | None:
        """A name without its domain serves too, unless it is also one of ONNX's."""
        short = None if onnx.defs.has(node.op_type) else self._own.get(node.op_type)
        return self._own.get(_full_name(node), short)

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        seed = inputs[-1] if self.states else constant(0, INT64)
        scope = _Scope(ChainMap({**self._weights}), self._opset, {}, seed, count())
        for port, x in zip(self.inputs, inputs, strict=False):
            _define(scope.values, port.name, x)
        with as_out_of_memory("a constant of the model"):
            self._run(self._nodes, scope)
        results = [_look_up(scope, name) for name in self.outputs]
        self._refuse_nibbles(results)
        for name, code, y in zip(self.outputs, self._output_types, results, strict=True):
            if y is None or (code and dtype_of(code) != y.dtype):
                raise ModelError(f"nothing makes the output {name!r} in the type that is declared")
        return [y for y in results if y] + [seed + 1] * len(self.states)

    def _refuse_nibbles(self, values: Iterable[Value | None]) -> None:
        if not self._nibbles.isdisjoint(values):
            raise ModelError("4-bit integers are supported only where they are dequantized")

    def _run(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> None:
        # A fused group would hide an operator that the caller has replaced.
        listed = [*nodes]
        is_replaced = self._own.keys() & FUSED_OPERATORS
        for node in listed if is_replaced else fused(listed):
            with reading(f"{node.op_type} {node.name or next(iter(node.output), '')!r}"):
                if not any(node.output):
                    raise ModelError("it has no output")
                results = self._results(node, scope)
                if any(node.output[len(results) :]):
                    raise ModelError(f"only its first {len(results)} outputs are supported")
                for name, result in zip(node.output, results, strict=False):
                    if name and result is not None:
                        assign_name(result, name)
                        _define(scope.values, name, result)

    def _results(self, node: onnx.NodeProto, scope: _Scope) -> Sequence[Value | None]:
        attributes = {
            name: scope.attributes[x.ref_attr_name] if x.ref_attr_name else x
            for name, x in by_name(node.attribute).items()
            if not x.ref_attr_name or x.ref_attr_name in scope.attributes
        }
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        if (converter := self._own_for(node)) is not None:
            self._refuse_nibbles(inputs)
            return applied(converter, {k: as_parameter(x) for k, x in attributes.items()}, inputs)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            declared = [*function.attribute, *(x.name for x in function.attribute_proto)]
            for name in attributes:
                supported("the attribute", name, declared)
            return self._expand(function, inputs, attributes, scope)

        name = _full_name(node)
        schema = _contrib.SCHEMAS.get(name) or standard_schema(name, scope.opset)
        schema.check(inputs, attributes)
        if node.op_type not in ("DequantizeLinear", "GatherBlockQuantized"):
            self._refuse_nibbles(inputs)
        call = Call(
            inputs,
            scope.opset,
            {key: plain(x) for key, x in attributes.items()},
            {key: x.default for key, x in schema.attributes.items()},
            [*map(bool, node.output)],
            allows_negative=scope.allows_negative,
            has_nibbles=not self._nibbles.isdisjoint(inputs[:1]),
            declared=[self._output_shapes.get(name) for name in node.output],
            run=partial(self._subgraph, scope, name),
            draw=partial(self._drawn, scope),
        )
        if name in CONVERTERS and (results := CONVERTERS[name](call)) is not None:
            call.require_all_read()
            return [results] if isinstance(results, Value) else results

        # ONNX defines the operator in many steps, and float16 would round or overflow in each.
        wide = [x and widened(x) for x in inputs]
        function = definition(node, scope.opset, wide, attributes)
        inner = scope._replace(allows_negative=name not in WITHOUT_NEGATIVE_INDICES)
        return narrowed(name, scope.opset, inputs, self._expand(function, wide, attributes, inner))

    def _drawn(self, scope: _Scope) -> Value:
        if not self.states:
            raise ModelError("it is defined by a random operator, which is not supported")
        return scope.seed * _SEED_FACTOR + next(scope.draws)

    def _subgraph(
        self, scope: _Scope, owner: str, graph: onnx.GraphProto, inputs: Sequence[Value]
    ) -> list[Value]:
        if any(x.data_type in NIBBLES for x in graph.initializer):
            raise ModelError("a graph within a node cannot have 4-bit initializers")
        names = [x.name for x in counted("the graph's inputs", graph.input, len(inputs))]
        values = scope.values.new_child(
            {**_initializers(graph), **dict(zip(names, inputs, strict=True))}
        )
        if owner == "Scan" and _draws(graph.node):
            raise ModelError("a random operator within a Scan is not supported")
        seed = scope.seed * _SEED_FACTOR + inputs[0] if owner == "Loop" else scope.seed
        self._run(graph.node, scope._replace(values=values, seed=seed))
        results = [values.get(output.name) for output in graph.output]
        if None in results:
            raise ModelError(f"nothing makes the tensor {graph.output[results.index(None)].name!r}")
        return [x for x in results if x]

    def _expand(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        attributes: dict[str, onnx.AttributeProto],
        scope: _Scope,
    ) -> list[Value | None]:
        if any(inputs[len(function.input) :]):
            raise ModelError(f"it takes at most {len(function.input)} inputs, got {len(inputs)}")
        arguments: dict[str, Value | None] = dict.fromkeys(function.input)
        arguments |= zip(function.input, inputs, strict=False)
        defaults = by_name(function.attribute_proto)
        if any(x.ref_attr_name for x in defaults.values()):
            raise ModelError("the default of an attribute cannot refer to another")
        inner = scope._replace(
            values=ChainMap(arguments),
            opset=_opset_in(function.opset_import, scope.opset),
            attributes=defaults | attributes,
        )
        require_operators(self._missing(function.node))
        self._run(function.node, inner)
        return [inner.values.get(name) for name in function.output]


def _draws(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(
        node.op_type in _creation.CONVERTERS or any(_draws(x.g.node) for x in node.attribute)
        for node in nodes
    )


def _full_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _copied(message: Any) -> Any:
    return type(message).FromString(message.SerializeToString())


def _opset_in(imports: Sequence[onnx.OperatorSetIdProto], default: int) -> int:
    for entry in imports:
        if entry.domain == _contrib.DOMAIN:
            supported(f"{entry.domain}: the opset", entry.version, [1])
    opset, *others = sorted({x.version for x in imports if x.domain in _STANDARD} or {default})
    if others:
        raise ModelError(f"it imports both opset {opset} and opset {others[0]}")
    last = onnx.defs.onnx_opset_version()
    if not FIRST_OPSET <= opset <= last:
        raise ModelError(f"the opset must be from {FIRST_OPSET} to {last}, got {opset}")
    return opset


def _initializers(graph: onnx.GraphProto, raw: Mapping[int, Array] = {}) -> dict[str, Value]:
    values = {
        x.name: constant_of(x, NIBBLES.get(x.data_type), raw.get(n))
        for n, x in enumerate(graph.initializer)
    }
    if len(values) < len(graph.initializer):
        raise ModelError("two initializers have the same name")
    return values


def _port(declared: onnx.ValueInfoProto) -> Port:
    with reading(f"input {declared.name!r}"):
        dtype = dtype_of(declared.type.tensor_type.elem_type)
        return Port(declared.name, _shape_of(declared), dtype)


def _shape_of(declared: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    tensor = declared.type.tensor_type
    # Some exporters mark an open size with -1.
    sizes = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?"
        for x in tensor.shape.dim
    )
    return sizes if tensor.HasField("shape") else None


def _define(values: ChainMap[str, Value | None], name: str, value: Value) -> None:
    if name in values.maps[0]:
        raise ModelError(f"the tensor {name!r} is defined twice")
    values[name] = value


def _look_up(scope: _Scope, name: str) -> Value | None:
    if name not in scope.values:
        raise ModelError(f"nothing before it makes the tensor {name!r}")
    return scope.values[name]
