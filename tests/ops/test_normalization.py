"""The normalizations and running sums: hard numerics, long lines, and an outside opinion."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from opslib import ConfigError, TensorInfo, cpu, ops, testing
from opslib._core.operator import resolve
from opslib._lowering.planning.constants import fold_constants
from ..support.cl_samples import check, posing_as
from ..support.helpers import Quantized, floats, noise, run

CENTERING = {
    "rows": (ops.LayerNorm(), (5, 771)),
    "long rows": (ops.LayerNorm(), (2, 300_001)),
    "groups": (ops.GroupNorm(3), (2, 23, 29, 21)),
    "planar groups": (ops.GroupNorm(2, layout="nchw"), (2, 6, 37)),
    "long planar groups": (ops.GroupNorm(2, layout="nchw"), (2, 6, 30_001)),
}
each_centering = pytest.mark.parametrize(("op", "shape"), CENTERING.values(), ids=CENTERING)


def weighted(op, src):
    count = src.shape[1 if getattr(op, "layout", None) == "nchw" else -1]
    return testing.Case(op, {"src": src, "scale": noise(count), "bias": noise(count, seed=1)})


@each_centering
def test_a_large_mean_does_not_cancel_the_variance(backend, op, shape):
    for mean in (0, 1.9, 1e4, -1e7):
        check(backend, weighted(op, noise(*shape) + mean))


@each_centering
@pytest.mark.slow
def test_nor_on_a_device_without_float64_when_the_first_element_is_far_off(cl_backend, op, shape):
    src = noise(*shape) + 1e4
    src.flat[0] = 0
    check(posing_as(cl_backend, has_float64=False), weighted(op, src))


@each_centering
def test_equal_elements_leave_exactly_the_bias(backend, op, shape):
    case = weighted(op, np.full(shape, 12345.678, np.float32))
    np.testing.assert_array_equal(run(backend, op, **case.inputs), case.expected["dst"])


@pytest.mark.usefixtures("eager_threads")
@each_centering
def test_threads_share_long_lines_without_changing_a_byte(op, shape):
    case = weighted(op, noise(*shape))
    first, *twins = (cpu.Backend(threads=n).configure(op, **case.infos) for n in (1, 3))
    testing.check_kernel(first, case, twins=twins)


@pytest.mark.parametrize("op", [ops.L2Normalize(), ops.L2Normalize(0), ops.LayerNorm(center=False)])
def test_a_long_sum_of_equal_squares_does_not_drift(backend, op):
    src = np.full((2**20, 2) if op.axis == 0 else (2, 2**20), 1.1, np.float32)
    expected = testing.Case(op, {"src": src}).expected["dst"]
    np.testing.assert_allclose(run(backend, op, src=src), expected, rtol=5e-7)


@pytest.mark.parametrize(
    "op",
    [
        ops.L2Normalize(epsilon=0),
        ops.L2Normalize(0, epsilon=0),
        ops.LayerNorm(epsilon=0),
        ops.LayerNorm(epsilon=0, center=False),
    ],
)
def test_squares_may_leave_the_range_of_float32(backend, op):
    sizes = np.float32([1e25, 1, 1e-25, 1e-21, 1e36, 1e-36])
    src = noise(6, 37) * sizes[:, None]
    check(backend, testing.Case(op, {"src": src.T if op.axis == 0 else src}))


def test_epsilon_bounds_the_norm_and_zeros_stay_zeros(backend):
    src = [[0, 0], [3, 4], [6, 8]]
    for epsilon, middle in ((0, [0.6, 0.8]), (8, [0.375, 0.5])):
        result = run(backend, ops.L2Normalize(epsilon=epsilon), src=src)
        np.testing.assert_allclose(result, [[0, 0], middle, [0.6, 0.8]], rtol=2e-7)


@pytest.mark.parametrize(("dtype", "middle"), [("uint8", 128), ("int8", 0)])
def test_a_quantized_unit_vector_takes_all_codes(backend, dtype, middle):
    src = Quantized([[13, 14], [10, 10], [0, 10], [10, 90]], dtype, 0.3, 10)
    steps = run(backend, ops.L2Normalize(epsilon=0), src=src).astype(int) - middle
    assert steps.tolist() == [[77, 102], [0, 0], [-128, 0], [0, 127]]


@pytest.mark.parametrize("axis", [0, 1])
def test_quantized_norms_are_the_same_bytes_on_both_backends(cl_backend, axis):
    src = Quantized(np.random.default_rng(0).integers(0, 256, (700, 1500)), "uint8", 0.3, 10)
    on_cpu, on_cl = (run(backend, ops.L2Normalize(axis), src=src) for backend in (cpu, cl_backend))
    np.testing.assert_array_equal(on_cl, on_cpu)


def test_prepare_folds_the_factors_of_batch_norm():
    weights = dict.fromkeys(("mean", "variance", "scale", "bias"), TensorInfo((8,), "float16"))
    infos = {"src": TensorInfo((2, 5, 8), "float16"), **weights}
    backend = cpu.Backend()
    plan = backend._plan(ops.BatchNorm(), resolve(ops.BatchNorm(), infos))
    assert fold_constants(plan, weights).steps == tuple(range(len(plan.steps) - 1))


@pytest.mark.parametrize("shape", [(70_001,), (9001, 3), (3, 1100)])
@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, True)])
def test_long_running_sums_wrap(backend, shape, exclusive, reverse):
    src = np.random.default_rng(0).integers(-(2**63), 2**63, shape)
    check(backend, testing.Case(ops.CumSum(exclusive=exclusive, reverse=reverse), {"src": src}))


def test_running_sums_keep_what_float32_would_lose(backend):
    sums = run(backend, ops.CumSum(), src=[2**30, *[1] * 99, -(2**30)])
    assert sums[-1] == 99


def test_an_exclusive_sum_does_not_see_its_own_infinity(backend):
    sums = run(backend, ops.CumSum(exclusive=True), src=np.float16([1, 2, np.inf, 3]))
    assert sums.tolist() == [0, 1, 3, np.inf]


def onnx_runtime(name, inputs, **attributes):
    def described(name, array):
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    graph = helper.make_graph(
        [helper.make_node(name, list(inputs), ["dst"], **attributes)],
        name,
        [described(*item) for item in inputs.items()],
        [described("dst", inputs["src"])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


PER_CHANNEL = {"scale": noise(6, seed=1), "bias": noise(6, seed=2)}
STORED = {**PER_CHANNEL, "mean": noise(6, seed=3), "variance": noise(6, seed=4) ** 2}


@pytest.mark.parametrize(
    ("op", "weights", "name", "attributes"),
    [
        (
            ops.LayerNorm(2, epsilon=0.1),
            {"scale": noise(4, 5), "bias": noise(4, 5, seed=1)},
            "LayerNormalization",
            {"axis": 2, "epsilon": 0.1},
        ),
        (ops.LayerNorm(center=False), {"scale": noise(5)}, "RMSNormalization", {}),
        (ops.GroupNorm(2, layout="nchw"), PER_CHANNEL, "GroupNormalization", {"num_groups": 2}),
        (ops.GroupNorm(layout="nchw"), PER_CHANNEL, "InstanceNormalization", {}),
        (ops.BatchNorm(layout="nchw"), STORED, "BatchNormalization", {}),
        (ops.L2Normalize(1), {}, "LpNormalization", {"axis": 1}),
        (ops.LocalResponseNorm(3, alpha=2, layout="nchw"), {}, "LRN", {"size": 3, "alpha": 2.0}),
        (ops.CumSum(1, exclusive=True), {}, "CumSum", {"exclusive": 1}),
        (ops.CumSum(1, reverse=True), {}, "CumSum", {"reverse": 1}),
    ],
)
def test_the_reference_agrees_with_onnx_runtime(op, weights, name, attributes):
    inputs = {"src": noise(2, 6, 4, 5) + 1, **weights}
    axis = {"axis": np.array(op.axis)} if name == "CumSum" else {}
    theirs = onnx_runtime(name, inputs | axis, **attributes)
    np.testing.assert_allclose(testing.Case(op, inputs).expected["dst"], theirs, 1e-5, 1e-5)


def test_an_even_window_reaches_further_up(backend):
    op = ops.LocalResponseNorm(2, alpha=2, beta=1, bias=0)
    np.testing.assert_allclose(run(backend, op, src=[[1, 2, 4]]), [[1 / 5, 2 / 20, 4 / 16]], 2e-7)


@pytest.mark.parametrize(
    ("op", "infos", "reason"),
    [
        (ops.LayerNorm(), {"scale": floats(2, 6)}, r"scale .* normalized axes, \(6,\)"),
        (ops.LayerNorm(), {"bias": TensorInfo((6,), "float16")}, "bias must be float32"),
        (ops.LayerNorm(2), {}, "an axis 2"),
        (ops.GroupNorm(4), {}, "a divisor of the 6 channels, got 4"),
        (ops.GroupNorm(), {"src": floats(6)}, "rank 2 or more"),
        (ops.BatchNorm(), {"mean": floats(6), "variance": floats(2)}, r"variance .* \(6,\)"),
        (ops.CumSum(), {"src": TensorInfo((6,), "uint8")}, "int32 or int64"),
    ],
)
def test_a_refusal_says_what_was_expected(op, infos, reason):
    with pytest.raises(ConfigError, match=reason):
        cpu.configure(op, **{"src": floats(2, 6)} | infos)


@pytest.mark.parametrize("epsilon", [-1e-9, np.inf, np.nan])
def test_epsilon_is_finite_and_not_negative(epsilon):
    with pytest.raises(ConfigError, match="epsilon must be"):
        ops.LayerNorm(epsilon=epsilon)
