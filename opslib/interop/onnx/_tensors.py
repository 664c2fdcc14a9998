"""ONNX's element types and stored tensors."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from opslib._core.arrays import Array
from opslib._core.tensor_info import BOOL, DTYPES, INT8, UINT8, DType, TensorInfo
from opslib._errors import ModelError
from .._ir.values import Value, constant
from .._mapping import LARGE_BYTES, mapped
from .._source import reading, supported

_NAMES = {code: name for name, code in onnx.TensorProto.DataType.items()}
_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}
# NumPy lacks the 4-bit integers, so stored ones are widened to bytes.
NIBBLES: dict[int, DType] = {onnx.TensorProto.INT4: INT8, onnx.TensorProto.UINT4: UINT8}

_ALIGNMENT = 16
_NUMBER_FIELDS = "float_data", "double_data", "int32_data", "int64_data", "uint64_data"


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise ModelError(f"the type {_NAMES.get(code, code)} is not supported")
    return _DTYPES[code]


def constant_of(
    tensor: onnx.TensorProto, dtype: DType | None = None, raw: Array | None = None
) -> Value:
    """Returns a stored tensor as a constant of its own type, or widened to ``dtype``.

    ``raw`` is its raw data, if that has been taken out of it.
    """
    with reading(f"tensor {tensor.name!r}"):
        info = TensorInfo(list(tensor.dims), dtype or dtype_of(tensor.data_type))
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ModelError("its external data has not been loaded; load the model by its path")
        if sum(bool(getattr(tensor, x)) for x in _NUMBER_FIELDS) + tensor.HasField("raw_data") > 1:
            raise ModelError("the model is damaged: it has data in more than one field")
        try:
            if raw is not None and dtype is None:
                array = raw.view(info.dtype).reshape(info.shape)
            else:
                tensor.MergeFrom(onnx.TensorProto(raw_data=None if raw is None else raw.tobytes()))
                array = onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ModelError(f"its data is truncated or damaged: {error}") from None
    # Kernels take a bool to be 0 or 1, and a file may hold any byte.
    value = constant(array.view(np.uint8) != 0 if info.dtype == BOOL else array, info.dtype)
    value.node.name = tensor.name
    return value


def load_external_data(model: onnx.ModelProto, folder: Path) -> dict[int, Array]:
    """Gives the raw data of the initializers that are mapped, by position, and loads the rest."""
    helper, initializers = onnx.external_data_helper, enumerate(model.graph.initializer)
    external = {n: tensor for n, tensor in initializers if helper.uses_external_data(tensor)}
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            known = "location", "offset", "length", "checksum", "basepath"
            supported("the key of external data", entry.key, known)
    spans: dict[int, slice] = {}

    def chunks() -> Iterator[bytes]:
        start = 0
        for position, tensor in external.items():
            # A message never gives memory back, so the data goes into a passing copy of it.
            own = onnx.TensorProto.FromString(tensor.SerializeToString())
            helper.load_external_data_for_tensor(own, str(folder))
            spans[position] = slice(start, start + len(data := own.raw_data))
            start += len(data) + -len(data) % _ALIGNMENT
            yield from (data, bytes(-len(data) % _ALIGNMENT))

    try:
        weights = {}
        if sum(math.prod(tensor.dims) for tensor in external.values()) * 4 >= LARGE_BYTES:
            memory = mapped(chunks)
            weights = {position: memory[span] for position, span in spans.items()}
            for tensor in external.values():
                tensor.raw_data, tensor.data_location = b"", onnx.TensorProto.DEFAULT
        onnx.load_external_data_for_model(model, str(folder))
    except (onnx.checker.ValidationError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"its external data cannot be read: {error}") from None
    return weights
