"""ATen's operators on float32 tensors. A converter reads arguments by their names in the schema.

A node is left to PyTorch if its converter raises, or skips an argument that is not at its default.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import TO_NHWC, activate, axis_in, permute, reshape, through_nhwc
from .._ir.values import Value, apply, constant
from .._source import supported
from .arguments import Arguments

Converter = Callable[[Arguments], Value]


def _plane(sizes: Sequence[int], x: Value, default: int) -> tuple[int, ...]:
    """Returns (height, width). One size serves for both, except that 1-D data has ``default``."""
    return (default, sizes[0]) if x.ndim == 3 else (sizes[0], sizes[-1])


def _convolution(args: Arguments) -> Value:
    x, planes = args.input, forms.as_planes(args.weight)
    # opslib may multiply a weight by padding where PyTorch does not, or the other way round.
    if planes.is_constant and not np.isfinite(args.weight.data).all():
        raise ModelError("convolution weights that are not finite are not supported")
    window: dict[str, Any] = {
        "stride": _plane(args.stride, x, 1),
        "padding": _plane(args.padding, x, 0),
        "dilation": _plane(args.dilation, x, 1),
        "groups": args.groups,
    }
    if args.transposed:
        op = ops.ConvTranspose2d(output_padding=_plane(args.output_padding, x, 0), **window)
        layer = partial(apply, op, weights=forms.filters_first(planes, args.groups))
    else:
        supported("output_padding", any(args.output_padding), [False])
        layer = partial(apply, ops.Conv2d(**window), weights=permute(planes, TO_NHWC))
    return through_nhwc(partial(layer, bias=args.bias), x)


def _on_images(op: ops.Operator, x: Value) -> Value:
    supported("the rank", x.ndim, [4])
    return through_nhwc(partial(apply, op), x)


def _pool(kind: Any, args: Arguments, **rest: Any) -> Value:
    window = args.kernel_size, args.stride or args.kernel_size, args.padding
    size, stride, padding = (_plane(sizes, args.self, 0) for sizes in window)
    op = ops.Pool2d(
        kind, size=size, stride=stride, padding=padding, ceil_mode=args.ceil_mode, **rest
    )
    return _on_images(op, args.self)


def _adaptive_pool(args: Arguments) -> Value:
    sizes, rests = zip(*map(divmod, args.self.shape[-2:], args.output_size), strict=True)
    supported("the remainder", rests, [(0, 0)])
    return _on_images(ops.Pool2d("avg", size=sizes), args.self)


def _batch_norm(args: Arguments) -> Value:
    args.ignore("momentum")  # Only training updates the statistics.
    statistics = {"mean": args.running_mean, "variance": args.running_var}
    op = ops.BatchNorm(args.eps, layout="nchw")
    return apply(op, args.input, scale=args.weight, bias=args.bias, **statistics)


def _layer_norm(args: Arguments) -> Value:
    op = ops.LayerNorm(-len(args.normalized_shape), epsilon=args.eps)
    return apply(op, args.input, scale=args.weight, bias=args.bias)


def _group_norm(args: Arguments) -> Value:
    x, op = args.input, ops.GroupNorm(args.group, epsilon=args.eps)
    supported("the sizes", (args.N, args.C, args.HxW), [(*x.shape[:2], math.prod(x.shape[2:]))])
    return through_nhwc(partial(apply, op, scale=args.weight, bias=args.bias), x)


def _softmax(args: Arguments, log: bool) -> Value:
    supported("half_to_float", args.half_to_float, [False])
    return apply(ops.Softmax(args.dim, log=log), args.self)


def _addmm(args: Arguments) -> Value:
    term, lhs, rhs = args.self, args.mat1, args.mat2
    if term.shape != rhs.shape[1:] or not rhs.is_constant:
        return forms.matmul(lhs, rhs).combined("add", term)
    return apply(ops.FullyConnected(), lhs, weights=permute(rhs, (1, 0)), bias=term)


def _operand(x: Value | float) -> Value:
    """Makes a value of a number. Like PyTorch, it rounds to float32, even to infinity."""
    with np.errstate(over="ignore"):
        return x if isinstance(x, Value) else constant(np.asarray(x).astype(FLOAT32))


def _binary(kind: str, args: Arguments) -> Value:
    return _operand(args.self).combined(kind, _operand(args.other))


def _scaled_binary(kind: str, args: Arguments) -> Value:
    """Converts ``self ± alpha * other``, which PyTorch rounds once, as a fused multiply-add."""
    if (alpha := args.alpha) == 1:
        return _binary(kind, args)
    # Only a product with a power of two is exact. Where it overflows, the sum may still fit.
    supported("alpha", abs(alpha), [2**n for n in range(24)])
    lhs, rhs = _operand(args.self), _operand(args.other)
    overflows = forms.compare("equal", activate("abs", product := rhs * alpha), math.inf)
    rescaled = (lhs / alpha).combined(kind, rhs) * alpha
    return forms.select(overflows, rescaled, lhs.combined(kind, product))


def _reduce(kind: Any, args: Arguments) -> Value:
    return apply(ops.Reduce(kind, axes=args.dim or None, keepdims=args.keepdim), args.self)


def _activation(function: str, args: Arguments, **settings: float) -> Value:
    return activate(function, args.self, **settings)


def _gelu(args: Arguments) -> Value:
    supported("approximate", args.approximate, ["none", "tanh"])
    return activate("gelu_tanh" if args.approximate == "tanh" else "gelu", args.self)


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


def _expand(args: Arguments) -> Value:
    x, sizes = args.self, args.size
    shape = [x.shape[n - len(sizes)] if size < 0 else size for n, size in enumerate(sizes)]
    return (
        reshape(x, shape) if math.prod(shape) == x.info.size else apply(ops.BroadcastTo(shape), x)
    )


def _slice(args: Arguments) -> Value:
    return forms.sliced(args.self, {args.dim: slice(args.start, args.end, args.step)})


def _select(args: Arguments) -> Value:
    row = forms.sliced(args.self, {args.dim: slice(args.index, args.index + 1 or None)})
    return forms.squeeze(row, [args.dim])


_PLAIN_ACTIVATIONS = {
    **{name: name for name in ("relu", "tanh", "abs", "neg", "exp", "log", "sqrt", "rsqrt", "erf")},
    "sigmoid": "logistic",
    "silu": "swish",
    "hardswish": "hard_swish",
}

# In PyTorch, the result of each of these shares the memory of its first argument.
VIEWS: dict[str, Converter] = {
    "_unsafe_view": lambda args: reshape(args.self, args.size),
    "detach": lambda args: args.self,
    "expand": _expand,
    "permute": _permute,
    "select.int": _select,
    "slice.Tensor": _slice,
    "squeeze.dim": lambda args: forms.squeeze(args.self, [args.dim]),
    "t": lambda args: _transpose(args.self, 0, -1),
    "transpose.int": lambda args: _transpose(args.self, args.dim0, args.dim1),
    "unsqueeze": lambda args: forms.unsqueeze(args.self, [args.dim]),
    "view": lambda args: reshape(args.self, args.size),
}

# For an operator with several results, the converter gives only the first.
CONVERTERS: dict[str, Converter] = {
    **VIEWS,
    **{name: partial(_activation, function) for name, function in _PLAIN_ACTIVATIONS.items()},
    **{
        f"{kind}.{overload}": partial(_scaled_binary if kind in ("add", "sub") else _binary, kind)
        for kind in ("add", "sub", "mul", "div")
        for overload in ("Tensor", "Scalar")
    },
    "_adaptive_avg_pool2d": _adaptive_pool,
    "_log_softmax": partial(_softmax, log=True),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_softmax": partial(_softmax, log=False),
    "addmm": _addmm,
    "amax": partial(_reduce, "max"),
    "avg_pool2d": lambda args: _pool("avg", args, exclude_padding=not args.count_include_pad),
    "bmm": lambda args: forms.matmul(args.self, args.mat2),
    "cat": lambda args: forms.concat(args.tensors, args.dim),
    "clamp": lambda args: _activation("clamp", args, min=args.min, max=args.max),
    "clone": _clone,
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "elu": lambda args: _activation("elu", args, alpha=args.alpha),
    "gelu": _gelu,
    # Near -3 the sum is exact, whereas x / 6 + 1 / 2 would cancel.
    "hardsigmoid": lambda args: activate("hard_sigmoid", args.self + 3, alpha=1 / 6, beta=0),
    "hardtanh": lambda args: _activation("clamp", args, min=args.min_val, max=args.max_val),
    "leaky_relu": lambda args: _activation("leaky_relu", args, alpha=args.negative_slope),
    "max_pool2d_with_indices": lambda args: _pool(
        "max", args, dilation=_plane(args.dilation, args.self, 1)
    ),
    "maximum": partial(_binary, "max"),
    "mean.dim": partial(_reduce, "mean"),
    "minimum": partial(_binary, "min"),
    "mm": lambda args: forms.matmul(args.self, args.mat2),
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "sum.dim_IntList": partial(_reduce, "sum"),
}
