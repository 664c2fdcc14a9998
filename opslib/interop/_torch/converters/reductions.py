"""Sums, means, extremes and running sums."""

from functools import partial
from typing import Any

from opslib import ops
from opslib._core.tensor_info import INT64
from ..._ir.values import Value, apply
from ..arguments import Arguments, Converter
from .casting import as_type


def _source(args: Arguments) -> Value:
    args.ignore("dtype")
    return as_type(args.self, args.result.dtype)


def _folded(op: ops.Operator, args: Arguments) -> Value:
    x = _source(args)
    is_sum = isinstance(op, ops.CumSum) or getattr(op, "kind", None) == "sum"
    if is_sum and x.dtype.kind in "iu" and x.dtype.itemsize < 8:
        # PyTorch's integer sums wrap, where opslib's saturate.
        return as_type(apply(op, as_type(x, INT64)), x.dtype)
    return apply(op, x)


def _along(kind: Any, args: Arguments) -> Value:
    axes = args.dim if args.dim != [] else None
    return _folded(ops.Reduce(kind, axes=axes, keepdims=args.keepdim), args)


def _of_all(kind: Any, args: Arguments) -> Value:
    return _folded(ops.Reduce(kind), args)


CONVERTERS: dict[str, Converter] = {
    **{kind: partial(_of_all, kind) for kind in ("all", "any", "max", "mean", "min", "sum")},
    **{f"{kind}.dim": partial(_along, kind) for kind in ("all", "any", "mean")},
    "amax": partial(_along, "max"),
    "amin": partial(_along, "min"),
    "cumsum": lambda args: _folded(ops.CumSum(args.dim), args),
    "sum.dim_IntList": partial(_along, "sum"),
}
