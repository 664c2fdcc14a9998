"""Cases of pooling, softmax and reductions."""

from typing import Any

from hypothesis import strategies as st

from ... import ops
from ..._tensor_info import BOOL, FLOATS, INT64, DType
from ...ops._rules import in_layout
from .._case import Case
from .._strategies import rarely, shapes, sizes, tensors
from .common import fused_activations, layouts, numeric, requantized
from .products import window_geometry


def pool(draw: st.DrawFn, dtype: DType) -> Case:
    plane, window, geometry = window_geometry(draw, pooling=True)
    settings: dict[str, Any] = {"size": window, **geometry}
    if draw(st.integers(0, 5)) == 5:
        settings = {}
    kinds: list[Any] = ["max", "avg", "l2"] if dtype in FLOATS else ["max", "avg"]
    op = ops.Pool2d(
        draw(st.sampled_from(kinds)),
        ceil_mode=draw(st.booleans()),
        exclude_padding=draw(st.booleans()),
        activation=draw(fused_activations),
        layout=draw(layouts),
        **settings,
    )
    src = numeric(draw, dtype, in_layout((draw(st.integers(1, 2)), *plane, draw(sizes)), op.layout))
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


def softmax(draw: st.DrawFn, dtype: DType) -> Case:
    src = numeric(draw, dtype, shapes(1))
    axis = draw(st.one_of(st.just(-1), st.integers(-src.ndim, src.ndim - 1)))
    op = ops.Softmax(axis, beta=draw(st.sampled_from([1, 0.3, 4])), log=draw(st.booleans()))
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


def reduce(draw: st.DrawFn, dtype: DType) -> Case:
    selecting: list[Any] = ["max", "min", "argmax", "argmin"]
    fewer = {BOOL: ["any", "all", "max", "min"], INT64: ["sum", "prod", *selecting]}
    kinds = fewer.get(dtype, ["sum", "mean", "prod", "sum_squares", *selecting])
    kind: Any = draw(st.sampled_from(kinds))
    # A long product leaves float64's range on the way, at a point that depends on the order.
    most = 32 if kind == "prod" else 200_000 if rarely(draw) else 6000
    src = numeric(draw, dtype, shapes(0, 5, empty=kind not in selecting, most=most))
    some_axes = (
        st.lists(st.integers(-src.ndim, src.ndim - 1), max_size=4) if src.ndim else st.just([])
    )
    op = ops.Reduce(kind, axes=draw(st.one_of(some_axes, st.none())), keepdims=draw(st.booleans()))
    dst = (
        None if "arg" in kind else requantized(draw, src, required=kind in ("prod", "sum_squares"))
    )
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=dst)
