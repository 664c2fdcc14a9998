"""ATen's operators on float32 tensors. A converter has the arguments of its operator's schema."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ... import ops
from .. import _forms as forms
from .._forms import TO_NHWC, activate, axis_in, permute, reshape, through_nhwc
from .._source import supported
from .._values import Operand, Value, apply, like


def _plane(sizes: Sequence[int], x: Value, default: int) -> tuple[int, ...]:
    """For two axes. One size stands for both, but a row is an image one cell high."""
    return (default, sizes[0]) if x.ndim == 3 else (sizes[0], sizes[-1])


def _convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    window: dict[str, Any] = {
        "stride": _plane(stride, x, 1),
        "padding": _plane(padding, x, 0),
        "dilation": _plane(dilation, x, 1),
        "groups": groups,
    }
    planes = forms.as_planes(weights)
    if transposed:
        op = ops.ConvTranspose2d(output_padding=_plane(output_padding, x, 0), **window)
        layer = partial(apply, op, weights=forms.filters_first(planes, groups))
    else:
        layer = partial(apply, ops.Conv2d(**window), weights=permute(planes, TO_NHWC))
    return through_nhwc(partial(layer, bias=bias), x)


def _on_images(op: ops.Operator, x: Value) -> Value:
    supported("the rank", x.ndim, [4])
    return through_nhwc(partial(apply, op), x)


def _pool(kind: Any, x: Value, size: Any, stride: Any, padding: Any, **rest: Any) -> Value:
    size, stride, padding = (_plane(sizes, x, 0) for sizes in (size, stride or size, padding))
    return _on_images(ops.Pool2d(kind, size=size, stride=stride, padding=padding, **rest), x)


def _max_pool(x: Value, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    return _pool("max", x, size, stride, padding, dilation=_plane(dilation, x, 1), ceil_mode=ceil)


def _average_pool(
    x: Value, size: Any, stride: Any, padding: Any, ceil: bool, counts_padding: bool, divisor: Any
) -> Value:
    supported("divisor_override", divisor, [None])
    return _pool(
        "avg", x, size, stride, padding, ceil_mode=ceil, exclude_padding=not counts_padding
    )


def _adaptive_pool(x: Value, outputs: Sequence[int]) -> Value:
    sizes, rests = zip(*map(divmod, x.shape[-2:], outputs), strict=True)
    supported("the remainder", rests, [(0, 0)])
    return _on_images(ops.Pool2d("avg", size=sizes), x)


def _batch_norm(
    x: Value, scale: Any, bias: Any, mean: Value, variance: Value, momentum: float, epsilon: float
) -> Value:
    op = ops.BatchNorm(epsilon, layout="nchw")
    return apply(op, x, mean=mean, variance=variance, scale=scale, bias=bias)


def _layer_norm(x: Value, shape: Sequence[int], scale: Any, bias: Any, epsilon: float) -> Value:
    return apply(ops.LayerNorm(-len(shape), epsilon=epsilon), x, scale=scale, bias=bias)


def _group_norm(x: Value, scale: Any, bias: Any, *sizes: Any) -> Value:
    *_, groups, epsilon = sizes
    op = ops.GroupNorm(groups, epsilon=epsilon)
    return through_nhwc(partial(apply, op, scale=scale, bias=bias), x)


def _matmul(lhs: Value, rhs: Value) -> Value:
    return apply(ops.MatMul(), lhs=lhs, rhs=rhs)


def _addmm(term: Value, lhs: Value, rhs: Value, beta: float, alpha: float) -> Value:
    supported("alpha and beta", (alpha, beta), [(1, 1)])
    if term.shape != rhs.shape[1:] or not rhs.is_constant:
        return _matmul(lhs, rhs) + term
    return apply(ops.FullyConnected(), lhs, weights=permute(rhs, (1, 0)), bias=term)


def _binary(kind: str, lhs: Value, rhs: Operand, alpha: float = 1) -> Value:
    return lhs.combined(kind, rhs if alpha == 1 else like(rhs, lhs) * alpha)


def _reduce(kind: Any, x: Value, axes: Any, keepdims: bool, dtype: Any = None) -> Value:
    return apply(ops.Reduce(kind, axes=axes or None, keepdims=keepdims), x)


def _clamp(x: Value, low: Any, high: Any) -> Value:
    return activate("clamp", x, min=low, max=high)


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    supported("the scales", (scale, input_scale), [(1, 1)])
    return activate("elu", x, alpha=alpha)


def _pad(x: Value, widths: Sequence[int], value: float) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return apply(ops.Pad([(0, 0)] * (x.ndim - len(pairs)) + pairs, value=value), x)


def _transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    a, b = axis_in(first, x.ndim), axis_in(second, x.ndim)
    order[a], order[b] = b, a
    return permute(x, order)


def _expand(x: Value, sizes: Sequence[int], implicit: bool) -> Value:
    shape = [x.shape[n - len(sizes)] if size < 0 else size for n, size in enumerate(sizes)]
    return (
        reshape(x, shape) if math.prod(shape) == x.info.size else apply(ops.BroadcastTo(shape), x)
    )


def _select(x: Value, axis: int, index: int) -> Value:
    return forms.squeeze(forms.sliced(x, {axis: slice(index, index + 1 or None)}), [axis])


_PLAIN_ACTIVATIONS = {
    **{name: name for name in ("relu", "tanh", "abs", "neg", "exp", "log", "sqrt", "rsqrt", "erf")},
    "sigmoid": "logistic",
    "silu": "swish",
    "hardswish": "hard_swish",
}

# Those with several results give only the first.
CONVERTERS: dict[str, Callable[..., Value]] = {
    **{name: partial(activate, function) for name, function in _PLAIN_ACTIVATIONS.items()},
    **{f"{kind}.Tensor": partial(_binary, kind) for kind in ("add", "sub", "mul", "div")},
    **{f"{kind}.Scalar": partial(_binary, kind) for kind in ("add", "sub", "mul", "div")},
    "_adaptive_avg_pool2d": _adaptive_pool,
    "_log_softmax": lambda x, axis, _: apply(ops.Softmax(axis, log=True), x),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_softmax": lambda x, axis, _: apply(ops.Softmax(axis), x),
    "_unsafe_view": reshape,
    "addmm": _addmm,
    "amax": partial(_reduce, "max"),
    "avg_pool2d": _average_pool,
    "bmm": _matmul,
    "cat": forms.concat,
    "clamp": _clamp,
    "clone": lambda x, memory_format: x,
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "detach": lambda x: x,
    "elu": _elu,
    "expand": _expand,
    "gelu": lambda x, form: activate("gelu_tanh" if form == "tanh" else "gelu", x),
    "hardsigmoid": partial(activate, "hard_sigmoid", alpha=1 / 6, beta=0.5),
    "hardtanh": _clamp,
    "leaky_relu": lambda x, slope: activate("leaky_relu", x, alpha=slope),
    "max_pool2d_with_indices": _max_pool,
    "maximum": partial(_binary, "max"),
    "mean.dim": partial(_reduce, "mean"),
    "minimum": partial(_binary, "min"),
    "mm": _matmul,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "permute": lambda x, order: permute(x, [axis_in(axis, x.ndim) for axis in order]),
    "select.int": _select,
    "slice.Tensor": lambda x, axis, *bounds: forms.sliced(x, {axis: slice(*bounds)}),
    "squeeze.dim": lambda x, axis: forms.squeeze(x, [axis]),
    "sum.dim_IntList": partial(_reduce, "sum"),
    "t": _transpose,
    "transpose.int": _transpose,
    "unsqueeze": lambda x, axis: forms.unsqueeze(x, [axis]),
    "view": reshape,
}
