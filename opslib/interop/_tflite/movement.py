"""TFLite's operators that make constants, or move elements."""

import math
from fractions import Fraction
from functools import partial
from itertools import chain

import numpy as np

from opslib import ops
from opslib._core.tensor_info import (
    FLOAT32,
    HALVES,
    INT32,
    INT64,
    UINT8,
    TensorInfo,
    kind_of,
    zero_points,
)
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import permute, reshape
from .._ir.values import Value, apply, constant, request_for
from .._source import supported
from .call import Call, Converter
from .quantization import dequantized


def _reshape(call: Call) -> Value:
    shape, sizes = call.optional(1), call.options["new_shape"].tolist()
    if shape is not None and shape.ndim == 1:
        return reshape(call[0], call.integers(1))
    # Old converters wrote the shape of a scalar as [0].
    return reshape(call[0], [] if sizes == [0] else sizes)


def _pad(call: Call) -> Value:
    x = call.as_output(0)
    widths = call.pairs(1, x.ndim)
    if call.optional(2) is None:
        return apply(ops.Pad(widths), x)
    fill = reshape(call.as_output(2), ())
    supported("the type of the padding", fill.dtype.name, [x.dtype.name])
    if fill.is_constant and x.dtype.kind != "c":
        real = apply(ops.Dequantize(), fill) if fill.info.quantization else fill
        return apply(ops.Pad(widths, value=real.data.item()), x)
    inside = apply(ops.Pad(widths), forms.filled(x.shape, constant(True)))
    return forms.select(inside, apply(ops.Pad(widths), x), fill)


def _mirror_pad(call: Call) -> Value:
    mode = call.choice("mode", ("reflect", "symmetric"))
    return apply(ops.Pad(call.pairs(1, call[0].ndim), mode=mode), call[0])


def _parts(call: Call) -> list[Value]:
    """Returns the inputs of a concatenation. LiteRT requantizes uint8, and copies other types."""
    if call[0].dtype == UINT8 and all(x.info.quantization for x in call.operands):
        return call.operands
    return [call.as_output(position) for position in range(len(call.inputs))]


def _concatenation(call: Call) -> Value:
    joined = forms.concat(_parts(call), call.options["axis"], call.dst)
    return call.apply(ops.Activation(call.activation), joined) if call.activation else joined


def _pack(call: Call) -> Value:
    axis = call.options["axis"]
    supported("values_count", call.options["values_count"], [len(call.inputs)])
    return forms.concat([forms.unsqueeze(x, [axis]) for x in _parts(call)], axis, call.dst)


def _output_count(call: Call, name: str) -> int:
    supported(name, call.options[name], [len(call.outputs)])
    return len(call.outputs)


def _unpack(call: Call) -> list[Value]:
    axis = call.options["axis"]
    parts = forms.split(call[0], _output_count(call, "num"), axis)
    return [forms.squeeze(x, [axis]) for x in parts]


def _split(call: Call) -> list[Value]:
    return forms.split(call[1], _output_count(call, "num_splits"), call.integer(0))


def _split_by_sizes(call: Call) -> list[Value]:
    sizes = call.integers(1, _output_count(call, "num_splits"))
    axis = forms.axis_in(call.integer(2), call[0].ndim)
    rest = call[0].shape[axis] - sum(size for size in sizes if size >= 0)
    return forms.split(call[0], [rest if size == -1 else size for size in sizes], axis)


def _slice(call: Call) -> Value:
    x, slices = call[0], {}
    spans = zip(call.integers(1, x.ndim), call.integers(2, x.ndim), x.shape, strict=True)
    for axis, (start, length, size) in enumerate(spans):
        if not 0 <= start <= (stop := size if length == -1 else start + length) <= size:
            raise ModelError(f"{length} elements from {start} do not lie in an axis of {size}")
        slices[axis] = slice(start, None if length == -1 else stop)
    return forms.sliced(x, slices)


def _strided_slice(call: Call) -> Value:
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks = {name: call.options[f"{name}_mask"] for name in names}
    is_length = call.options["offset"]

    def is_set(mask: str, position: int) -> bool:
        return bool(masks[mask] >> position & 1)

    x, count = call[0], call[1].info.size
    bounds = zip(*(call.integers(position, count) for position in (1, 2, 3)), strict=True)
    indexed = sum(not is_set("ellipsis", n) and not is_set("new_axis", n) for n in range(count))
    if indexed > x.ndim or sum(is_set("ellipsis", n) for n in range(count)) > 1:
        raise ModelError(f"it has more indices or ellipses than the shape {x.shape} takes")
    shape: list[int] = []
    axis, slices = 0, {}
    for n, (start, stop, step) in enumerate(bounds):
        if is_set("ellipsis", n):
            shape += x.shape[axis : (axis := axis + x.ndim - indexed)]
        elif is_set("new_axis", n):
            shape.append(1)
        elif not step:
            raise ModelError("a stride is 0")
        elif is_set("shrink_axis", n):
            first = 0 if is_set("begin", n) else start
            if not -x.shape[axis] <= first < x.shape[axis]:
                raise ModelError(f"index {first} is out of range for an axis of {x.shape[axis]}")
            slices[axis], axis = slice(first, first + 1 or None), axis + 1
        else:
            cells = range(x.shape[axis])
            has_end = not is_set("end", n)
            part = slice(None if is_set("begin", n) else start, stop if has_end else None, step)
            if is_length:
                # The length counts from where the slice begins, once that is wrapped and clamped.
                first = cells[part].start
                end = first + stop if has_end and first + stop >= 0 else None
                part = slice(part.start, end, step)
                if len(cells[part]) != len(range(0, stop, step)):
                    raise ModelError(
                        f"{stop} elements from {first} do not lie in an axis of {len(cells)}"
                    )
            shape.append(len(cells[part]))
            slices[axis], axis = part, axis + 1
    return reshape(forms.sliced(x, slices), (*shape, *x.shape[axis:]))


def _block_shape(call: Call) -> list[int]:
    blocks = call.integers(1)
    if len(blocks) >= call[0].ndim or min(blocks, default=0) < 1:
        raise ModelError(f"blocks of {blocks} do not fit the shape {call[0].shape}")
    return blocks


def _space_to_batch(call: Call) -> Value:
    count = len(blocks := _block_shape(call))
    widths = [(0, 0), *call.pairs(2, count), *[(0, 0)] * (call[0].ndim - count - 1)]
    x = apply(ops.Pad(widths), call.as_output(0))
    if any(size % block for size, block in zip(x.shape[1:], blocks, strict=False)):
        raise ModelError(f"blocks of {blocks} do not divide the padded shape {x.shape}")
    sizes = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    cells = reshape(x, (x.shape[0], *chain(*zip(sizes, blocks, strict=True)), -1))
    order = *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)
    return reshape(permute(cells, order), (-1, *sizes, *x.shape[count + 1 :]))


def _batch_to_space(call: Call) -> Value:
    x, count = call[0], len(blocks := _block_shape(call))
    sizes, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    cells = reshape(x, (*blocks, -1, *sizes, *rest))
    pairs = ((count + 1 + n, n) for n in range(count))
    spread = permute(cells, (count, *chain(*pairs), *range(2 * count + 1, cells.ndim)))
    whole = reshape(spread, (-1, *(a * b for a, b in zip(sizes, blocks, strict=True)), *rest))
    crops = list(enumerate(call.pairs(2, count), 1))
    if any(min(ends) < 0 or sum(ends) > whole.shape[n] for n, ends in crops):
        raise ModelError(f"the crops {call.pairs(2, count)} do not fit the shape {whole.shape}")
    return forms.sliced(whole, {n: slice(before, -after or None) for n, (before, after) in crops})


def _range(call: Call) -> Value:
    operands = [reshape(call[position], ()) for position in range(3)]
    dtype, quantization = operands[0].dtype, operands[0].info.quantization
    if kind_of(dtype) not in "if" or any(x.dtype != dtype for x in operands):
        raise ModelError("its inputs must be signed integers or floats, all of one type")
    start, limit, step = ((dequantized(x) if quantization else x).data[()] for x in operands)
    is_float = isinstance(start, np.floating)
    with np.errstate(all="ignore"):
        # LiteRT counts, and then adds up the steps, in the precision of the elements.
        steps = (
            float((limit - start) / step)
            if is_float
            else Fraction(int(limit) - int(start), int(step) or 1)
        )
        if not step or not 0 <= steps < 2**31:
            raise ModelError(f"steps of {step} do not lead from {start} to {limit}")
        terms = np.full(math.ceil(steps), step, FLOAT32 if dtype in HALVES else step.dtype)
        terms[:1] = start
        result = constant(np.cumsum(terms, dtype=terms.dtype), start.dtype)
    return (
        apply(ops.Quantize(), result, dst=request_for(operands[0].info)) if quantization else result
    )


def _shape(call: Call) -> Value:
    call.require_type("out_type", dtype := call.outputs[0].dtype)
    supported("the output type", dtype.name, ("int32", "int64"))
    return forms.cast(constant(call[0].shape, INT64), dtype)


def _zeros_like(call: Call) -> Value:
    """Fills with real zeros, which in a quantized tensor are stored as the zero point."""
    zero = zero_points(TensorInfo((), call.outputs[0].dtype, call.dst.quantization))
    return forms.filled(call[0].shape, constant(zero, call[0].dtype))


def _blocks(kind: type[ops.DepthToSpace | ops.SpaceToDepth], call: Call) -> Value:
    return apply(kind(call.options["block_size"]), call[0])


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": lambda call: apply(ops.BroadcastTo(call.integers(1)), call[0]),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": partial(_blocks, ops.DepthToSpace),
    "EXPAND_DIMS": lambda call: forms.unsqueeze(call[0], [call.integer(1)]),
    "FILL": lambda call: forms.filled(call.integers(0), call[1]),
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": _range,
    "RANK": lambda call: constant(call[0].ndim, INT32),
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda call: forms.sliced(
        call[0], dict.fromkeys(call.integers(1), slice(None, None, -1))
    ),
    "SHAPE": _shape,
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": partial(_blocks, ops.SpaceToDepth),
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": lambda call: forms.squeeze(call[0], call.options["squeeze_dims"].tolist() or None),
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda call: apply(ops.Tile(call.integers(1)), call[0]),
    "TRANSPOSE": lambda call: permute(call[0], call.integers(1)),
    "UNPACK": _unpack,
    "ZEROS_LIKE": _zeros_like,
}
