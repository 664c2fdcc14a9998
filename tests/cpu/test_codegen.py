"""Targets, and the accuracy of generated arithmetic."""

import re

import numpy as np
import pytest

from opslib import ConfigError, OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, reference
from opslib.cpu._codegen import compiler
from opslib.cpu._codegen.target import TARGETS
from ..support.helpers import floats, noise, run
from ..support.machines import EAGER, SLOW_L3, TINY, backend_on

each_target = pytest.mark.parametrize("target", cpu.targets())


def test_a_target_that_the_host_lacks_is_an_error():
    foreign = [name for name in TARGETS if name not in cpu.targets()]
    assert foreign
    for name in foreign:
        with pytest.raises(ConfigError, match=f"one that this CPU can run: '{cpu.targets()[0]}'"):
            cpu.Backend(target=name)


@each_target
def test_a_kernel_says_what_it_chose(target):
    backend = cpu.Backend(target=target.upper())
    conv = backend.configure(ops.Conv2d(), src=floats(1, 9, 9, 8), weights=floats(16, 3, 3, 8))
    assert conv.target == target
    assert re.fullmatch(r"implicit GEMM, \d+x\d+ float32 tiles", conv.algorithm)
    assert f"dst=float32[1, 7, 7, 16]; {conv.algorithm} on {target}" in repr(conv)


@pytest.mark.parametrize("offset", [0, 1, 7])
@each_target
def test_streamed_outputs_may_start_anywhere(target, offset):
    x, memory = noise(2, 1031), np.full(2080, 7, np.float32)
    dst = memory[offset : offset + x.size].reshape(x.shape)
    relu = backend_on(TINY, target=target).configure(ops.Activation("relu"), src=TensorInfo.of(x))
    relu.run_op({"src": x, "dst": dst})
    np.testing.assert_array_equal(dst, np.maximum(x, 0))
    assert (memory == 7).sum() == memory.size - x.size


@pytest.mark.parametrize("machine", [EAGER, SLOW_L3], ids=["cached", "prefetched"])
@pytest.mark.parametrize("gap", [0, 4, 12, 1000])
@each_target
def test_results_do_not_depend_on_page_offsets(target, gap, machine):
    memory, size = noise(8192), 3001
    x, dst = memory[:size], memory[4096 + gap :][:size]
    gelu = backend_on(machine, target=target).configure(
        ops.Activation("gelu"), src=TensorInfo.of(x)
    )
    for part in gelu.window.split(3):
        gelu.run_op({"src": x, "dst": dst}, window=part)
    expected = x.copy()
    gelu.run_op({"src": expected, "dst": expected})
    np.testing.assert_array_equal(dst, expected)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("channels", [16, 21])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@each_target
def test_streamed_resizing_gives_the_same_bytes(target, mode, channels, offset):
    backend, x = cpu.Backend(target=target), noise(1, 5, 9, channels)
    op = ops.Resize((7, 211), mode=mode)
    expected = run(backend, op, src=x)
    backend = backend_on(TINY, target=target)
    dst = np.zeros(expected.size + offset, np.float32)[offset:].reshape(expected.shape)
    backend.configure(op, src=TensorInfo.of(x)).run_op({"src": x, "dst": dst})
    np.testing.assert_array_equal(dst, expected)


@pytest.mark.parametrize("width", [256, 301, 1111])
@each_target
def test_columns_are_reduced_alike_at_every_alignment(target, width):
    memory, op = noise(19 * width + 16), ops.Reduce("max", axes=0)
    kernel = cpu.Backend(target=target).configure(op, src=floats(19, width))
    for offset in range(16):
        x = memory[offset:][: 19 * width].reshape(19, width)
        np.testing.assert_array_equal(kernel(src=x), x.max(0))


@pytest.mark.parametrize(("shape", "axis"), [((67, 301), 1), ((67, 301), 0), ((3, 70_001), 1)])
@pytest.mark.parametrize("kind", ["argmax", "argmin"])
@each_target
def test_the_first_of_equals_or_the_first_nan_wins(target, kind, shape, axis):
    rng, op = np.random.default_rng(0), ops.Reduce(kind, axes=axis)
    kernel = cpu.Backend(target=target).configure(op, src=floats(*shape))
    for usual in (-np.inf, np.inf, -0.0):
        for rare in ([usual], [0.0], [-1, 1], [np.nan, -np.nan, np.inf, -np.inf]):
            is_rare = rng.random(shape) < 3 / shape[axis]
            x = np.where(is_rare, rng.choice(rare, shape), usual).astype(np.float32)
            np.testing.assert_array_equal(kernel(src=x), getattr(x, kind)(axis))


@pytest.mark.parametrize(
    ("op", "lhs", "rhs", "raw", "prepared"),
    [
        (ops.MatMul(), (1, 512), (512, 512), "GEMM on unpacked weights", "implicit GEMM"),
        (ops.MatMul(), (4, 512), (512, 512), "GEMM on unpacked weights", "implicit GEMM"),
        (ops.MatMul(transpose_rhs=True), (1, 512), (512, 512), "dot products", "one row"),
        (ops.MatMul(transpose_rhs=True), (3, 4, 512), (3, 512, 512), *["dot products"] * 2),
        (ops.MatMul(), (512, 512), (512,), *["dot products"] * 2),
    ],
)
def test_thin_products_are_packed_only_when_prepared(op, lhs, rhs, raw, prepared):
    kernel = cpu.configure(op, lhs=floats(*lhs), rhs=floats(*rhs))
    for groups, algorithm in ([], raw), ([frozenset({"rhs"})], prepared):
        (position,) = kernel._schedules.after(groups).positions
        assert kernel._executable.plan.steps[position].label.startswith(algorithm)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_thin_product_gives_the_same_bytes_inside_a_graph(rows, transposed):
    op, backend = ops.MatMul(transpose_rhs=transposed), cpu.Backend()
    graph = ops.Graph([ops.Node(op, lhs="lhs", rhs="rhs", dst="dst")])
    inputs = {"lhs": noise(rows, 200), "rhs": noise(200, 200)}
    np.testing.assert_array_equal(run(backend, graph, **inputs), run(backend, op, **inputs))


@each_target
def test_tanh_reaches_one_and_never_passes_it(target):
    x = np.arange(*np.float32([6, 10]).view(np.int32), dtype=np.int32).view(np.float32)
    y = run(cpu.Backend(target=target), ops.Activation("tanh"), src=np.stack([x, -x]))
    assert abs(y).max() == 1
    assert (abs(y[:, x > 8.2]) == 1).all()


@pytest.mark.parametrize("scale", [0.05, 1 / 3, 0.0078125, 7e-30, 9e30])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("int8", 3), ("uint8", 255)])
@each_target
def test_quantizing_is_exact_around_every_tie(target, dtype, zero_point, scale):
    ties = ((np.arange(-300, 300) + 0.5) * scale).astype(np.float32)
    near = (ties.view(np.int32) + np.arange(-40, 41, dtype=np.int32)[:, None]).view(np.float32)
    # One to a vector, so that no neighbour sends it down the dividing path.
    x = np.zeros((near.size, 64), np.float32)
    x[np.arange(near.size), np.arange(near.size) % 64] = near.ravel()
    dst = OutputInfo(dtype, QuantizationInfo(scale, zero_point))
    kernel = cpu.Backend(target=target).configure(ops.Quantize(), src=TensorInfo.of(x), dst=dst)
    codes = np.iinfo(dtype)
    expected = (np.rint(x / np.float32(scale)) + zero_point).clip(codes.min, codes.max)
    np.testing.assert_array_equal(kernel(src=x), expected)


def test_neither_validating_nor_running_compiles(monkeypatch):
    infos = {"src": floats(1, 9, 9, 3), "weights": floats(5, 3, 3, 3)}
    conv = cpu.configure(ops.Conv2d(padding=1), **infos)
    monkeypatch.setattr(compiler, "load", lambda *_: pytest.fail("code was loaded"))
    assert cpu.validate(ops.Conv2d(padding=2), **infos)
    x, w = noise(1, 9, 9, 3), noise(5, 3, 3, 3)
    np.testing.assert_array_equal(conv(src=x, weights=w), conv(conv.prepare(weights=w), src=x))


@pytest.mark.parametrize(
    ("function", "relative_error"),
    [
        *((name, 5e-7) for name in ("logistic", "tanh", "softplus", "elu", "swish", "hard_swish")),
        ("gelu", 1e-5),
        ("gelu_tanh", 2e-5),
    ],
)
@each_target
def test_activations_are_accurate_at_every_magnitude(target, function, relative_error):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 50_000), np.linspace(0, 90, 150_000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    op = ops.Activation(function)
    expected = reference.run(op, {"src": x})["dst"]
    actual = run(cpu.Backend(target=target), op, src=x)
    np.testing.assert_allclose(actual, expected, rtol=relative_error, atol=1e-35)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@each_target
def test_every_float16_converts_both_ways(target):
    backend = cpu.Backend(target=target)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    np.testing.assert_array_equal(run(backend, ops.Cast("float32"), src=halves), exact)
    finite = np.unique(exact[np.isfinite(exact)])
    for wide in (np.float32, np.float64):
        ties = (finite[1:].astype(wide) + finite[:-1]) / 2
        x = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        np.testing.assert_array_equal(
            run(backend, ops.Cast("float16"), src=x), x.astype(np.float16)
        )


@pytest.mark.parametrize("function", ["gelu", "logistic", "hard_swish", "sqrt", "relu6"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@each_target
def test_tables_match_the_reference_on_every_code(target, dtype, function):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    src = TensorInfo.of(codes, QuantizationInfo(0.047, 100))
    infos = {"src": src, "dst": OutputInfo(dtype, QuantizationInfo(0.031, 9))}
    op = ops.Activation(function)
    actual = cpu.Backend(target=target).configure(op, **infos)(src=codes)
    np.testing.assert_array_equal(actual, reference.run(op, {"src": codes}, **infos)["dst"])
