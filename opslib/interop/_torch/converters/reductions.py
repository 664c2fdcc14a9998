"""Sums, means, extremes and running sums."""

from functools import partial
from typing import Any

from opslib import ops
from ..._ir.values import Value, apply
from ..arguments import Arguments, Converter
from .casting import as_type


def _source(args: Arguments) -> Value:
    args.ignore("dtype")
    return as_type(args.self, args.result.dtype)


def _along(kind: Any, args: Arguments) -> Value:
    axes = args.dim if args.dim != [] else None
    return apply(ops.Reduce(kind, axes=axes, keepdims=args.keepdim), _source(args))


def _of_all(kind: Any, args: Arguments) -> Value:
    return apply(ops.Reduce(kind), _source(args))


CONVERTERS: dict[str, Converter] = {
    **{kind: partial(_of_all, kind) for kind in ("all", "any", "max", "mean", "min", "sum")},
    **{f"{kind}.dim": partial(_along, kind) for kind in ("all", "any", "mean")},
    "amax": partial(_along, "max"),
    "amin": partial(_along, "min"),
    "cumsum": lambda args: apply(ops.CumSum(args.dim), _source(args)),
    "sum.dim_IntList": partial(_along, "sum"),
}
