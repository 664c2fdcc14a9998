"""Views, and the copies that rearrange elements."""

import math
from typing import Any

from opslib import ops
from opslib._core.sizes import size_max
from ..._ir import forms
from ..._ir.forms import axis_in, permute, reshape
from ..._ir.values import Value, apply
from ..arguments import Arguments, Converter
from .casting import as_type


def _pad(args: Arguments) -> Value:
    pairs = list(zip(args.pad[::2], args.pad[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (args.self.ndim - len(pairs)) + pairs
    return apply(ops.Pad(widths, value=args.value), args.self)


def _clone(args: Arguments) -> Any:
    args.ignore("memory_format")  # A part gives its results the strides that PyTorch would.
    return args.self


def _transpose(x: Value, first: int, second: int) -> Value:
    order = list(range(x.ndim))
    a, b = axis_in(first, x.ndim), axis_in(second, x.ndim)
    order[a], order[b] = b, a
    return permute(x, order)


def _permute(args: Arguments) -> Value:
    return permute(args.self, [axis_in(axis, args.self.ndim) for axis in args.dims])


def broadcast(x: Value, shape: tuple[int, ...]) -> Value:
    return (
        reshape(x, shape) if math.prod(shape) == x.info.size else apply(ops.BroadcastTo(shape), x)
    )


def _expand(args: Arguments) -> Value:
    args.ignore("size", "implicit")
    return broadcast(args.self, args.result.shape)


def _reshape(args: Arguments) -> Value:
    args.ignore("size", "dim")
    return reshape(args.self, args.result.shape)


def _slice(args: Arguments) -> Value:
    # PyTorch writes the largest int64 for an end that is left out.
    end = None if type(args.end) is int and args.end >= 2**62 else args.end
    return forms.sliced(args.self, {args.dim: slice(args.start, end, args.step)})


def _select(args: Arguments) -> Value:
    row = forms.sliced(args.self, {args.dim: slice(args.index, args.index + 1 or None)})
    return forms.squeeze(row, [args.dim])


def _cat(args: Arguments) -> Value:
    parts = (x for x in args.tensors if x.info.size != 0)
    return forms.concat([as_type(x, args.result.dtype) for x in parts], args.dim)


def _stack(args: Arguments) -> Value:
    parts = (as_type(x, args.result.dtype) for x in args.tensors)
    return forms.concat([forms.unsqueeze(x, [args.dim]) for x in parts], args.dim)


def _repeat(args: Arguments) -> Value:
    x, counts = args.self, args.repeats
    return apply(ops.Tile(counts), reshape(x, (1,) * (len(counts) - x.ndim) + x.shape))


def _copy(args: Arguments) -> Value:
    args.ignore("self", "non_blocking")
    return broadcast(as_type(args.src, args.result.dtype), args.result.shape)


def _replaced(x: Value, part: Value, axis: int, start: int) -> Value:
    """``x`` with ``part`` in it, from ``start`` on along an axis."""
    axis = axis_in(axis, x.ndim)
    start = start + x.shape[axis] if start < 0 else start
    before = forms.sliced(x, {axis: slice(start)})
    after = forms.sliced(x, {axis: slice(start + part.shape[axis], None)})
    pieces = before, as_type(part, x.dtype), after
    return forms.concat([piece for piece in pieces if piece.shape[axis] != 0], axis)


def _slice_scatter(args: Arguments) -> Value:
    args.ignore("end")  # The length of src says the same.
    start = size_max(args.start or 0, -args.self.shape[args.dim])
    return _replaced(args.self, args.src, args.dim, start)


# In PyTorch, the result of each of these shares the memory of its first argument.
VIEWS: dict[str, Converter] = {
    **dict.fromkeys(("_unsafe_view", "squeeze", "squeeze.dim", "squeeze.dims"), _reshape),
    **dict.fromkeys(("unsqueeze", "view"), _reshape),
    **dict.fromkeys(("alias", "detach"), lambda args: args.self),
    "expand": _expand,
    "permute": _permute,
    "select.int": _select,
    "slice.Tensor": _slice,
    "t": lambda args: _transpose(args.self, 0, -1),
    "transpose.int": lambda args: _transpose(args.self, args.dim0, args.dim1),
}

CONVERTERS: dict[str, Converter] = {
    "cat": _cat,
    "clone": _clone,
    "constant_pad_nd": _pad,
    "copy": _copy,
    "lift_fresh_copy": lambda args: args.self,
    "repeat": _repeat,
    "select_scatter": lambda args: _replaced(
        args.self, forms.unsqueeze(args.src, [args.dim]), args.dim, args.index
    ),
    "slice_scatter": _slice_scatter,
    "stack": _stack,
}
