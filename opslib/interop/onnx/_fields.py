"""Refuses any field of a model that the reader does not know, as it could change the results."""

from functools import cache
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from opslib._errors import ModelError

# The fields that the reader acts on, by message.
_READ = {
    "AttributeProto": "name ref_attr_name type f i s t g floats ints strings",
    "Dimension": "dim_value dim_param",
    "FunctionProto": "name domain overload input output attribute attribute_proto node "
    "opset_import",
    "GraphProto": "name node initializer input output",
    "ModelProto": "ir_version opset_import graph functions",
    "NodeProto": "name op_type domain overload input output attribute",
    "OperatorSetIdProto": "domain version",
    "StringStringEntryProto": "key value",
    "Tensor": "elem_type shape",
    "TensorProto": "name dims data_type data_location external_data raw_data float_data "
    "double_data int32_data int64_data uint64_data",
    "TensorShapeProto": "dim",
    "TypeProto": "tensor_type",
    "ValueInfoProto": "name type",
}

# These fields describe a model or say where to run it. None can change what it computes.
_DESCRIPTIVE = {
    "configuration",
    "denotation",
    "device_configurations",
    "doc_string",
    "domain",
    "metadata_props",
    "model_version",
    "producer_name",
    "producer_version",
    "quantization_annotation",
    "value_info",
}


def check_fields(message: Any) -> None:
    """Checks a protobuf message and all those in it."""
    kind = message.DESCRIPTOR.name
    if len(unknown := UnknownFieldSet(message)):
        raise ModelError(
            f"a {kind} has the unknown field {unknown[0].field_number}: "
            "the model is damaged, or newer than the installed onnx"
        )
    for field, is_read in _fields_to_check(message.DESCRIPTOR):
        value = getattr(message, field.name)
        if field.has_presence:
            is_set = message.HasField(field.name) and value != field.default_value
            value = [value] * is_set
        if value and not is_read:
            raise ModelError(f"the field {field.name} of a {kind} is not supported")
        for item in value:
            if field.type == field.TYPE_MESSAGE:
                check_fields(item)
            elif not isinstance(item, str):
                raise ModelError(f"the model is damaged: the {field.name} of a {kind} is not UTF-8")


@cache
def _fields_to_check(descriptor: Any) -> list[tuple[Any, bool]]:
    """Lists the fields that may be unsupported or damaged, each with whether it is supported."""
    read = _READ[descriptor.name].split()
    return [
        (field, field.name in read)
        for field in descriptor.fields
        if (
            field.type in (field.TYPE_MESSAGE, field.TYPE_STRING)
            if field.name in read
            else field.name not in _DESCRIPTIVE
        )
    ]
