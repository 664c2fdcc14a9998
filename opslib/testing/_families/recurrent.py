"""The strategies and tolerances of recurrent layers. Those in integers are exact."""

from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import (
    FLOATS,
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
    QuantizationInfo,
    TensorInfo,
)
from opslib.ops.recurrent import BASIC_CODES, MATRICES, Direction, Range, Recurrent
from .._case import Case, strategy_for, tolerance_for
from .._strategies import rarely, tensors
from .graphs import GRAPH_ERROR
from .intervals import Interval, magnitude, within

# A last-bit difference may move a code of a dynamically quantized state by one step.
DYNAMIC_ERROR = 0.02

_widths = st.sampled_from([3, 8, 1, 17, 40])
_clips = st.sampled_from([None, None, 0.5])
_couplings = st.sampled_from([None, "input", "forget"])


def _order(draw: st.DrawFn) -> dict[str, Any]:
    return {
        "direction": draw(st.sampled_from(get_args(Direction))),
        "time_major": draw(st.booleans()),
    }


def _shapes(draw: st.DrawFn, op: Recurrent) -> dict[str, tuple[int, ...]]:
    """Those of the required inputs, and of some optional ones."""
    slots = [x for x in op._slots.inputs if x not in op._slots.optional or draw(st.booleans())]
    slots = [slot for slot in slots if slot != "projection_bias" or "projection" in slots]
    length, batch = (
        0 if rarely(draw) else draw(st.sampled_from(x)) for x in ([3, 1, 6], [1, 2, 5])
    )
    units, count = draw(_widths), len(op._gates) * (1 + (op.direction == "both"))
    units += "norm" in slots and 2
    width = draw(_widths) if "projection" in slots else units
    src = (length, batch) if op.time_major else (batch, length)
    infos = {
        "src": TensorInfo((*src, draw(_widths)), INT8),
        "recurrent": TensorInfo((count * units, width), INT8),
    }
    shapes = op._shapes(infos, has_projection="projection" in slots) | {"src": infos["src"].shape}
    return {slot: shapes[slot] for slot in slots}


def _lengths(draw: st.DrawFn, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(
        [draw(st.integers(-1, 7)) for _ in range(shape[0])], draw(st.sampled_from("il"))
    )


def _real_case(draw: st.DrawFn, kind: Any, dtype: DType, **settings: Any) -> Case:
    op = kind(
        clip=draw(_clips),
        quantize=draw(st.sampled_from(get_args(Range))),
        **_order(draw),
        **settings,
    )
    shapes, inputs, infos = _shapes(draw, op), {}, {}
    # A layer norm magnifies the noise of quantizing without bound.
    is_dynamic = "norm" not in shapes and draw(st.integers(0, 2)) == 2
    for slot, shape in shapes.items():
        values = np.tanh(np.random.default_rng(draw(st.integers(0, 255))).standard_normal(shape))
        # Small weights keep the steps from magnifying rounding errors.
        gain = 1 / max(shape[-1], 1) ** 0.75 if slot in MATRICES else 1
        inputs[slot] = _lengths(draw, shape) if slot == "lengths" else (values * gain).astype(dtype)
        if slot in MATRICES and is_dynamic:
            steps = np.linspace(0.5, 1, shape[0]) * gain / 127
            inputs[slot] = (values * 127).astype(INT8)
            infos[slot] = TensorInfo(shape, INT8, QuantizationInfo(steps, 0, 0))
    return Case(op, inputs, **infos)


@strategy_for(ops.Rnn, FLOATS)
def rnn(draw: st.DrawFn, dtype: DType) -> Case:
    return _real_case(
        draw, ops.Rnn, dtype, activation=draw(st.sampled_from(["tanh", "relu", None]))
    )


@strategy_for(ops.Gru, FLOATS)
def gru(draw: st.DrawFn, dtype: DType) -> Case:
    activations = draw(st.sampled_from([("logistic", "tanh"), ("hard_sigmoid", "relu6")]))
    return _real_case(
        draw, ops.Gru, dtype, activations=activations, linear_before_reset=draw(st.booleans())
    )


def _cell(draw: st.DrawFn) -> dict[str, Any]:
    return {"coupled": draw(_couplings), "cell_clip": draw(_clips), "projection_clip": draw(_clips)}


@strategy_for(ops.Lstm, FLOATS)
def lstm(draw: st.DrawFn, dtype: DType) -> Case:
    activations = draw(
        st.sampled_from([("logistic", "tanh", "tanh"), ("hard_sigmoid", "relu6", None)])
    )
    return _real_case(draw, ops.Lstm, dtype, activations=activations, **_cell(draw))


@tolerance_for(ops.Rnn, ops.Gru, ops.Lstm)
def recurrent_tolerance(case: Case, slot: str) -> Interval:
    is_dynamic = any(info.quantization for info in case.infos.values())
    peak = max(float(magnitude(x).max(initial=1)) for x in case.expected.values())
    return within(case, slot, (DYNAMIC_ERROR if is_dynamic else GRAPH_ERROR) * peak)


def _integer_case(
    draw: st.DrawFn, op: Recurrent, types: dict[str, tuple[DType, QuantizationInfo]]
) -> Case:
    shapes = _shapes(draw, op)
    infos = {slot: TensorInfo(shape, *types.get(slot, (INT32,))) for slot, shape in shapes.items()}
    inputs = {slot: draw(tensors(info)) for slot, info in infos.items()}
    if "lengths" in inputs:
        inputs["lengths"] %= 7
    return Case(op, inputs, **infos)


@strategy_for(ops.QuantizedLstm, (INT8,))
def quantized_lstm(draw: st.DrawFn, dtype: DType) -> Case:
    own: dict[str, Any] = {
        "hidden_scale": draw(st.sampled_from([None, 0.007])),
        "hidden_zero_point": draw(st.sampled_from([None, 3])),
    }
    op = ops.QuantizedLstm(
        gate_scales=(0.007, 0.001, 0.003, 0.0005), **own, **_order(draw), **_cell(draw)
    )
    types = {
        **{
            slot: (INT8, QuantizationInfo(0.008, draw(st.sampled_from([0, -9]))))
            for slot in ("src", "hidden")
        },
        **{slot: (INT8, QuantizationInfo(0.003 + 0.001 * n)) for n, slot in enumerate(MATRICES)},
        **dict.fromkeys(("peepholes", "norm"), (INT16, QuantizationInfo(3e-5))),
        "cell": (INT16, QuantizationInfo(2.0 ** -draw(st.sampled_from([11, 15, 9])))),
    }
    return _integer_case(draw, op, types)


@strategy_for(ops.BasicQuantizedLstm, (UINT8,))
def basic_lstm(draw: st.DrawFn, dtype: DType) -> Case:
    weights = QuantizationInfo(
        draw(st.sampled_from([0.004, 0.05])), draw(st.sampled_from([128, 100]))
    )
    types = {
        **dict.fromkeys(("src", "hidden"), (UINT8, BASIC_CODES)),
        **dict.fromkeys(MATRICES, (UINT8, weights)),
        "cell": (INT16, QuantizationInfo(2.0**-11)),
    }
    return _integer_case(draw, ops.BasicQuantizedLstm(**_order(draw)), types)
