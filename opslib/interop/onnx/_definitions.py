"""The functions by which ONNX defines some operators in terms of simpler ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from opslib._core.sizes import varies
from opslib._core.tensor_info import HALVES
from opslib._errors import ModelError
from .._ir.forms import cast
from .._ir.values import Value

# These operators gather by class, position or group, so a negative index is an error.
WITHOUT_NEGATIVE_INDICES = (
    "GroupedMatMul",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
)


def has_definition(op_type: str) -> bool:
    if not onnx.defs.has(op_type):
        return False
    schema: Any = onnx.defs.get_schema(op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(
    node: onnx.NodeProto,
    opset: int,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, onnx.AttributeProto],
) -> onnx.FunctionProto:
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((x for x in versions if x <= opset), default=min(versions, default=0))
    body = b""
    if schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    elif versions:
        names = [name if x else "" for name, x in zip(node.input, inputs, strict=True)]
        resolved = onnx.helper.make_node(node.op_type, names, node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        types = [_type_of(x).SerializeToString() for x in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            body = build(version, resolved.SerializeToString(), types)
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(f"ONNX does not define this form of it: {error}") from None
    if not body:
        raise ModelError(f"this form of it is not supported in opset {opset}")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    function.attribute_proto.extend(
        x.default_value for x in schema.attributes.values() if x.default_value.type
    )
    return function


def narrowed(
    op_type: str, opset: int, inputs: Sequence[Value | None], results: Sequence[Value | None]
) -> list[Value | None]:
    """Casts float32 results back to 16 bits where the schema ties them to such an input."""
    schema = onnx.defs.get_schema(op_type, opset)
    given = zip(schema.inputs, inputs, strict=False)
    halves = {formal.type_str: x.dtype for formal, x in given if x and x.dtype in HALVES}
    return [
        cast(y, halves[formal.type_str]) if y and formal.type_str in halves else y
        for formal, y in zip(schema.outputs, results, strict=False)
    ]


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(code, [None if varies(x) else x for x in value.shape])
