"""Element-wise operators at the values that random data never reaches."""

import ctypes
import ctypes.util
import operator
import typing
from dataclasses import replace
from fractions import Fraction
from math import inf, nan, trunc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import (
    ConfigError,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    cpu,
    ops,
    reference,
    testing,
)
from opslib.ops.elementwise import INTEGERS, Function
from ..support.helpers import Quantized, described, floats, noise, run

FLOAT32 = np.finfo(np.float32)
ULP = float(FLOAT32.eps)
SIZES = [0, 1e-45, 3e-39, FLOAT32.tiny, 0.5, 1, 1.5, 2, 2.5, 3, 2**24 - 1, FLOAT32.max, inf, nan]
SPECIAL = np.float32([*SIZES, *np.negative(SIZES)])


@pytest.fixture(params=[*cpu.targets()[:1], "cpu", pytest.param("cl", marks=pytest.mark.slow)])
def backend(request):
    """With the weakest target too, since it may lack a fused multiply-add."""
    if request.param == "cl":
        return request.getfixturevalue("cl_backend")
    return cpu.Backend(target=None if request.param == "cpu" else request.param)


def any_floats(count, seed=0):
    x = np.random.default_rng(seed).integers(2**32, size=count, dtype=np.uint32).view(np.float32)
    return np.where(np.isnan(x), 1, x)


def expected(op, **inputs):
    return reference.run(op, inputs)["dst"]


def assert_close(actual, wanted, ulps):
    """Zeros must have the right sign as well."""
    assert_allclose(actual, wanted, rtol=ulps * ULP, atol=ulps * FLOAT32.smallest_subnormal)
    assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize(
    ("function", "ulps"),
    [
        *((name, 0) for name in ("neg", "floor", "ceil", "round")),
        *((name, 3) for name in ("reciprocal", "rsqrt", "log", "log1p", "sin", "cos")),
        *((name, 4) for name in ("exp", "expm1", "erf")),
    ],
)
def test_functions_are_accurate_over_all_of_float32(backend, function, ulps):
    quarter_turns = np.float32(np.arange(30_000) * (np.pi / 2))
    # No float32 is closer to a multiple of pi / 2.
    hardest = np.float32([16367173 * 2.0**72])
    dense = (np.linspace(-end, end, 40_001, dtype=np.float32) for end in (4.5, 105))
    x = np.concatenate([SPECIAL, any_floats(100_000), quarter_turns, hardest, *dense])
    op = ops.Activation(function)
    actual = run(backend, op, src=x)
    assert_close(actual, expected(op, src=x), ulps)
    if function in ("sin", "cos", "erf"):
        assert np.nanmax(np.abs(actual)) == 1


@pytest.mark.parametrize(
    ("function", "x", "y"),
    [
        ("sign", [-inf, -1e-45, 0, 7, nan], [-1, -1, 0, 1, nan]),
        ("round", [-2.5, -1.5, 0.5, 0.49999997, 8388609], [-2, -2, 0, 0, 8388609]),
        ("hard_sigmoid", [-inf, -3, 0, 3, nan], [0, 0, 0.5, 1, nan]),
        ("exp", [-inf, -200, 0, 89, nan], [0, 0, 1, inf, nan]),
        ("log", [-1, 0, 1, inf, nan], [nan, -inf, 0, inf, nan]),
        ("cos", [-inf, -1e-9, 0, inf, nan], [nan, 1, 1, nan, nan]),
        ("erf", [-inf, -4, 0, 1e30, nan], [-1, -1, 0, 1, nan]),
    ],
)
def test_exact_values(backend, function, x, y):
    assert_array_equal(run(backend, ops.Activation(function), src=x), np.float32(y))


@pytest.mark.parametrize("function", typing.get_args(Function))
def test_every_function_of_special_values(backend, function):
    op = ops.Activation(function)
    testing.check_outputs(testing.Case(op, {"src": SPECIAL}), run(backend, op, src=SPECIAL))


def test_an_angle_does_not_depend_on_its_neighbours(backend):
    x = noise(64) * 100
    among_huge = np.where(np.arange(64) % 2, x, np.float32(1e30))
    first, second = (run(backend, ops.Activation("sin"), src=src) for src in (x, among_huge))
    assert_close(first[1::2], second[1::2], 0 if isinstance(backend, cpu.Backend) else 4)


def test_special_powers_are_those_of_c(backend):
    powf = ctypes.CDLL(ctypes.util.find_library("m")).powf
    powf.restype, powf.argtypes = ctypes.c_float, [ctypes.c_float] * 2
    table = np.float32([[powf(x, y) for y in SPECIAL] for x in SPECIAL])
    op, column = ops.Binary("pow"), SPECIAL[:, None]
    assert_close(expected(op, lhs=column, rhs=SPECIAL), table, 1)
    assert_close(run(backend, op, lhs=column, rhs=SPECIAL), table, 16)
    # Here each row has one exponent.
    assert_close(run(backend, op, lhs=SPECIAL, rhs=column), table.T, 16)


@pytest.mark.parametrize("target", cpu.targets())
def test_powers_on_the_cpu_are_within_one_unit_and_exact_if_they_can_be(target):
    backend, op = cpu.Backend(target=target), ops.Binary("pow")
    x = np.concatenate([np.abs(any_floats(50_000)), np.abs(1 + noise(50_000) / 4)])
    y = np.float32(np.random.default_rng(1).uniform(-150, 128, x.size) / np.log2(x + (x == 1)))
    assert_close(run(backend, op, lhs=x, rhs=y), expected(op, lhs=x, rhs=y), 1)
    bases, exponents = np.arange(-15, 16)[:, None], np.arange(7)
    actual = run(backend, op, lhs=np.float32(bases), rhs=np.float32(exponents))
    assert_array_equal(actual, bases**exponents)


@pytest.mark.parametrize("kind", ["mod", "fmod"])
def test_float_remainders_are_exact(backend, kind):
    a, b = (
        np.concatenate([SPECIAL, any_floats(200, seed), noise(50, seed=seed)]) for seed in (1, 2)
    )
    op, inputs = ops.Binary(kind), {"lhs": a[:, None], "rhs": b}
    assert_close(run(backend, op, **inputs), expected(op, **inputs), 0)


def edge_values(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bits = 8 * dtype.itemsize
    root = int(high**0.5)
    sizes = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, root - 1, root, root + 1, high // 3, high]
    values = {low, high - 1, *sizes, *(-size for size in sizes)}
    return sorted(value for value in values if low <= value <= high)


def each_integer_type(backend):
    """A build takes OpenCL drivers so long that there one type stands for all."""
    return INTEGERS if isinstance(backend, cpu.Backend) else [np.dtype("int64")]


def in_python(kind, a, b, bits):
    if kind == "pow":
        return pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0
    if kind.startswith("shift"):
        count = b if 0 <= b < bits else bits
        return a << count if kind == "shift_left" else a >> count
    if b == 0:
        return 0
    quotient = a // b if kind in ("div", "mod") else trunc(Fraction(a, b))
    return quotient if kind.endswith("div") else a - quotient * b


@pytest.mark.parametrize(
    "kind", ["div", "trunc_div", "mod", "fmod", "pow", "shift_left", "shift_right"]
)
def test_integer_arithmetic_is_pythons_but_wraps(backend, kind):
    for dtype in each_integer_type(backend):
        values, bits = edge_values(dtype), 8 * dtype.itemsize
        table = [[in_python(kind, a, b, bits) % 2**bits for b in values] for a in values]
        wanted = np.array(table, f"uint{bits}").view(dtype)
        inputs = {"lhs": np.array(values, dtype)[:, None], "rhs": np.array(values, dtype)}
        assert_array_equal(expected(ops.Binary(kind), **inputs), wanted, strict=True)
        assert_array_equal(run(backend, ops.Binary(kind), **inputs), wanted, strict=True)


@pytest.mark.parametrize(
    ("function", "exact"),
    [("neg", operator.neg), ("abs", abs), ("square", lambda x: x * x), ("sign", np.sign)],
)
def test_integer_activations_saturate(backend, function, exact):
    for dtype in each_integer_type(backend):
        values, codes = edge_values(dtype), np.iinfo(dtype)
        actual = run(backend, ops.Activation(function), src=np.array(values, dtype))
        assert actual.tolist() == [min(max(exact(x), codes.min), codes.max) for x in values]


def test_whole_bounds_stay_exact(backend):
    low, high = -(2**53) - 1, 2**62 + 1
    op = ops.Activation("clamp", min=low, max=high)
    x = np.int64([-(2**63), low + 1, high - 2, 2**63 - 1])
    for result in (run(backend, op, src=x), expected(op, src=x)):
        assert result.tolist() == [low, low + 1, high - 2, high]
    assert run(backend, op, src=[-inf, inf]).tolist() == [-(2.0**53), 2.0**62]


def test_int64_reductions_are_exact(backend):
    big = 2**60
    x = np.int64([[big, big + 1, -1, big + 1], [3, -(2**58) - 1, 1, 5]])
    results = {
        "sum": [3 * big + 1, 8 - 2**58],
        "prod": [-big, -15 * (2**58 + 1)],
        "argmax": [1, 3],
        "argmin": [2, 1],
    }
    for kind, wanted in results.items():
        assert run(backend, ops.Reduce(kind, axes=1), src=x).tolist() == wanted


@pytest.mark.parametrize("relation", ["not_equal", "less_equal", "greater"])
def test_only_not_equal_holds_for_nan(backend, relation):
    actual = run(backend, ops.Compare(relation), lhs=SPECIAL[:, None], rhs=SPECIAL)
    assert_array_equal(actual, getattr(np, relation)(SPECIAL[:, None], SPECIAL), strict=True)


def test_quantized_operands_compare_and_are_selected_by_value(backend):
    lhs, rhs = Quantized([10, 12, 255], "uint8", 0.5, 10), Quantized([0, 3, 100], "int8", 0.25, -1)
    assert run(backend, ops.Compare("equal"), lhs=lhs, rhs=rhs).tolist() == [False, True, False]
    dst, condition = OutputInfo("int8", QuantizationInfo(0.25, 5)), np.array([False, True, True])
    chosen = run(backend, ops.Select(), dst, condition=condition, lhs=lhs, rhs=rhs)
    assert chosen.tolist() == [6, 9, 127]


def test_any_byte_but_zero_is_true(backend):
    lhs, rhs = np.uint8([[0, 1, 2, 255], [0, 2, 1, 0]]).view(bool)
    assert run(backend, ops.Binary("xor"), lhs=lhs, rhs=rhs).tolist() == [False] * 3 + [True]


@pytest.mark.parametrize("function", ["floor", "sign", "reciprocal", "rsqrt", "log", "cos"])
@pytest.mark.parametrize(
    "op",
    [ops.Conv2d(padding=1), ops.Conv2d(groups=5), ops.Pool2d("avg", size=2)],
    ids=["dense", "depthwise", "pool"],
)
def test_steps_poles_and_waves_can_be_fused(op, function):
    """The strategies leave these out of fused activations."""
    src = np.round(noise(1, 6, 7, 5)) * 1e4
    inputs = {"src": src}
    if isinstance(op, ops.Conv2d):
        inputs["weights"] = noise(5, 3, 3, 5 // op.groups)
    case = testing.Case(replace(op, activation=function), inputs)
    testing.check_outputs(case, cpu.configure(case.op, **case.infos)(case.inputs))


@pytest.mark.parametrize("function", ["erf", "exp", "log", "rsqrt", "round", "sign", "sin"])
def test_tables_match_the_reference_on_every_code(function):
    arrays, infos = described(src=Quantized(range(256), "uint8", 0.05, 100))
    op = ops.Activation(function)
    assert_array_equal(
        cpu.configure(op, **infos)(arrays), reference.run(op, arrays, **infos)["dst"]
    )


def plain(dtype, *shape):
    return TensorInfo(shape, dtype)


def codes(scale):
    return TensorInfo((), "int8", QuantizationInfo(scale))


@pytest.mark.parametrize(
    ("op", "infos", "message"),
    [
        (ops.Activation("exp"), [plain("int64")], "src must be float32, float16 or bfloat16"),
        (ops.Binary("xor"), [floats(), floats()], "lhs must be uint8, .* or bool"),
        (ops.Binary("shift_left"), [codes(1), codes(1)], "lhs must be uint8, .* or uint64, got"),
        (ops.Binary("add"), [plain("bool")] * 2, "lhs must be float32"),
        (ops.Binary("or", activation="relu"), [plain("bool")] * 2, "left out for bool"),
        (ops.Binary("add", activation="tanh"), [plain("int8")] * 2, "a clamp for int8"),
        (ops.Compare("less"), [plain("int32"), plain("int64")], "rhs must be int32"),
        (ops.Select(), [plain("uint8"), floats(), floats()], "condition must be bool"),
        (ops.Select(), [plain("bool", 2), floats(3), floats()], "condition must be of a shape"),
        (ops.Select(), [plain("bool"), codes(1), codes(2)], "dst must be"),
        (ops.Reduce("mean"), [plain("int64", 2)], "src must be"),
    ],
)
def test_refusals_name_their_cause(op, infos, message):
    with pytest.raises(ConfigError, match=message):
        cpu.configure(op, **dict(zip(op._slots.inputs, infos, strict=True)))
