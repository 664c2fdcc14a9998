"""What the ONNX importer does with files, and what its passes do with graphs."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnxruntime import quantization

from opslib import ConfigError, ModelError, cpu, interop, ops, reference
from opslib.interop import onnx as onnx_backend
from ..support.helpers import noise
from ..support.onnx_models import parsed, run_in_onnxruntime


@pytest.fixture
def load(tmp_path):
    def load(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return interop.load(tmp_path / "model.onnx")

    return load


@pytest.fixture
def operators(load):
    """Checks a graph of ``x`` against ONNX Runtime, and gives the operators that are left."""

    def operators(body, shape=(2, 4, 5, 6), atol=1e-5, **weights):
        model = parsed(f"g (float{list(shape)} x) => (y) {{ {body} }}", **weights)
        bound, x = load(model).bind(cpu), noise(*shape)
        assert_allclose(bound(x)[0], run_in_onnxruntime(model, [x])[0], rtol=1e-5, atol=atol)
        return [node.op for node in bound.graph.nodes if not isinstance(node.op, ops.Reshape)]

    return operators


def names(operators):
    return " ".join(type(op).__name__ for op in operators)


def numbers(**values):
    return {name: np.array(value, np.float32) for name, value in values.items()}


STATISTICS = {name: abs(noise(4, seed=n)) + 0.1 for n, name in enumerate(("s", "b", "m", "v"))}
FILTERS = noise(4, 4, 3, 3) / 4


@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose"])
def test_batch_norm_and_channel_arithmetic_fold_into_a_convolution(operators, layer):
    body = f"c = {layer}(x, w) n = BatchNormalization(c, s, b, m, v) p = Mul(k, n) y = Sub(p, k)"
    found = operators(body, w=FILTERS, k=noise(4, 1, 1), **STATISTICS)
    assert names(found) == f"Permute {layer}2d Permute"


def test_a_convolution_with_two_readers_is_not_computed_twice(operators):
    body = "c = Conv(x, w) n = BatchNormalization(c, s, b, m, v) y = Add(c, n)"
    assert names(operators(body, w=FILTERS, **STATISTICS)).count("Conv2d") == 1


def test_arithmetic_along_another_axis_is_not_folded(operators):
    assert "Binary" in names(operators("c = Conv(x, w) y = Mul(c, k)", w=FILTERS, k=noise(4)))


@pytest.mark.parametrize(("fill", "folds"), [(0, True), (1, False)])
def test_zero_padding_folds_into_a_convolution(operators, fill, folds):
    body = "p = Pad(x, widths, fill) y = Conv<pads=[1, 0, 0, 1], strides=[2, 2]>(p, w)"
    found = operators(
        body, w=FILTERS, widths=np.int64([0, 0, 1, 2, 0, 0, 3, 0]), **numbers(fill=fill)
    )
    assert ("Pad" not in names(found)) == folds


CONSTANTS = numbers(
    half=0.5, one=1, two=2, three=3, root=2**0.5, gain=0.7978845608, cubic=0.044715, tiny=1e-5
) | {"last": np.int64([-1])}
MEAN = "m = ReduceMean(x, last) d = Sub(x, m)"
ROOT = "v = ReduceMean(q, last) e = Add(v, tiny) r = Sqrt(e)"
PEAK = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last)"


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (
            "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
            ops.Activation("gelu"),
        ),
        (
            "a = Div(x, root) b = Erf(a) c = Add(one, b) d = Mul(half, x) y = Mul(c, d)",
            ops.Activation("gelu"),
        ),
        (
            "p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) s = Mul(gain, r) t = Tanh(s) "
            "u = Add(t, one) h = Mul(x, half) y = Mul(h, u)",
            ops.Activation("gelu_tanh"),
        ),
        ("s = Sigmoid(x) y = Mul(s, x)", ops.Activation("swish")),
        ("a = Mul(x, two) s = Sigmoid(a) y = Mul(x, s)", ops.Activation("swish", alpha=2)),
        (
            f"{MEAN} q = Pow(d, two) {ROOT} n = Div(d, r) s = Mul(n, k) y = Add(s, k)",
            ops.LayerNorm(3),
        ),
        (f"q = Mul(x, x) {ROOT} i = Reciprocal(r) y = Mul(i, x)", ops.LayerNorm(3, center=False)),
        (f"{PEAK} y = Div(e, s)", ops.Softmax(3)),
        (f"{PEAK} l = Log(s) y = Sub(d, l)", ops.Softmax(3, log=True)),
    ],
)
def test_written_out_functions_are_recognised(operators, body, op):
    assert operators(body, k=noise(6), **CONSTANTS) == [op]


@pytest.mark.parametrize(
    "body",
    [
        "a = Div(x, two) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
        "a = Add(x, one) s = Sigmoid(a) y = Mul(x, s)",
        f"{MEAN} q = Pow(x, two) {ROOT} y = Div(d, r)",
    ],
)
def test_lookalikes_are_left_alone(operators, body):
    assert len(operators(body, **CONSTANTS)) > 2


@pytest.mark.parametrize(
    "between",
    [
        "r = Relu(a) b = Add(r, a)",
        "g = GlobalAveragePool(a) t = Sigmoid(g) b = Mul(a, t)",
        "b = PRelu(a, k)",
        "b = Softmax<axis=1>(a)",
        "p, q = Split<axis=1, num_outputs=2>(a) b = Concat<axis=1>(q, p)",
        "b = Slice(a, one, end, two)",
        'b = Pad<mode="reflect">(a, widths)',
        "p = MaxPool<kernel_shape=[2, 2]>(a) b = Resize(p, , scales)",
        "b = InstanceNormalization(a, s, v)",
        "b = Add(a, x)",
        'b = Pad<mode="edge">(a, widths)',
        "f = Shape(a) r = Reshape(a, whole) n = InstanceNormalization(r, s, v) b = Reshape(n, f)",
        "m = ReduceMax<keepdims=0>(a, two) u = Unsqueeze(m, two) b = Add(a, u)",
    ],
)
def test_permutes_are_only_at_the_edges(operators, between):
    integers = {
        "one": [1],
        "two": [2],
        "end": [99],
        "whole": [0, 4, -1],
        "widths": [0, 0, 1, 0, 0, 0, 0, 2],
    }
    body = f"a = Conv<pads=[1, 1, 1, 1]>(x, w) {between} y = Conv(b, w)"
    constants = {name: np.int64(x) for name, x in integers.items()} | numbers(scales=[1, 1, 2, 2])
    found = operators(
        body, w=FILTERS, k=noise(4, 1, 1), s=STATISTICS["s"], v=STATISTICS["v"], **constants
    )
    assert [n for n, op in enumerate(found) if isinstance(op, ops.Permute)] == [0, len(found) - 1]


def test_a_channel_shuffle_is_one_permute_of_the_channels(operators):
    body = (
        "a = Conv<pads=[1, 1, 1, 1]>(x, w) r = Reshape(a, split) "
        "t = Transpose<perm=[0, 2, 1, 3, 4]>(r) b = Reshape(t, whole) y = Conv(b, w)"
    )
    found = operators(
        body, w=FILTERS, split=np.int64([2, 2, 2, 5, 6]), whole=np.int64([2, 4, 5, 6])
    )
    assert found[2:-2] == [ops.Permute((0, 1, 2, 4, 3))]


def test_random_permutes_and_reshapes_keep_their_meaning(operators):
    rng = np.random.default_rng(0)
    for _ in range(40):
        factors = rng.permutation([2, 2, 3, 1, 5, 1])
        before, after = (
            [int(part.prod()) for part in np.split(order, np.sort(rng.integers(0, 7, 3)))]
            for order in (factors, rng.permutation(factors))
        )
        first, second = (rng.permutation(4).tolist() for _ in range(2))
        body = (
            f"a = Transpose<perm={first}>(x) b = Reshape(a, sizes) y = Transpose<perm={second}>(b)"
        )
        assert len(operators(body, before, atol=0, sizes=np.int64(after))) <= 2


def test_quantize_dequantize_pairs_become_integer_operators(load, backend):
    def pair(name):
        return f"{name}q = QuantizeLinear({name}, s, z) {name}d = DequantizeLinear({name}q, s, z)"

    body = f"""{pair("x")} wd = DequantizeLinear<axis=0>(w, ws) bd = DequantizeLinear<axis=0>(b, bs)
        c = Conv<pads=[1, 1, 1, 1]>(xd, wd, bd) r = Relu(c) {pair("r")} a = Add(rd, xd) {pair("a")}
        p = MaxPool<kernel_shape=[2, 2]>(ad) {pair("p")} y = Identity(pd)"""
    scales = np.float32([0.002, 0.003, 0.001, 0.004])
    model = parsed(
        f"g (float[1, 4, 7, 7] x) => (y) {{ {body} }}",
        w=(noise(4, 4, 3, 3) * 30).astype(np.int8),
        b=np.int32([900, -700, 0, 4000]),
        z=np.array(120, np.uint8),
        **numbers(s=0.05, ws=scales, bs=scales * np.float32(0.05)),
    )
    bound, x = load(model).bind(backend), noise(1, 4, 7, 7)
    found = names(node.op for node in bound.graph.nodes).replace("Permute", "").split()
    assert found == ["Quantize", "Conv2d", "Binary", "Pool2d", "Dequantize"]
    assert_allclose(bound(x)[0], run_in_onnxruntime(model, [x])[0], atol=0.0501)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_models_from_onnx_runtimes_quantizer(tmp_path, form):
    body = """c = Conv<pads=[1, 1, 1, 1]>(x, w, b) a = Add(c, x) s = Sigmoid(a) m = Mul(a, s)
        l = LeakyRelu<alpha=0.1>(m) j = Concat<axis=1>(l, c) p = AveragePool<kernel_shape=[2, 2]>(j)
        g = GlobalAveragePool(p) f = Flatten(g) d = Gemm<transB=1>(f, v, k) y = Softmax(d)"""
    text = f"g (float[1, 4, 6, 6] x) => (float[1, 4] y) {{ {body} }}"
    source, path, x = tmp_path / "float.onnx", tmp_path / "model.onnx", noise(1, 4, 6, 6)
    model = parsed(text, w=FILTERS, b=noise(4), k=noise(4), v=noise(4, 8))
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, source)
    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **unsigned)
    else:
        reader = SimpleNamespace(get_next=partial(next, iter([{"x": x}]), None))
        unsigned["activation_type"] = unsigned["weight_type"]
        quantization.quantize_static(
            source, path, reader, quantization.QuantFormat[form], **unsigned
        )
    bound = interop.load(path).bind(cpu)
    assert_allclose(bound(x)[0], run_in_onnxruntime(path, [x])[0], atol=1 / 255)
    assert names(node.op for node in bound.graph.nodes).count("Conv2d") == 1


@pytest.mark.parametrize(("axis", "weight_scale"), [(1, 0.01), (0, 20)])
def test_a_layer_with_no_integer_form_stays_in_floats(operators, axis, weight_scale):
    body = f"""q = QuantizeLinear(x, s) d = DequantizeLinear(q, s)
        v = DequantizeLinear<axis={axis}>(w, ws)
        c = Conv(d, v, b) r = QuantizeLinear(c, s) y = DequantizeLinear(r, s)"""
    weights = (noise(3, 4, 1, 1) * (0.5 / weight_scale)).astype(np.int8)
    scales = numbers(s=0.05, ws=[weight_scale] * weights.shape[axis], b=[0.4, 0.3, 1.2])
    assert names(operators(body, w=weights, **scales)).count("Dequantize") == 2


def test_external_data_is_read_from_the_models_folder(load, tmp_path):
    weights = noise(8, 300)
    model = parsed("g (float[2, 8] x) => (y) { y = MatMul(x, w) }", w=weights)
    loaded = load(model, save_as_external_data=True, location="weights.bin")
    assert_allclose(loaded.bind(cpu)(noise(2, 8))[0], noise(2, 8) @ weights, atol=1e-5)

    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "weights.bin")
    (tmp_path / "inner/up").symlink_to(tmp_path)
    for outside in ("../weights.bin", str(tmp_path / "weights.bin"), "link.bin", "up/weights.bin"):
        model.graph.initializer[0].external_data[0].value = outside
        (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="external data"):
            interop.load(tmp_path / "inner/model.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match="external data"):
        interop.load(tmp_path / "model.onnx")


def test_open_sizes_come_from_shapes(load):
    model = load(parsed("g (float[N, 3] a, float[N, ?] b) => (y) { y = Concat<axis=1>(a, b) }"))
    assert model.bind(cpu, {"b": (5, 1)})(noise(5, 3), noise(5, 1))[0].shape == (5, 4)
    assert [dim.name for dim in model.bind(cpu, {"a": (5, 3)}).kernel.dims] == ["axis 1 of b"]
    with pytest.raises(ModelError, match=r"'a' has the open shape \('N', 3\)"):
        assert model.graph
    with pytest.raises(ModelError, match=r"'a' has the shape \('N', 3\), not \(5, 4\)"):
        model.bind(cpu, {"a": (5, 4), "b": (5, 1)})


def test_outputs_may_be_inputs_constants_or_repeated(load):
    text = "g (float[2] queue, float[2] idle) => (queue, k, y, y) { y = Neg(queue) }"
    results = load(parsed(text, k=noise(3))).bind(cpu)(noise(2), noise(2))
    for actual, expected in zip(results, [noise(2), noise(3), -noise(2), -noise(2)], strict=True):
        assert_allclose(actual, expected)


def test_every_missing_operator_is_listed_at_once(load):
    text = "g (float[2, 2] x) => (y) { a = Det(x) b = Swap(a) c = Det(b) y = acme.Mystery(c) }"
    with pytest.raises(ModelError, match=r"lacks these operators: Det, Swap, acme\.Mystery$"):
        load(parsed(text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x89PNG\r\n\x1a\n" * 9, "not a TFLite or ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x08\x07", "truncated"),
        (b"\xff\xff\xff\x00TFL3", "truncated"),
    ],
)
def test_foreign_files_are_named_as_such(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        interop.load(tmp_path / "model.onnx")


def test_a_tilde_is_a_home_folder_only_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(parsed("g (float[2] x) => (y) { y = Neg(x) }"), "~draft.onnx")
    assert interop.load("~/~draft.onnx").inputs == ("x",)
    cpu.export(interop.load("~draft.onnx").bind(cpu).kernel, "~code")
    assert (tmp_path / "~code/kernel.h").is_file()


def test_arguments_of_the_wrong_kind_are_named():
    model = parsed("g (float[2] x) => (y) { y = Neg(x) }")
    for call, name in (
        (lambda: interop.load(None), "path"),
        (lambda: onnx_backend.prepare("model.onnx"), "model"),
        (lambda: onnx_backend.prepare(model, backend="cl"), "backend"),
        (lambda: reference.run(ops.Softmax(), [noise(2)]), "inputs"),
    ):
        with pytest.raises(ConfigError, match=f"{name} must be"):
            call()


def test_weights_that_were_prepared_in_parts_serve_another_batch_size(load, monkeypatch):
    monkeypatch.setattr("opslib.interop._weights._BATCH_BYTES", 1)
    body = "h = Gemm<transB=1>(x, a) y = Gemm<transB=1>(h, b)"
    weights = {"a": noise(256, 512), "b": noise(256, 256)}
    model = load(parsed(f"g (float[N, 512] x) => (y) {{ {body} }}", **weights))
    backend = cpu.Backend(threads=1, target=cpu.targets()[0])
    prepared = model.bind(backend, {"x": (8, 512)}).prepared
    for rows in (1, 49, 256):
        bound, x = model.bind(backend, {"x": (rows, 512)}), noise(rows, 512)
        np.testing.assert_array_equal(bound.kernel(prepared, x=x), bound(x)[0])
    # The packed layout does not depend on the number of rows.
    assert not any(entry.snapshot.conversions for entry in prepared.values())
