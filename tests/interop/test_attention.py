"""Attention in models: as ONNX's operator, as ONNX Runtime's, and written out."""

import io
import math

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from opslib import ModelError, cpu, interop, ops
from ..support.helpers import noise
from ..support.onnx_models import run_in_onnxruntime


def model_of(body, inputs, outputs="y", opset=23):
    imports = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{imports} net () => ({outputs}) {{ {body} }}")
    for name, x in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    return model


def check(model, inputs, backend=cpu):
    """Gives the classes of the operators that the model has become."""
    bound = interop.load(model.SerializeToString()).bind(backend)
    expected = run_in_onnxruntime(model, list(inputs))
    for ours, theirs in zip(bound(*inputs), expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)
    return [type(node.op) for node in bound.graph.nodes]


SHAPES = {
    "q": (2, 3, 11, 8),
    "k": (2, 3, 11, 8),
    "v": (2, 3, 11, 5),
    "x": (2, 11, 24),
    "z": (2, 11, 24),
    "other": (2, 7, 24),
    "pk": (2, 3, 4, 8),
    "pv": (2, 3, 4, 8),
    "past": (2, 2, 3, 4, 8),
    "w": (24, 72),
    "b": (72,),
    "bias": (1, 3, 11, 11),
}
TENSORS = {name: noise(*shape, seed=n) / 2 for n, (name, shape) in enumerate(SHAPES.items())} | {
    "keeps": (noise(2, 1, 11, 11) > -0.5) & (np.arange(11) != 3)[:, np.newaxis],
    "late": np.arange(11) > 4,
    "padding": np.int32(np.arange(11) < [[11], [6]]),
    "grid": np.int32(noise(2, 11, 11) > -0.5),
    "lengths": np.int32([4, 11]),
}


def with_inputs(body, outputs="y"):
    words = set(body.translate(str.maketrans("(),", "   ")).split())
    inputs = {name: x for name, x in TENSORS.items() if name in words}
    return model_of(body, inputs, outputs), list(inputs.values())


MULTI = "com.microsoft.MultiHeadAttention<num_heads=3"
PROJECTED = "com.microsoft.Attention<num_heads=3"


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention<softcap=2.0, is_causal=1>(q, k, v, bias)",
        "y = Attention<q_num_heads=3, kv_num_heads=3, is_causal=1>(x, other, other)",
        f"y = {MULTI}>(x, other, other)",
        f"y = {MULTI}, scale=0.5>(x, z, x, b, padding, bias)",
        f"y = {MULTI}, mask_filter_value=-1.0>(x, z, x, b, lengths)",
        f"y = {MULTI}>(x, z, x, b, grid)",
        f"y = {MULTI}>(x, pk, pv, b)",
        f'y, y2, y3 = {MULTI}, unidirectional=1>(x, z, x, "", "", "", pk, pv)',
        f'y = {PROJECTED}>(x, w, b, padding, "", bias)',
        f"y = {PROJECTED}, qkv_hidden_sizes=[12, 12, 48]>(x, w, b, lengths)",
        f"y = {PROJECTED}, unidirectional=1>(x, w, b, padding)",
        f'y, y2 = {PROJECTED}, unidirectional=1>(x, w, b, "", past)',
    ],
)
def test_operators_agree_with_onnx_runtime(backend, body):
    assert ops.Attention in check(*with_inputs(body, body.partition(" =")[0]), backend)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"y = {PROJECTED}, do_rotary=1>(x, w, b)", "do_rotary=1 is not supported"),
        (f"y = {MULTI}, unidirectional=1>(x, other, other)", "as many new keys as queries"),
        (f'y = {MULTI}>(x, other, other, "", padding)', "a padding mask of the shape"),
        ("y = Attention<q_num_heads=5, kv_num_heads=5>(x, z, z)", "cannot be split into 5 heads"),
        ('y = Attention(q, k, v, "", pk)', "must be given together"),
    ],
)
def test_other_forms_are_refused(body, message):
    with pytest.raises(ModelError, match=message):
        interop.load(with_inputs(body)[0].SerializeToString()).bind(cpu)


def written_out(middle, outputs="y"):
    numbers = {"c": 0.3, "low": -3e38, "mild": -1.0, "zero": 0.0, "one": 1.0}
    body = " ".join(f"{name} = Constant<value_float={x}>()" for name, x in numbers.items())
    body += f" t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) {middle} y = MatMul(p, v)"
    return with_inputs(body, outputs)


HIDDEN = "inf = Log(zero) m = Where(keeps, zero, inf) a = Add(s, m)"


@pytest.mark.parametrize(
    "middle",
    [
        "p = Softmax(s)",
        "d = Div(s, c) a = Add(bias, d) p = Softmax(a)",
        "d = Mul(c, s) e = Where(keeps, d, low) a = Add(e, bias) p = Softmax(a)",
        "e = Where(keeps, s, low) a = Where(late, e, low) p = Softmax(a)",
        "m = Where(late, zero, low) e = Add(s, m) a = Where(keeps, e, low) p = Softmax(a)",
        f"{HIDDEN} p = Softmax(a)",
        f"{HIDDEN} r = Softmax(a) n = IsNaN(r) p = Where(n, zero, r)",
    ],
)
def test_written_out_forms_are_fused(middle):
    assert ops.MatMul not in check(*written_out(middle))


def test_a_selection_still_hides_a_key_that_is_nan(backend):
    model, (query, key, *others) = written_out("a = Where(late, s, low) p = Softmax(a)")
    key = np.where(np.arange(11)[:, np.newaxis] == 2, np.nan, key)
    assert ops.Attention in check(model, [query, key, *others], backend)


@pytest.mark.parametrize(
    ("middle", "outputs"),
    [
        ("p = Softmax<axis=2>(s)", "y"),
        ("p = LogSoftmax(s)", "y"),
        ("p = Softmax(s)", "y, p"),
        ("p = Softmax(s)", "y, s"),
        ("a = Add(s, bias) d = Mul(a, c) p = Softmax(d)", "y"),
        ("e = Where(keeps, s, mild) p = Softmax(e)", "y"),
        (f"{HIDDEN} r = Softmax(a) n = IsNaN(r) p = Where(n, one, r)", "y"),
    ],
)
def test_what_only_resembles_attention_is_left_alone(middle, outputs):
    assert ops.Attention not in check(*written_out(middle, outputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("style", ["sdpa", "eager", "t5"])
def test_pytorchs_legacy_exporter(style):
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(24, 24) for _ in range(3))
            self.bias = torch.nn.Parameter(torch.randn(1, 3, 11, 11))

        def forward(self, x, keeps):
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
            q, k, v = (layer(x).view(2, 11, 3, 8).transpose(1, 2) for layer in self.layers)
            if style == "sdpa":
                y = torch.nn.functional.scaled_dot_product_attention(q, k, v, keeps)
            elif style == "eager":
                scores = q @ k.transpose(2, 3) / math.sqrt(8)
                y = scores.masked_fill(~keeps, torch.finfo().min).softmax(-1) @ v
            else:
                y = (q @ k.transpose(2, 3) + (self.bias + ~keeps * -1e9)).softmax(-1) @ v
            return y.transpose(1, 2).reshape(2, 11, 24)

    inputs, file = (TENSORS["x"], TENSORS["keeps"] | np.eye(11, dtype=bool)), io.BytesIO()
    torch.onnx.export(Block(), tuple(map(torch.tensor, inputs)), file, dynamo=False)
    kinds = check(onnx.load_from_string(file.getvalue()), inputs)
    assert {ops.Attention, ops.LayerNorm} <= set(kinds)
    assert "copy" not in interop.load(file.getvalue()).bind(cpu).kernel.algorithm


def projected(sources="xxx", outputs="y", mask="", more=""):
    """Attention with two heads of keys for four of queries, after a layer for each input."""
    body = "flat = Constant<value_ints=[2, 5, -1, 8]>()"
    for name, src in zip("qkv", sources, strict=True):
        body += f" {name}0 = MatMul({src}, {name}w) {name}1 = Add({name}b, {name}0)"
        body += f" {name}2 = Reshape({name}1, flat) {name} = Transpose<perm=[0, 2, 1, 3]>({name}2)"
    inputs = {"x": noise(2, 5, 12), "z": noise(2, 5, 12)[::-1].copy()}
    model = model_of(f"{body} y = Attention(q, k, v{mask}) {more}", inputs, outputs)
    rng = np.random.default_rng(0)
    for name, width in zip("qkv", (32, 16, 16), strict=True):
        for kind, shape in ("w", (12, width)), ("b", (width,)):
            values = rng.standard_normal(shape, np.float32) / 3
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name + kind))
    return model, inputs.values()


@pytest.mark.parametrize(
    ("form", "products"),
    [
        ({}, 1),
        ({"sources": "xzz"}, 3),
        ({"outputs": "y, k1"}, 3),
        ({"outputs": "y, u", "more": "u = MatMul(z, kw)"}, 4),
    ],
)
def test_projections_of_one_input_are_joined(backend, form, products):
    kinds = check(*projected(**form), backend)
    assert sum(kind in (ops.MatMul, ops.FullyConnected) for kind in kinds) == products


@pytest.mark.parametrize(
    ("mask", "is_idle"),
    [
        (np.zeros((5, 5), np.float32), True),
        (np.ones((5, 5), bool), True),
        (np.eye(5, dtype=np.float32), False),
        (np.tri(5, dtype=bool), False),
    ],
)
def test_only_a_mask_that_changes_nothing_is_dropped(mask, is_idle):
    model, inputs = projected(mask=", mask")
    model.graph.initializer.append(onnx.numpy_helper.from_array(mask, "mask"))
    check(model, inputs)
    nodes = interop.load(model.SerializeToString()).bind(cpu).graph.nodes
    (node,) = (node for node in nodes if isinstance(node.op, ops.Attention))
    assert ("mask" not in dict(node.names)) == is_idle
