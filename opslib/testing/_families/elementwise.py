"""The strategies and tolerances of activations, arithmetic, comparisons and conversions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    BOOL,
    DTYPES,
    FLOATS,
    INT32,
    QUANTIZED,
    REALS,
    DType,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
)
from opslib.ops._checks import is_exact
from opslib.ops.elementwise import (
    BOOL_KINDS,
    INTEGER_FUNCTIONS,
    INTEGER_KINDS,
    INTEGERS,
    Kind,
    Relation,
    can_saturate,
)
from .._case import Case, strategy_for
from .._strategies import quantizations, shapes, tensor_infos, tensors
from .common import activations, fused_activations, fused_clamps, numeric, requantized
from .intervals import (
    EPSILON,
    FUNCTION_ERROR,
    NEGLIGIBLE,
    Interval,
    activated,
    float_tolerance_for,
    in_float32,
    magnitude,
    real_magnitude,
    within,
)


def _plain_or_quantized(draw: st.DrawFn, dtype: DType) -> TensorInfo:
    return draw(tensor_infos([dtype], quantized=draw(st.sampled_from([True, True, False]))))


@st.composite
def _integer_clamps(draw: st.DrawFn) -> ops.Activation:
    bounds = st.one_of(st.sampled_from([-np.inf, -2.5, 3.5, np.inf]), st.integers(-(2**63), 2**63))
    low, high = sorted([draw(bounds), draw(bounds)])
    return ops.Activation("clamp", min=low, max=high)


@strategy_for(ops.Activation, FLOATS + INTEGERS)
def activation(draw: st.DrawFn, dtype: DType) -> Case:
    src = _plain_or_quantized(draw, dtype)
    functions: list[Any] = [*INTEGER_FUNCTIONS, "relu", "relu1", "relu6", "identity"]
    of_integers = st.one_of(st.sampled_from(functions).map(ops.Activation), _integer_clamps())
    op = draw(of_integers if is_exact(src) else activations())
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


@float_tolerance_for(ops.Activation)
def activation_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Activation)
    return activated(case.inputs["src"].astype(np.float64), 0, case.op, case)


def _broadcast_to(draw: st.DrawFn, shape: tuple[int, ...]) -> tuple[int, ...]:
    kept = [1 if draw(st.integers(0, 3)) == 3 else size for size in shape]
    return tuple(kept[draw(st.one_of(st.just(0), st.integers(0, len(shape)))) :])


def _operands(draw: st.DrawFn, like: TensorInfo) -> dict[str, TensorInfo]:
    """Infos that broadcast to the shape of ``like``. If quantized, they usually differ in how."""
    lhs, rhs = (replace(like, shape=_broadcast_to(draw, like.shape)) for _ in range(2))
    if like.quantization and draw(st.integers(0, 3)):
        rhs = numeric(draw, draw(st.sampled_from([like.dtype, *QUANTIZED])), rhs.shape)
    return {"lhs": lhs, "rhs": rhs}


def _contents(draw: st.DrawFn, infos: dict[str, TensorInfo]) -> dict[str, Array]:
    return {slot: draw(tensors(info)) for slot, info in infos.items()}


@strategy_for(ops.Binary, (*FLOATS, *INTEGERS, BOOL))
def binary(draw: st.DrawFn, dtype: DType) -> Case:
    like = _plain_or_quantized(draw, dtype)
    kinds: Sequence[Any] = get_args(Kind)
    if dtype == BOOL:
        kinds, fused = BOOL_KINDS, None
    elif is_exact(like):
        fused = draw(st.one_of(fused_clamps, _integer_clamps()))
    else:
        kinds, fused = [k for k in kinds if k not in INTEGER_KINDS], draw(fused_activations)
    kind = draw(st.sampled_from(kinds))
    op = ops.Binary(
        kind, activation=fused, saturate=can_saturate(kind, like) and draw(st.booleans())
    )
    infos = _operands(draw, like)
    inputs = _contents(draw, infos)
    if dtype != BOOL and like.quantization is None and draw(st.booleans()):
        # Small whole numbers are the interesting exponents, divisors and shift counts.
        inputs["rhs"] = _whole_below(inputs["rhs"], 8 * dtype.itemsize + 2)
    return Case(op, inputs, **infos, dst=requantized(draw, like, required=True))


def _whole_below(x: Array, limit: int) -> Array:
    return np.asarray(np.fmod(np.nan_to_num(x, posinf=0, neginf=0), limit) // 1, x.dtype)


@float_tolerance_for(ops.Binary)
def binary_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.Binary)
    exact = in_float32(case)
    # OpenCL allows its pow 16 units in the last place.
    units = {"pow": 16, "mod": 0, "fmod": 0}.get(case.op.kind, 3)
    error = units * EPSILON * np.abs(exact) + NEGLIGIBLE * (case.op.kind == "pow")
    return activated(exact, error, case.op.activation, case)


@strategy_for(ops.Compare, (*FLOATS, *INTEGERS, BOOL))
def compare(draw: st.DrawFn, dtype: DType) -> Case:
    infos = _operands(draw, _plain_or_quantized(draw, dtype))
    inputs = _contents(draw, infos)
    if draw(st.booleans()):
        # Few distinct values make many pairs equal.
        inputs = {slot: _whole_below(x, 3) for slot, x in inputs.items()}
    return Case(ops.Compare(draw(st.sampled_from(get_args(Relation)))), inputs, **infos)


@strategy_for(ops.Select, REALS)
def select(draw: st.DrawFn, dtype: DType) -> Case:
    """``dtype`` is that of the values, since the condition has only one."""
    like = _plain_or_quantized(draw, dtype)
    infos = {"condition": TensorInfo(_broadcast_to(draw, like.shape), BOOL)} | _operands(draw, like)
    differ = replace(infos["rhs"], shape=like.shape) != like
    dst = requantized(draw, like, required=differ)
    return Case(ops.Select(), _contents(draw, infos), **infos, dst=dst)


def _any_quantization(draw: st.DrawFn, dtype: DType, shape: tuple[int, ...]) -> QuantizationInfo:
    axis = draw(st.sampled_from([None, None, *range(len(shape))]))
    return draw(quantizations(dtype, shape, axis))


@strategy_for(ops.Quantize, (*FLOATS, *QUANTIZED, INT32))
def quantize(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes())
    src = TensorInfo(
        shape, dtype, None if dtype in FLOATS else _any_quantization(draw, dtype, shape)
    )
    stored = draw(st.sampled_from(QUANTIZED))
    dst = OutputInfo(stored, _any_quantization(draw, stored, shape))
    return Case(ops.Quantize(), {"src": draw(tensors(src))}, src=src, dst=dst)


@strategy_for(ops.Dequantize, (*QUANTIZED, INT32))
def dequantize(draw: st.DrawFn, dtype: DType) -> Case:
    shape = draw(shapes())
    src = TensorInfo(shape, dtype, _any_quantization(draw, dtype, shape))
    dst = OutputInfo(draw(st.sampled_from(FLOATS)))
    return Case(ops.Dequantize(), {"src": draw(tensors(src))}, src=src, dst=dst)


@strategy_for(ops.Cast, REALS)
def cast(draw: st.DrawFn, dtype: DType) -> Case:
    src = draw(tensor_infos([dtype]))
    return Case(ops.Cast(draw(st.sampled_from(REALS))), {"src": draw(tensors(src))}, src=src)


@strategy_for(ops.BitCast, [dtype for dtype in DTYPES if dtype != BOOL])
def bit_cast(draw: st.DrawFn, dtype: DType) -> Case:
    alike = [x for x in DTYPES if x.itemsize == dtype.itemsize and x != BOOL]
    return Case(
        ops.BitCast(draw(st.sampled_from(alike))),
        {"src": draw(tensors(draw(tensor_infos([dtype]))))},
    )


@strategy_for(ops.Not, (*INTEGERS, BOOL))
def invert(draw: st.DrawFn, dtype: DType) -> Case:
    return Case(ops.Not(), {"src": draw(tensors(draw(tensor_infos([dtype]))))})


_FORMULAS: tuple[Any, ...] = (
    lambda x, gate: x * gate.apply("swish"),
    lambda a, b, share: a + (b - a) * share.apply("logistic"),
    lambda x, y: np.where(x > y, np.tanh(x), np.maximum(y, 0)),
    lambda x, unused: x,
    lambda x: abs(x) + 1,
)


@strategy_for(ops.Formula, FLOATS + QUANTIZED)
def formula(draw: st.DrawFn, dtype: DType) -> Case:
    op, like = ops.Formula(draw(st.sampled_from(_FORMULAS))), numeric(draw, dtype)
    infos = {
        slot: numeric(
            draw,
            draw(st.sampled_from([dtype, dtype, *FLOATS])) if n else dtype,
            _broadcast_to(draw, like.shape),
        )
        for n, slot in enumerate(op._slots.inputs)
    }
    inputs = {slot: draw(tensors(info, extremes=False)) for slot, info in infos.items()}
    return Case(op, inputs, **infos, dst=requantized(draw, like, required=True))


@float_tolerance_for(ops.Formula)
def formula_tolerance(case: Case, slot: str) -> Interval | None:
    sizes = sum(real_magnitude(case, name) for name in case.inputs)
    return within(case, slot, FUNCTION_ERROR * (sizes + magnitude(case.expected[slot])))
