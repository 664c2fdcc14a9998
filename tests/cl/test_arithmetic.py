"""OpenCL devices that lack float64, divide inexactly and flush subnormal numbers, as phones do."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, testing
from opslib._lowering.ir.formulas.tracing import trace
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.rules.dispatch import rule_for
from opslib.cl import _formulas
from ..support.cl_samples import check, posing_as, posing_as_a_phone
from ..support.helpers import Quantized, described, noise, run

pytestmark = pytest.mark.slow

# Each is within the error that OpenCL allows.
INEXACT = {
    "reciprocal": ("{0} * (1 / {1})", "{0} * rsqrt({0})"),
    "too large": ("{0} / {1} * 0x1.000002p0f", "sqrt({0}) * 0x1.000002p0f"),
    "too small": ("{0} / {1} * 0x1.fffffep-1f", "sqrt({0}) * 0x1.fffffcp-1f"),
}


@pytest.fixture
def phone(cl_backend, monkeypatch, request):
    divide, sqrt = INEXACT[getattr(request, "param", "reciprocal")]
    monkeypatch.setitem(_formulas._PRIMITIVES, "divide", divide)
    monkeypatch.setitem(_formulas._PRIMITIVES, "sqrt", sqrt)
    return posing_as_a_phone(cl_backend)


def any_bits(dtype, seed):
    """Special values in all pairs with the other seed's, numbers of every size, and near ties."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    special = [
        0,
        1,
        3,
        0.5,
        2.5,
        np.inf,
        np.nan,
        limits.max,
        limits.tiny,
        limits.smallest_subnormal,
    ]
    special = np.array([*special, *np.negative(special)], dtype)
    size, count = special.itemsize, 40_000
    parts = [
        (np.tile if seed else np.repeat)(special, len(special)),
        np.frombuffer(rng.bytes(size * count), dtype),
        rng.integers(2 ** (limits.nmant + 3), size=count).astype(f"i{size}").view(dtype),
        rng.standard_normal(count) * 2.0 ** rng.integers(-30, 30, count),
        rng.integers(-4000, 4000, count) / 4,
        1 + rng.integers(-99, 99, count) * limits.eps,
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


def assert_same_bits(actual, expected):
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual)[actual == 0], np.signbit(expected)[actual == 0])


@pytest.fixture
def evaluate(phone, monkeypatch):
    """Runs any formula of two arrays. A `Select` lends its slots, as it takes every type."""

    def evaluate(function, a, b):
        def lowering(plan, op, condition, lhs, rhs, dst):
            formula = trace(lambda *x: function(*x).to(a.dtype), a.dtype, b.dtype)
            plan.add(Map(formula, (lhs, rhs), dst))

        monkeypatch.setitem(rule_for, ops.Select, lowering)
        return run(phone, ops.Select(), condition=np.ones(1, bool), lhs=a, rhs=b)

    return evaluate


@np.errstate(all="ignore")
@pytest.mark.parametrize("phone", INEXACT, indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_quotients_and_roots_are_correctly_rounded(evaluate, dtype):
    a, b = any_bits(dtype, 0), any_bits(dtype, 1)
    assert_same_bits(evaluate(operator.truediv, a, b), a / b)
    assert_same_bits(evaluate(lambda x, _: x.apply("sqrt"), a, b), np.sqrt(a))


@np.errstate(all="ignore")
@pytest.mark.parametrize(
    ("formula", "function"),
    [
        (operator.add, np.add),
        (operator.sub, np.subtract),
        (operator.mul, np.multiply),
        (operator.lt, np.less),
        (lambda a, b: a.eq(b), np.equal),
        (lambda a, _: a.apply("round"), lambda a, _: np.rint(a)),
        (lambda a, _: a.apply("ceil"), lambda a, _: np.ceil(a)),
    ],
)
def test_emulated_float64_gives_the_same_bits(evaluate, formula, function):
    a, b = any_bits("float64", 0), any_bits("float64", 1)
    assert_same_bits(evaluate(formula, a, b), function(a, b).astype(np.float64))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint64", "int8", "bool"])
def test_casts_to_and_from_float64_in_a_graph(phone, dtype):
    wide = any_bits("float64", 0)
    own = wide > 0 if dtype == "bool" else wide.view(dtype)[: wide.size]
    nodes = [
        ops.Node(ops.Cast(dtype), src="a", dst="b"),
        ops.Node(ops.Cast("float64"), src="c", dst="d"),
    ]
    inputs = {"a": wide, "c": own}
    infos = {slot: TensorInfo.of(x) for slot, x in inputs.items()}
    results = (backend.configure(ops.Graph(nodes), **infos)(inputs) for backend in (phone, cpu))
    for actual, expected in zip(*results, strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("op", [ops.RoiAlign(7, sampling_ratio=0), ops.RoiPool(7)])
@pytest.mark.parametrize("admits_it", [True, False])
def test_regions_take_the_same_cells(phone, cl_backend, op, admits_it):
    rois = np.float32([[0, 1, 2, 1 + side, 2 + side] for side in range(1, 92)])
    inputs = {"src": noise(1, 96, 96, 2), "rois": rois}
    actual = run(phone if admits_it else cl_backend, op, **inputs)
    assert_allclose(actual, run(cpu, op, **inputs), atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quantizing_breaks_ties_alike(phone, dtype):
    for scale in np.float32([0.1, 0.7, 41, 3e-20, 1e36]):
        src, dst = (
            np.arange(-120.5, 120, dtype="f4") * scale,
            OutputInfo(dtype, QuantizationInfo(scale)),
        )
        assert_array_equal(
            *(run(backend, ops.Quantize(), dst, src=src) for backend in (phone, cpu))
        )


@pytest.mark.parametrize(
    "op", [ops.Pool2d("avg", size=(2, 7), stride=1), ops.Reduce("mean", axes=(1, 2))]
)
def test_quantized_averages_break_ties_alike(phone, op):
    src = Quantized(np.random.default_rng(0).integers(0, 256, (9, 2, 41, 70)), "uint8", 0.3, 7)
    assert_array_equal(run(phone, op, src=src), run(cpu, op, src=src))


def test_an_overlap_at_the_threshold_is_judged_alike(phone):
    for side in (41, 47, 55, 61, 82):
        inputs = {
            "scores": [[0, 0.9], [0, 0.8]],
            "boxes": np.tile(np.float32([[0, 0, side, 2], [0, 0, side, 1]]), 2),
        }
        for threshold in (0.5, float(np.nextafter(np.float32(0.5), 0))):
            op = ops.BoxNms(iou_threshold=threshold)
            arrays, infos = described(**inputs)
            results = (backend.configure(op, **infos)(arrays) for backend in (phone, cpu))
            for pair in zip(*results, strict=True):
                assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("kind", "src", "expected"),
    [
        ("sum", [2**30, *[1] * 128, -(2**30)], 128),
        ("sum", [3e38] * 600 + [-3e38] * 599, np.float32(3e38)),
        ("sum", [1, np.inf], np.inf),
        ("sum", [2e-38, -1.5e-38, 2e-38], np.float32(2.5e-38)),
        ("mean", [3e38] * 999, np.float32(3e38)),
        ("prod", [2.0**100] * 4 + [2.0**-100] * 4, 1),
        ("prod", [1 + 2**-23] * 5000, np.float32((1 + 2**-23) ** 5000)),
        ("sum_squares", [2**12] + [0.25] * 3200, 2**24 + 200),
    ],
)
def test_reductions_keep_the_range_and_precision_of_float64(phone, kind, src, expected):
    assert_allclose(run(phone, ops.Reduce(kind), src=src), expected, rtol=2**-24)


def test_long_sums_do_not_drift(phone):
    tenths = np.full((1_000_000, 2), 0.1, np.float32)
    assert run(phone, ops.Reduce("sum", axes=0), src=tenths).tolist() == [100000, 100000]
    exact = np.cumsum(tenths[:70_000], 0, np.float64).astype(np.float32)
    assert_array_equal(run(phone, ops.CumSum(), src=tenths[:70_000]), exact)
    assert_allclose(run(phone, ops.L2Normalize(0), src=tenths), 1e-3, rtol=3e-7)


def test_the_mean_of_large_integers_is_exact(phone):
    src = np.int32([2**31 - 1, 2**31 - 3, 2**31 - 5])
    assert run(phone, ops.Reduce("mean"), src=src) == 2**31 - 3


@pytest.mark.parametrize("is_gpu", [False, True])
def test_every_float16_survives_a_round_trip(cl_backend, is_gpu):
    backend, halves = posing_as(cl_backend, is_gpu=is_gpu), np.arange(2**16, dtype="u2").view("f2")
    wide = run(backend, ops.Cast("float32"), src=halves)
    assert_same_bits(wide, halves.astype(np.float32))
    assert_same_bits(run(backend, ops.Cast("float16"), src=wide), halves)
    check(backend, testing.Case(ops.CumSum(), {"src": noise(3000).astype(np.float16)}))


@pytest.mark.slow
def test_a_fixed_point_tanh_of_a_small_cell_is_small(cl_backend):
    forms = {
        "src": ((1, 3, 3), "int8", 0.008),
        "weights": ((12, 3), "int8", 0.003),
        "recurrent": ((12, 3), "int8", 0.004),
        "cell": ((1, 1, 3), "int16", 2**-9),
    }
    infos = {s: TensorInfo(*form[:2], QuantizationInfo(form[2])) for s, form in forms.items()}
    inputs = {s: np.resize(np.arange(-3, 4, dtype=x.dtype), x.shape) for s, x in infos.items()}
    op = ops.QuantizedLstm(time_major=False, gate_scales=(0.007, 0.001, 0.003, 0.0005))
    dst, _, cell = cl_backend.configure(op, **infos)(inputs)
    assert not dst.any()
    assert cell.ravel().tolist() == [0, -1, -1]
