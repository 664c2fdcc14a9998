"""The strategies and tolerances of pooling."""

from typing import Any

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import FLOATS, QUANTIZED, DType
from opslib.ops._checks import in_layout
from .._case import Case, strategy_for
from .._strategies import sizes, tensors
from .common import fused_activations, layouts, numeric, requantized
from .intervals import EPSILON, Interval, activated, float_tolerance_for, in_float32, magnitude
from .products import window_geometry


@strategy_for(ops.Pool2d, FLOATS + QUANTIZED)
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


@float_tolerance_for(ops.Pool2d, ops.Pool3d)
def pool_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Pool2d | ops.Pool3d)
    error = 0 if case.op.kind == "max" else 32 * EPSILON * in_float32(case, magnitude)
    return activated(in_float32(case), error, case.op.activation, case)
