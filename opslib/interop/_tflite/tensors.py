"""Reads the tensors of a TFLite model, whether they are dense, sparse or in blocks."""

import math
from collections.abc import Sequence

import numpy as np

from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import (
    DTYPES,
    FLOAT32,
    INT8,
    INT32,
    QUANTIZED,
    QuantizationInfo,
    TensorInfo,
)
from opslib._errors import ModelError, as_out_of_memory
from .._ir.blocks import LEAST_BLOCK, real_matrix
from .._ir.forms import reshape
from .._ir.values import constant
from .._source import reading, supported
from .call import TYPE_NAMES, Tensor
from .tables import Table, damaged, item, span

# NumPy lacks the 4-bit integers, so stored ones are widened to bytes.
_DTYPES = {dtype.name.upper(): dtype for dtype in DTYPES} | {"INT4": INT8}
# A variable's handle is a number.
_DTYPES["RESOURCE"] = INT32
# The number of BlockwiseQuantization in the union of a quantization's details.
_BLOCKWISE = 2
_INDEX_VECTORS = {1: "Int32Vector", 2: "Uint16Vector", 3: "Uint8Vector"}


def tensors_of(
    tables: Sequence[Table], buffers: Sequence[Table], file: bytes | Array
) -> list[Tensor]:
    stored = [_tensor(x, buffers, file) for x in tables]
    return [_with_blocks(*pair, stored) for pair in zip(stored, tables, strict=True)]


def _densified(elements: Array, shape: Sequence[int], sparsity: Table) -> Array:
    """Each level of the format splits every position so far into all its children, or some."""
    order, blocked, levels = (sparsity[x] for x in ("traversal_order", "block_map", "dim_metadata"))
    rank, order, blocked = len(shape), order.tolist(), blocked.tolist()
    is_whole = sorted(order) == [*range(len(levels))] and len(levels) == rank + len(blocked)
    if not is_whole or len(set(blocked) & set(range(rank))) != len(blocked):
        raise damaged("the levels of a sparse tensor are not its axes")
    sizes = [*shape, *(levels[order.index(rank + n)]["dense_size"] for n in range(len(blocked)))]
    for axis, block in zip(blocked, sizes[rank:], strict=True):
        if block < 1 or sizes[axis] % block:
            raise damaged("the blocks of a sparse tensor do not divide it")
        sizes[axis] //= block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        supported("the format of a level", level["format"], (0, 1))
        size, (ends, children) = (
            sizes[axis],
            (_indices(level, x) for x in ("array_segments", "array_indices")),
        )
        if level["dense_size"] == size and not level["format"]:
            ends, children = (
                np.arange(len(places) + 1) * size,
                np.tile(np.arange(size), len(places)),
            )
        is_sound = len(ends) == len(places) + 1 and (ends[0], ends[-1]) == (0, len(children))
        if not is_sound or (np.diff(ends) < 0).any() or ((children < 0) | (children >= size)).any():
            raise damaged("the indices of a sparse tensor do not fit it")
        places = np.repeat(places, np.diff(ends)) * size + children
    if len(places) != len(elements):
        raise damaged(f"a sparse tensor has {len(elements)} elements for {len(places)} places")
    dense = np.zeros([sizes[axis] for axis in order], elements.dtype)
    dense.flat[places] = elements
    pairs = ([n, rank + blocked.index(n)] if n in blocked else [n] for n in range(rank))
    return dense.transpose([order.index(axis) for pair in pairs for axis in pair]).ravel()


def _indices(level: Table, name: str) -> Array:
    vector = level.union(name, _INDEX_VECTORS.get(level[f"{name}_type"], "Int32Vector"))
    return np.asarray(vector["values"], np.int64)


def _tensor(tensor: Table, buffers: Sequence[Table], file: bytes | Array) -> Tensor:
    name = tensor["name"]
    with reading(f"tensor {name!r}"):
        kind = TYPE_NAMES.get(tensor["type"], f"type number {tensor['type']}")
        if kind not in _DTYPES:
            raise ModelError(f"{kind} is not supported")
        dtype = _DTYPES[kind]
        # As in LiteRT, a scale on any other type means nothing.
        scaling = _quantization(tensor["quantization"], dtype in (*QUANTIZED, INT32))
        shape, data = TensorInfo(tensor["shape"].tolist(), dtype).shape, None
        # Buffer 0 means that the tensor has no stored data.
        number = tensor["buffer"]
        raw = _contents(item(buffers, number, "buffer"), file) if number else np.empty(0, "B")
        if kind == "INT4":
            if raw.size != ceil_div(math.prod(shape), 2):
                raise ModelError(
                    f"INT4 is supported only for stored weights, of {list(shape)} here"
                )
            raw = (np.stack([raw << 4, raw], axis=-1).view(INT8) >> 4).ravel()[: math.prod(shape)]
        if (sparsity := tensor["sparsity"]) is not None:
            if kind == "INT4" or raw.size % dtype.itemsize:
                raise ModelError(f"{raw.size} bytes of sparse {kind} are not supported")
            with as_out_of_memory("a sparse tensor"):
                raw = _densified(raw.view(dtype), shape, sparsity).view(np.uint8)
        if raw.size and tensor["is_variable"]:
            raise ModelError("Tensor.is_variable is not supported on a tensor with stored data")
        if raw.size or 0 in shape:
            if raw.size != math.prod(shape) * dtype.itemsize:
                raise damaged(f"{raw.size} bytes are not {dtype}{list(shape)}")
            array = raw != 0 if dtype.kind == "b" else raw.view(dtype)
            data = constant(array.reshape(shape), None, scaling if dtype in QUANTIZED else None)
            data.node.name = name
        return Tensor(name, shape, dtype, scaling, data, name if tensor["is_variable"] else None)


def _with_blocks(tensor: Tensor, table: Table, tensors: Sequence[Tensor]) -> Tensor:
    """Weights with a scale for each block stand as their real values. Other tensors hold those."""
    with reading(f"tensor {tensor.name!r}"):
        if (quantization := table["quantization"]) and quantization.unread()[
            "details_type"
        ] == _BLOCKWISE:
            details = quantization.union("details", "BlockwiseQuantization")
            supported("the type of the details", quantization["details_type"], [_BLOCKWISE])
            supported("the zero points of blocks", details["zero_points"], [-1])
            block, scales = details["block_size"], item(tensors, details["scales"], "tensor").data
            details.require_all_read()
            if (
                not (tensor.data and len(tensor.shape) == 2 and tensor.dtype == INT8 and scales)
                or block < LEAST_BLOCK
                or not tensor.data.info.size
            ):
                raise ModelError(
                    "blocks need a stored matrix, stored scales, and 16 weights or more"
                )
            scales = reshape(scales, (tensor.shape[0], ceil_div(tensor.shape[1], block)))
            data = real_matrix(tensor.data.data, scales, None, block, FLOAT32)
            data.node.name = tensor.name
            tensor = tensor._replace(dtype=FLOAT32, scaling=None, data=data)
        table.require_all_read()
        return tensor


def _contents(buffer: Table, file: bytes | Array) -> Array:
    # A model of more than 2 GB has its weights after the tables. An offset of 1 is a placeholder.
    data, offset, size = buffer["data"], buffer["offset"], buffer["size"]
    if offset > 1 and data.size:
        raise damaged("a buffer has both data and an offset")
    return np.frombuffer(span(file, offset, size) if offset > 1 else data, np.uint8)


def _quantization(table: Table | None, applies: bool) -> QuantizationInfo | None:
    if table is None:
        return None
    scales, axis = table["scale"], table["quantized_dimension"]
    zero_points = table["zero_point"].tolist() or [0]
    if not applies or not scales.any():
        return None
    if scales.size == 1 and len(set(zero_points)) == 1:
        return QuantizationInfo(scales[0], zero_points[0])
    # A channel of nothing but zeros may have been given the scale 0.
    return QuantizationInfo(np.where(scales, scales, np.finfo(np.float32).tiny), zero_points, axis)
