"""Products, pools and normalizations."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOATS
from opslib._errors import ModelError
from ..._ir import forms
from ..._ir.forms import TO_NHWC, permute, through_nhwc
from ..._ir.values import Value, apply
from ..._source import supported
from ..arguments import Arguments, Converter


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


def _product(lhs: Value, rhs: Value) -> Value:
    supported("the dtype", lhs.dtype, FLOATS)
    return forms.matmul(lhs, rhs)


def _addmm(args: Arguments) -> Value:
    term: Value = args.self
    lhs, rhs = args.mat1, args.mat2
    weights = rhs.made_by(ops.Permute).get("src")
    if term.shape != rhs.shape[1:] or weights is None:
        return _product(lhs, rhs) + term
    return apply(ops.FullyConnected(), lhs, weights=weights, bias=term)


CONVERTERS: dict[str, Converter] = {
    "_adaptive_avg_pool2d": _adaptive_pool,
    "_log_softmax": partial(_softmax, log=True),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_softmax": partial(_softmax, log=False),
    "addmm": _addmm,
    "avg_pool2d": lambda args: _pool("avg", args, exclude_padding=not args.count_include_pad),
    "baddbmm": lambda args: _product(args.batch1, args.batch2) + args.self,
    "bmm": lambda args: _product(args.self, args.mat2),
    "convolution": _convolution,
    "max_pool2d_with_indices": lambda args: _pool(
        "max", args, dilation=_plane(args.dilation, args.self, 1)
    ),
    "mm": lambda args: _product(args.self, args.mat2),
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
}
