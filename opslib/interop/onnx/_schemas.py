"""What an operator takes, and the check of a node against that."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx

from opslib._core.tensor_info import BYTES, DTYPES, FLOATS, INT32, INT64, UINT8, DType
from opslib._errors import ModelError
from .._ir.values import Value
from ._tensors import constant_of

_KINDS = onnx.AttributeProto.AttributeType
_TYPE_NAMES = {
    dtype: onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
    for dtype in DTYPES
}


class Input(NamedTuple):
    name: str
    # Inputs with the same type variable have the same dtype, unless that is empty.
    variable: str
    dtypes: Sequence[DType]
    is_optional: bool = False


class Attribute(NamedTuple):
    kind: int
    default: Any = None
    is_required: bool = False


class Schema(NamedTuple):
    inputs: Sequence[Input]
    attributes: Mapping[str, Attribute]
    # How many of the last inputs may be repeated.
    repeated: int = 0

    def check(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, onnx.AttributeProto]
    ) -> None:
        self._check_inputs(inputs)
        for name, given in attributes.items():
            if name not in self.attributes:
                raise ModelError(f"it has no attribute {name!r} in this opset")
            if given.type != (kind := self.attributes[name].kind):
                expected, got = _KINDS.Name(kind), _KINDS.Name(given.type)
                raise ModelError(f"the attribute {name} must be of type {expected}, got {got}")
        for name, attribute in self.attributes.items():
            if attribute.is_required and name not in attributes:
                raise ModelError(f"the attribute {name} is missing")

    def _check_inputs(self, inputs: Sequence[Value | None]) -> None:
        formals = list(self.inputs)
        while self.repeated and len(formals) < len(inputs):
            formals += self.inputs[-self.repeated :]
        if any(inputs[len(formals) :]):
            raise ModelError(f"it takes at most {len(formals)} inputs, got {len(inputs)}")
        dtypes: dict[str, DType] = {}
        for formal, x in zip(formals, [*inputs, *[None] * len(formals)], strict=False):
            if x is None:
                if not formal.is_optional:
                    raise ModelError(f"the input {formal.name} is missing")
            elif x.dtype not in formal.dtypes:
                raise ModelError(f"the input {formal.name} cannot be {x.dtype} in this opset")
            elif (
                formal.variable
                and (dtype := dtypes.setdefault(formal.variable, x.dtype)) != x.dtype
            ):
                raise ModelError(f"the input {formal.name} must be {dtype}, got {x.dtype}")


_MARKED_TYPES: dict[str, Sequence[DType]] = {
    "float": FLOATS,
    "byte": BYTES,
    "uint8": [UINT8],
    "int32": [INT32],
    "index": [INT32, INT64],
    "any": DTYPES,
}


def runtime_schema(required: int, inputs: str, **attributes: Any) -> Schema:
    """The schema of one of ONNX Runtime's operators, which the onnx package does not have.

    Inputs share one float type, unless a name is followed by a colon and a key of `_MARKED_TYPES`.
    An attribute is given by its default, or by its type if it is required.
    """
    formals = []
    for position, text in enumerate(inputs.split()):
        name, _, mark = text.partition(":")
        dtypes = _MARKED_TYPES[mark or "float"]
        formals.append(Input(name, name if mark else "T", dtypes, position >= required))
    proto = onnx.AttributeProto
    kinds = {int: proto.INT, float: proto.FLOAT, str: proto.STRING, list: proto.INTS}
    described = {
        name: Attribute(kinds[x], None, True)
        if isinstance(x, type)
        else Attribute(kinds[type(x)], x)
        for name, x in attributes.items()
    }
    return Schema(formals, described)


@cache
def standard_schema(op_type: str, opset: int) -> Schema:
    if not onnx.defs.has(op_type, opset):
        raise ModelError(f"it is not an operator of opset {opset}")
    schema: Any = onnx.defs.get_schema(op_type, opset)
    inputs = [
        # An input of a fixed type has that type's name as its variable, which is harmless.
        Input(
            x.name,
            x.type_str * x.is_homogeneous,
            _dtypes_in(x.types),
            x.option.name == "Optional" or x.min_arity == 0,
        )
        for x in schema.inputs
    ]
    attributes = {
        name: Attribute(x.type.value, plain(x.default_value), x.required)
        for name, x in schema.attributes.items()
    }
    return Schema(inputs, attributes, any(x.option.name == "Variadic" for x in schema.inputs))


def _dtypes_in(types: Iterable[str]) -> list[DType]:
    return [dtype for dtype, name in _TYPE_NAMES.items() if f"tensor({name})" in types]


def plain(attribute: onnx.AttributeProto) -> Any:
    """The attribute's value in Python's types, or None if it has no type."""
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def as_parameter(attribute: onnx.AttributeProto) -> Any:
    """As `plain`, but a list is a tuple, and a tensor is an array."""
    value = plain(attribute)
    if isinstance(value, onnx.TensorProto):
        return constant_of(value).data
    if isinstance(value, list):
        return tuple(x.decode(errors="replace") if isinstance(x, bytes) else x for x in value)
    return value


def by_name(attributes: Iterable[onnx.AttributeProto]) -> dict[str, onnx.AttributeProto]:
    named = {}
    for attribute in attributes:
        if attribute.name in named:
            raise ModelError(f"the attribute {attribute.name} is given twice")
        # The type says which field holds the value: "floats" for FLOATS, but "f" for FLOAT.
        kind = _KINDS.Name(attribute.type).lower()
        own = "name", "ref_attr_name", "doc_string", "type", kind, kind[0] * (kind[-1] != "s")
        if any(x.name not in own and value for x, value in attribute.ListFields()):
            raise ModelError(
                f"the attribute {attribute.name} holds a value that is not of its type"
            )
        named[attribute.name] = attribute
    return named
