"""TFLite's operators that make constants, or move elements."""

from functools import partial
from itertools import chain

from ... import ops
from .. import _forms as forms
from .._forms import permute, reshape
from .._values import Value, apply, constant
from .call import Call, Converter


def _reshape(call: Call) -> Value:
    shape = call.optional(1)
    if shape is not None and shape.ndim == 1:
        return reshape(call[0], call.integers(1))
    sizes = [call.options.NewShape(n) for n in range(call.option("NewShapeLength"))]
    # Old converters wrote the shape of a scalar as [0].
    return reshape(call[0], [] if sizes == [0] else sizes)


def _squeeze(call: Call) -> Value:
    axes = [call.options.SqueezeDims(n) for n in range(call.option("SqueezeDimsLength"))]
    return forms.squeeze(call[0], axes or None)


def _pad(call: Call) -> Value:
    fill, quantization = call.optional(2), call[0].info.quantization
    if fill is not None and quantization is not None:
        fill = apply(ops.Dequantize(), forms.quantized_as(fill, quantization))
    return apply(ops.Pad(call[1].data.tolist(), value=fill.data.item() if fill else 0), call[0])


def _mirror_pad(call: Call) -> Value:
    return apply(
        ops.Pad(call[1].data.tolist(), mode="symmetric" if call.option("Mode") else "reflect"),
        call[0],
    )


def _concatenation(call: Call) -> Value:
    joined = forms.concat(call.operands, call.option("Axis"), call.outputs[0])
    return call.apply(ops.Activation(call.activation), joined) if call.activation else joined


def _pack(call: Call) -> Value:
    axis = call.option("Axis")
    return forms.concat([forms.unsqueeze(x, [axis]) for x in call.operands], axis, call.outputs[0])


def _unpack(call: Call) -> list[Value]:
    axis = call.option("Axis")
    return [forms.squeeze(x, [axis]) for x in forms.split(call[0], len(call.outputs), axis)]


def _split_by_sizes(call: Call) -> list[Value]:
    sizes, axis = call.integers(1), call.integer(2)
    rest = call[0].shape[axis] - sum(size for size in sizes if size >= 0)
    return forms.split(call[0], [rest if size < 0 else size for size in sizes], axis)


def _slice(call: Call) -> Value:
    spans = enumerate(zip(call.integers(1), call.integers(2), strict=True))
    return forms.sliced(
        call[0], {n: slice(a, None if size < 0 else a + size) for n, (a, size) in spans}
    )


def _strided_slice(call: Call) -> Value:
    def is_set(mask: str, position: int) -> bool:
        return bool(call.option(f"{mask}Mask") >> position & 1)

    x, bounds = call[0], list(zip(*map(call.integers, (1, 2, 3)), strict=True))
    indexed = [
        n for n in range(len(bounds)) if not is_set("Ellipsis", n) and not is_set("NewAxis", n)
    ]
    shape: list[int] = []
    axis, slices = 0, {}
    for n, (start, stop, step) in enumerate(bounds):
        if is_set("Ellipsis", n):
            shape += x.shape[axis : (axis := axis + x.ndim - len(indexed))]
        elif is_set("NewAxis", n):
            shape.append(1)
        elif is_set("ShrinkAxis", n):
            first = 0 if is_set("Begin", n) else start
            slices[axis], axis = slice(first, first + 1 or None), axis + 1
        else:
            stop += start * call.option("Offset")
            part = slice(
                None if is_set("Begin", n) else start, None if is_set("End", n) else stop, step
            )
            shape.append(len(range(x.shape[axis])[part]))
            slices[axis], axis = part, axis + 1
    return reshape(forms.sliced(x, slices), (*shape, *x.shape[axis:]))


def _space_to_batch(call: Call) -> Value:
    blocks, count = call.integers(1), call[1].info.size
    widths = [(0, 0), *call[2].data, *[(0, 0)] * (call[0].ndim - count - 1)]
    x = apply(ops.Pad(widths), call[0])
    sizes = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    cells = reshape(x, (x.shape[0], *chain(*zip(sizes, blocks, strict=True)), -1))
    order = *range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)
    return reshape(permute(cells, order), (-1, *sizes, *x.shape[count + 1 :]))


def _batch_to_space(call: Call) -> Value:
    x, blocks, count = call[0], call.integers(1), call[1].info.size
    sizes, rest = x.shape[1 : count + 1], x.shape[count + 1 :]
    cells = reshape(x, (*blocks, -1, *sizes, *rest))
    pairs = ((count + 1 + n, n) for n in range(count))
    spread = permute(cells, (count, *chain(*pairs), *range(2 * count + 1, cells.ndim)))
    whole = reshape(spread, (-1, *(a * b for a, b in zip(sizes, blocks, strict=True)), *rest))
    crops = enumerate(call[2].data.tolist(), 1)
    return forms.sliced(whole, {n: slice(before, -after or None) for n, (before, after) in crops})


def _gather(call: Call) -> Value:
    batch_dims = call.option("BatchDims")
    op = ops.Gather(call.option("Axis"), batch_dims=batch_dims + call[1].ndim * (batch_dims < 0))
    return apply(op, call[0], indices=call[1])


def _blocks(kind: type[ops.DepthToSpace | ops.SpaceToDepth], call: Call) -> Value:
    return apply(kind(call.option("BlockSize")), call[0])


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_TO": lambda call: apply(ops.BroadcastTo(call.integers(1)), call[0]),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": partial(_blocks, ops.DepthToSpace),
    "EXPAND_DIMS": lambda call: forms.unsqueeze(call[0], call.integers(1)),
    "FILL": lambda call: forms.filled(call.integers(0), call[1]),
    "GATHER": _gather,
    "GATHER_ND": lambda call: apply(ops.GatherNd(), call[0], indices=call[1]),
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": lambda call: forms.one_hot(
        call[0], call.integer(1), call[2], call[3], call.option("Axis")
    ),
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": lambda call: forms.counting(*call.operands),
    "RANK": lambda call: constant(call[0].ndim),
    "RESHAPE": _reshape,
    "REVERSE_V2": lambda call: forms.sliced(
        call[0], dict.fromkeys(call.integers(1), slice(None, None, -1))
    ),
    "SHAPE": lambda call: constant(call[0].shape, call.outputs[0].dtype),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": partial(_blocks, ops.SpaceToDepth),
    "SPLIT": lambda call: forms.split(call[1], len(call.outputs), call.integer(0)),
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda call: apply(ops.Tile(call.integers(1)), call[0]),
    "TRANSPOSE": lambda call: permute(call[0], call.integers(1)),
    "UNPACK": _unpack,
    "ZEROS_LIKE": lambda call: forms.filled(call[0].shape, constant(0, call[0].dtype)),
}
