"""What the tools for language models write, against ONNX Runtime and LiteRT."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from numpy.testing import assert_allclose

from opslib import OutOfRangeError, cpu, interop
from ..support.helpers import noise
from ..support.onnx_models import program, run_in_onnxruntime
from ..support.tflite_models import Operand, one_operator, run_in_litert, tensor_of

RNG = np.random.default_rng(0)


def codes(*shape, dtype="uint8", low=0, high=256):
    return RNG.integers(low, high, shape).astype(dtype)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def nibbles(array):
    return array.astype(
        onnx.helper.tensor_dtype_to_np_dtype(
            onnx.TensorProto.INT4 if array.dtype == "i1" else onnx.TensorProto.UINT4
        )
    )


def model_of(body, inputs, outputs="y", opset=24, **constants):
    model = program(body.replace("ms.", "com.microsoft."), inputs, opset, **constants)
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    return model


def compare(body, inputs, outputs="y", *, backend=cpu, algorithm="", opset=24, **constants):
    model = model_of(body, inputs, outputs, opset, **constants)
    bound = interop.load(model.SerializeToString()).bind(backend)
    for ours, theirs in zip(
        bound(*inputs.values()), run_in_onnxruntime(model, inputs.values()), strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())
    assert not algorithm or algorithm in bound.kernel.algorithm


@pytest.mark.parametrize(
    ("bits", "block", "depth"), [(4, 32, 96), (4, 16, 20), (8, 64, 150), (4, 128, 40)]
)
@pytest.mark.parametrize("zeros", ["", "packed"])
def test_matmul_n_bits(backend, bits, block, depth, zeros):
    blocks = -(-depth // block)
    constants = {
        "w": codes(19, blocks, block * bits // 8),
        "s": floats(19 * blocks),
        "b": floats(19),
    }
    if zeros:
        constants["z"] = codes(19 * -(-blocks * bits // 8))
    attributes = f"K={depth}, N=19, bits={bits}, block_size={block}"
    body = f"y = ms.MatMulNBits<{attributes}>(x, w, s, {'z' if zeros else ''}, , b)"
    compare(body, {"x": floats(2, 3, depth)}, backend=backend, algorithm=f"{bits}-bit", **constants)


def test_an_accuracy_level_of_4_quantizes_the_input():
    body = "y = ms.MatMulNBits<K=64, N=16, block_size=32, accuracy_level=4>(x, w, s)"
    x, constants = floats(5, 64), {"w": codes(16, 2, 16), "s": floats(16, 2)}
    model = model_of(body, {"x": x}, **constants)
    bound = interop.load(model.SerializeToString()).bind(cpu)
    assert "in int8" in bound.kernel.algorithm
    # Whether ONNX Runtime uses the permission depends on the CPU.
    theirs = run_in_onnxruntime(model, [x])[0]
    assert_allclose(bound(x)[0], theirs, atol=0.01 * abs(theirs).max())


@pytest.mark.parametrize(
    ("data", "scales", "zeros", "attributes"),
    [
        (codes(9, 24), (9, 3), None, "bits=4"),
        (codes(9, 24), (9, 3), codes(9, 2), "bits=4"),
        (codes(9, 40), (9, 3), codes(9, 3), "bits=8"),
        (codes(9, 2, 16), (9, 2, 2), None, "bits=4, quantize_axis=2"),
        (nibbles(codes(9, 40, high=16)), (9, 3), None, "bits=4"),
        (
            nibbles(codes(40, 9, dtype="i1", low=-8, high=8)),
            (3, 9),
            nibbles(codes(3, 9, dtype="i1", low=-8, high=8)),
            "gather_axis=1, quantize_axis=0",
        ),
    ],
)
def test_gather_block_quantized(data, scales, zeros, attributes):
    constants = {"w": data, "s": floats(*scales)} | ({} if zeros is None else {"z": zeros})
    numbers = ", ".join([*constants][1:])
    body = f"y = ms.GatherBlockQuantized<block_size=16, {attributes}>(w, i, {numbers})"
    compare(body, {"i": np.array([[0, 8, -1], [3, -9, 3]])}, **constants)


@pytest.mark.parametrize("dtype", ["i1", "u1"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocked_weights_stay_4_bits(dtype, has_zeros):
    def draw(*shape):
        return nibbles(
            codes(*shape, dtype=dtype, low=-8 * (dtype == "i1"), high=8 + 8 * (dtype == "u1"))
        )

    constants = {"w": draw(75, 12), "s": floats(3, 12)} | ({"z": draw(3, 12)} if has_zeros else {})
    real = f"r = DequantizeLinear<axis=0, block_size=32>({', '.join(constants)})"
    compare(f"{real} y = MatMul(x, r)", {"x": floats(2, 75)}, algorithm="4-bit", **constants)
    compare(f"{real} y = Add(x, r)", {"x": floats(75, 12)}, **constants)


TABLES = {"cos": floats(40, 8), "sin": floats(40, 8)}


def attention_inputs(count, past, totals):
    caches = {"k": floats(len(totals), 2, past, 16), "v": floats(len(totals), 2, past, 16)}
    ends = {"ends": np.int32(totals) - 1, "total": np.array(max(totals), np.int32)}
    return {"x": floats(len(totals), count, 160), **caches, **ends}


@pytest.mark.parametrize(
    "attributes",
    [
        "do_rotary=1",
        "do_rotary=1, rotary_interleaved=1",
        "local_window_size=3, softcap=2.0, scale=0.5",
    ],
)
@pytest.mark.parametrize(
    ("count", "past", "totals"), [(5, 0, [5, 5]), (1, 7, [8, 8]), (3, 4, [7]), (1, 20, [20, 9])]
)
def test_group_query_attention(backend, attributes, count, past, totals):
    tables = TABLES if "rotary" in attributes else {}
    node = f"ms.GroupQueryAttention<num_heads=6, kv_num_heads=2, {attributes}>"
    body = f"y, k2, v2 = {node}(x, , , k, v, {', '.join(['ends', 'total', *tables])})"
    # ONNX Runtime leaves the rest of a longer cache as it likes.
    outputs = "y k2 v2" if len(set(totals)) == 1 else "y"
    compare(body, attention_inputs(count, past, totals), outputs, backend=backend, **tables)


def open_decoder():
    body = """s = Shape<start=1>(mask) total = Cast<to=6>(s) n = ReduceSum<keepdims=0>(mask, one)
        m = Sub(n, one) ends = Cast<to=6>(m) y, k2, v2 = ms.GroupQueryAttention
        <num_heads=6, kv_num_heads=2, do_rotary=1>(x, , , k, v, ends, total, cos, sin)"""
    caches = dict.fromkeys("kv", floats(1, 2, 1, 16))
    inputs = {"x": floats(1, 1, 160), "mask": np.ones((1, 1), np.int64), **caches}
    model = model_of(body, inputs, "y k2 v2", one=np.array([1]), **TABLES)
    for port, (axis, name) in zip(
        model.graph.input, [(1, "S"), (1, "T"), (2, "P"), (2, "P")], strict=True
    ):
        port.type.tensor_type.shape.dim[axis].dim_param = name
    for port in model.graph.input[2:]:
        port.type.tensor_type.shape.dim[3].dim_param = "head_size"
    return model


@pytest.mark.parametrize("capacity", [0, 12])
def test_one_binding_decodes_with_a_cache_that_grows_or_is_in_place(backend, capacity):
    model, total = open_decoder(), 0
    bound = interop.load(model.SerializeToString()).bind(backend)
    ours, theirs = ([np.zeros((1, 2, n, 16), "f") for _ in "kv"] for n in (capacity, 0))
    for count in 6, 1, 1, 3, 1:
        total += count
        x, mask = floats(1, count, 160), np.ones((1, total), np.int64)
        out = dict(zip(("k2", "v2"), ours, strict=True)) if capacity else None
        y, *ours = bound.run({"x": x, "mask": mask, "k": ours[0], "v": ours[1]}, out=out).values()
        expected, *theirs = run_in_onnxruntime(model, [x, mask, *theirs])
        assert_allclose(y, expected, atol=2e-5)
        assert_allclose(ours[0][:, :, :total], theirs[0], atol=1e-5)
    assert len(bound._bindings) == 1


X, VECTOR = floats(2, 5, 32), floats(32)
IDS, MASK = codes(2, 5, dtype="i4", high=9), np.int32([[1] * 5, [1, 1, 0, 0, 0]])
AT = codes(2, 5, dtype="i8", high=40)
NORM = {"g": floats(32), "b": floats(32), "c": floats(32)}
BYTES = {"w": codes(32, 7, dtype="i1", low=-60, high=60), "s": abs(floats(7)), "b": floats(7)}

FUSED = [
    (
        "y, , , t = ms.SkipLayerNormalization(x, r, g, b, c)",
        {"x": X, "r": floats(2, 5, 32)},
        "y t",
        NORM,
    ),
    (
        "y, , , t = ms.SkipSimplifiedLayerNormalization<epsilon=0.5>(x, r, g, b)",
        {"x": X, "r": floats(1, 5, 32)},
        "y t",
        NORM,
    ),
    ("y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)", {"x": X}, "y", NORM),
    (
        "y, n, t = ms.EmbedLayerNormalization(i, j, w, p, s, g, b, m)",
        {"i": IDS, "j": MASK, "m": MASK},
        "y n t",
        NORM | {"w": floats(9, 32), "p": floats(7, 32), "s": floats(2, 32)},
    ),
    ("y = ms.Gelu(x)", {"x": X}, "y", {}),
    ("y = ms.BiasGelu(x, b)", {"x": X}, "y", NORM),
    ("y = ms.FastGelu(x, b)", {"x": X}, "y", NORM),
    ("y = ms.QuickGelu<alpha=1.3>(x)", {"x": X}, "y", {}),
    ("y = ms.FusedMatMul<transB=1, alpha=0.3>(x, x)", {"x": X}, "y", {}),
    ("y = ms.FusedMatMul<transBatchA=1, transA=1, transBatchB=1>(x, x)", {"x": X}, "y", {}),
    (
        'y = ms.FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.2>(x, x)',
        {"x": X[0]},
        "y",
        {},
    ),
    ("y = ms.DynamicQuantizeMatMul(x, w, s, , b)", {"x": X}, "y", BYTES),
    (
        "q, a, z = DynamicQuantizeLinear(x) y = ms.MatMulIntegerToFloat(q, w, a, s, z, , b)",
        {"x": X},
        "y",
        BYTES,
    ),
    ("y = ms.RotaryEmbedding(x, i, cos, sin)", {"x": X, "i": AT}, "y", TABLES),
    (
        "y = ms.RotaryEmbedding<interleaved=1>(x, i, cos, sin)",
        {"x": X, "i": np.array([7])},
        "y",
        TABLES,
    ),
    (
        "y = RotaryEmbedding<num_heads=1, rotary_embedding_dim=16>(x, cos, sin, i)",
        {"x": X, "i": AT},
        "y",
        TABLES,
    ),
    ("y = TensorScatter(x, r, i)", {"x": X, "r": floats(2, 2, 32), "i": np.array([3, 0])}, "y", {}),
    (
        'y = TensorScatter<mode="circular">(x, r, i)',
        {"x": X, "r": floats(2, 2, 32), "i": np.array([4, 7])},
        "y",
        {},
    ),
]


@pytest.mark.parametrize(
    ("body", "inputs", "outputs", "constants"), FUSED, ids=[x[0] for x in FUSED]
)
def test_fused_operators(backend, body, inputs, outputs, constants):
    compare(body, inputs, outputs, backend=backend, **constants)


def test_a_scatter_beyond_the_cache_is_an_error():
    inputs = {"x": X, "r": floats(2, 2, 32), "i": np.array([4, 0])}
    bound = interop.load(model_of("y = TensorScatter(x, r, i)", inputs).SerializeToString()).bind(
        cpu
    )
    with pytest.raises(OutOfRangeError):
        bound.run(inputs)


def dense_layer(weights, edit=None, **options):
    x = noise(3, weights.array.shape[1])
    inputs = [Operand(x, True), weights, Operand(noise(len(weights.array)))]
    model = one_operator("FULLY_CONNECTED", inputs, [Operand(x)], "FullyConnected", edit, **options)
    bound = interop.load(model).bind(cpu)
    return bound(x)[0], run_in_litert(model, [x])[0], bound.kernel.algorithm


@pytest.mark.parametrize("is_asymmetric", [False, True])
@pytest.mark.parametrize("scale", [0.02, np.linspace(0.01, 0.03, 8)])
def test_dynamic_range_layers_round_as_litert_does(is_asymmetric, scale):
    weights = Operand(codes(8, 48, dtype="i1", low=-127, high=128), scale=scale)
    ours, theirs, _ = dense_layer(weights, asymmetricQuantizeInputs=is_asymmetric)
    assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("block", [None, 32])
def test_int4_weights_stay_4_bits(block):
    weights = codes(8, 64, dtype="i1", low=-8, high=8)

    def edit(model):
        tensors, pairs = model.subgraphs[0].tensors, weights.view(np.uint8).ravel() & 15
        tensors[1].type = schema.TensorType.INT4
        model.buffers[tensors[1].buffer].data = pairs[::2] | pairs[1::2] << 4
        if block:
            scales = Operand(RNG.uniform(0.01, 0.03, (8, 2)).astype(np.float16))
            details = schema.BlockwiseQuantizationT()
            details.scales, details.zeroPoints, details.blockSize = len(tensors), -1, block
            tensors.append(tensor_of(model, scales, stored=True))
            tensors[1].quantization = schema.QuantizationParametersT()
            tensors[1].quantization.detailsType, tensors[1].quantization.details = 2, details

    ours, theirs, algorithm = dense_layer(Operand(weights, scale=np.linspace(0.01, 0.03, 8)), edit)
    assert "4-bit weights in int8" in algorithm
    # Both round the input to 8 bits, each in its own way.
    assert_allclose(ours, theirs, atol=0.01 * abs(theirs).max())
