"""Trained models, against the runtimes that they were made for."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.architectures import with_random_weights
from opslib import ModelError, PackError, TensorInfo, cpu, interop, ops
from opslib.interop._ir.network import network_of
from opslib.interop._ir.values import placeholder
from opslib.interop._tflite.call import Scope
from ..support.helpers import noise, shared_file
from ..support.onnx_models import run_in_onnxruntime

pytestmark = pytest.mark.slow

FLOAT = "resnet8_f32.tflite blazeface_f16w.tflite yunet_f32.onnx ultraface_rfb_f32.onnx"
QUANTIZED = (
    "anomaly_autoencoder_int8 deeplabv3_uint8 kws_dscnn_int8 micro_speech_int8 "
    "mobilenet_v1_025_uint8 mobilenet_v2_int8 resnet8_int8 vww_mobilenet_v1_int8 wakeword_int8"
)


def vectors_of(file):
    return np.load(shared_file(f"models/vectors/{file.partition('.')[0]}.npz"))


def answers(backend, file):
    """For each output: ours, the reference's, and XNNPACK's if there is one."""
    bound, vectors = interop.load(shared_file(f"models/{file}")).bind(backend), vectors_of(file)
    rows = [bound(row[np.newaxis]) for row in vectors["input"]]
    for k, outputs in enumerate(zip(*rows, strict=True)):
        expected = vectors[f"reference_{k}"]
        ours = np.concatenate(outputs)
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        yield ours, expected, vectors.get(f"xnnpack_{k}")


@pytest.mark.parametrize("file", FLOAT.split())
def test_float_model(backend, file):
    for ours, expected, _ in answers(backend, file):
        assert_allclose(ours, expected, rtol=0, atol=1e-5 + 1e-4 * np.ptp(expected))


def test_dynamic_range_model(backend):
    for ours, expected, xnnpack in answers(backend, "kws_dscnn_hybrid.tflite"):
        assert_allclose(ours, expected, rtol=0, atol=2 * np.abs(xnnpack - expected).max())


@pytest.mark.parametrize("name", QUANTIZED.split())
def test_quantized_model_as_a_whole(backend, name):
    """Single steps grow from layer to layer, but no more than between LiteRT's own two paths."""
    for ours, expected, xnnpack in answers(backend, f"{name}.tflite"):
        distance, theirs = (np.abs(x.astype(int) - expected) for x in (ours, xnnpack))
        assert distance.max() <= 2 * theirs.max() + 1
        assert distance.mean() <= 2 * theirs.mean() + 0.02


@pytest.mark.parametrize("name", QUANTIZED.split())
def test_quantized_model_layer_by_layer(backend, name):
    path = shared_file(f"models/{name}.tflite")
    litert = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    litert.allocate_tensors()
    litert.set_tensor(litert.get_input_details()[0]["index"], vectors_of(name)["input"][:1])
    litert.invoke()

    source = interop.load(path)._source._graphs[0]
    for operation in source.operations:
        fed = {
            n: litert.get_tensor(n)
            for n in operation.inputs
            if n >= 0 and not source.tensors[n].data
        }
        values = {
            n: placeholder(f"x{n}", TensorInfo.of(x, source.tensors[n].quantization))
            for n, x in fed.items()
        }
        alone, inputs = copy.copy(source), list(values.values())
        alone.operations, alone.inputs = [operation], list(values)
        results = alone.run(inputs, operation.outputs, Scope({}, None, [], None))
        layer = network_of(inputs, results, ["y"])
        kernel = backend.configure(layer.graph, **layer.infos)
        ours = kernel(layer.constants, {f"x{n}": x for n, x in fed.items()})
        steps = 0 if operation.name == "ARG_MAX" else 1
        assert_allclose(
            ours, litert.get_tensor(operation.outputs[0]), 0, steps, err_msg=operation.name
        )


@pytest.mark.parametrize(
    "name", ["squeezenet", "shufflenet", "inception_v2", "densenet121", "resnet50"]
)
def test_architecture_with_random_weights(backend, name, tmp_path):
    model = with_random_weights(name)
    # A softmax would hide most of the differences.
    if model.graph.node[-1].op_type == "Softmax":
        model.graph.output.add(name=model.graph.node[-1].input[0])
    onnx.save(model, tmp_path / "model.onnx")
    bound, image = interop.load(tmp_path / "model.onnx").bind(backend), noise(1, 3, 224, 224)
    for ours, expected in zip(bound(image), run_in_onnxruntime(model, [image]), strict=True):
        assert np.ptp(expected) > 1e-4
        assert_allclose(ours, expected, rtol=0, atol=1e-4 * min(np.ptp(expected), 1))
    kinds = [type(node.op) for node in bound.graph.nodes]
    assert ops.BatchNorm not in kinds
    assert kinds.count(ops.Permute) <= 2 + 16 * (name == "shufflenet")


def minilm(file):
    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"cannot download MiniLM: {error}")


def sentences(batch, length):
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, np.newaxis]
    return tokens, mask.astype(np.int64), np.zeros_like(tokens)


@pytest.mark.parametrize("shape", [(2, 11), (1, 128)])
def test_minilm(backend, shape):
    path, inputs = minilm("model.onnx"), sentences(*shape)
    bound = interop.load(path).bind(backend, {"input_ids": shape})
    assert_allclose(bound(*inputs)[0], run_in_onnxruntime(path, inputs)[0], rtol=0, atol=1e-4)
    operators = [node.op for node in bound.graph.nodes]
    assert sum(isinstance(op, ops.LayerNorm) for op in operators) == 13
    assert operators.count(ops.Activation("gelu")) == 6


@pytest.fixture(scope="module")
def resnet8():
    return interop.load(str(shared_file("models/resnet8_f32.tflite")))


def test_graph_and_constants_run_on_their_own(resnet8):
    image = noise(1, 32, 32, 3)
    kernel = cpu.configure(resnet8.graph, **resnet8.infos)
    assert_array_equal(
        kernel(resnet8.constants, {resnet8.inputs[0]: image}), resnet8.bind(cpu)(image)[0]
    )


def test_threads_share_a_bound_model(resnet8):
    bound, images = resnet8.bind(cpu), noise(32, 1, 32, 32, 3)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(bound, images)), [bound(image) for image in images])


def test_another_batch_size(resnet8):
    images, single = noise(3, 32, 32, 3), resnet8.bind(cpu)
    (batch,) = resnet8.bind(cpu, {resnet8.inputs[0]: [3, 32, 32, 3]})(images)
    assert_allclose(batch, [single(image[np.newaxis])[0][0] for image in images], atol=1e-6)


def test_wrong_inputs_are_named(resnet8):
    bound = resnet8.bind(cpu)
    with pytest.raises(PackError, match="takes 1 inputs"):
        bound()
    with pytest.raises(PackError, match="float64"):
        bound(np.zeros((1, 32, 32, 3)))
    with pytest.raises(ModelError, match="'image', but the inputs are"):
        resnet8.bind(cpu, {"image": (1, 32, 32, 3)})


@pytest.mark.parametrize("file", ["kws_dscnn_int8.tflite", "yunet_f32.onnx"])
def test_truncated_model(file, tmp_path):
    data = shared_file(f"models/{file}").read_bytes()
    for length in np.linspace(9, len(data) - 5, 40).astype(int):
        (tmp_path / file).write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            interop.load(tmp_path / file)
