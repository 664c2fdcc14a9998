"""The strategies of three spatial axes. The tolerances are those of two."""

from typing import Any, get_args

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import BYTES, FLOATS, QUANTIZED, DType
from opslib.ops._checks import in_layout
from opslib.ops.volumes import VolumeLayout
from .._case import Case, strategy_for
from .._strategies import tensors
from .common import fused_activations, image_count, numeric, requantized
from .products import product_case

_channels = st.sampled_from([3, 1, 8, 17])


def _geometry(draw: st.DrawFn) -> tuple[list[int], list[int], dict[str, Any]]:
    window, stride, dilation = ([draw(st.integers(1, most)) for _ in "dhw"] for most in (3, 2, 2))
    padding = [[draw(st.integers(0, taps - 1)) for _ in range(2)] for taps in window]
    volume = [x * taps + draw(st.integers(0, 4)) for x, taps in zip(dilation, window, strict=True)]
    settings = {
        "stride": stride,
        "dilation": dilation,
        "padding": draw(st.sampled_from([padding, "same"])),
    }
    return volume, window, settings | {"layout": draw(st.sampled_from(get_args(VolumeLayout)))}


@strategy_for(ops.Conv3d, FLOATS + BYTES)
def conv3d(draw: st.DrawFn, dtype: DType) -> Case:
    volume, window, settings = _geometry(draw)
    op, depth = ops.Conv3d(groups=draw(st.sampled_from([1, 1, 2])), **settings), draw(_channels)
    src = in_layout((image_count(draw), *volume, op.groups * depth), op.layout)
    weights = in_layout((op.groups * draw(_channels), *window, depth), op.layout)
    return product_case(draw, op, dtype, src, weights, 0)


@strategy_for(ops.Pool3d, FLOATS + QUANTIZED)
def pool3d(draw: st.DrawFn, dtype: DType) -> Case:
    volume, window, settings = _geometry(draw)
    kinds: list[Any] = ["max", "avg", "l2"] if dtype in FLOATS else ["max", "avg"]
    op = ops.Pool3d(
        draw(st.sampled_from(kinds)),
        ceil_mode=draw(st.booleans()),
        exclude_padding=draw(st.booleans()),
        activation=draw(fused_activations),
        **draw(st.sampled_from([{"size": window, **settings}] * 4 + [{}])),
    )
    src = numeric(
        draw, dtype, in_layout((draw(st.integers(1, 2)), *volume, draw(_channels)), op.layout)
    )
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))
