"""What the ONNX importer does not read is refused, and its own faults are not the model's."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from opslib import ModelError
from opslib.interop.onnx import _reader, run_model
from ..support.helpers import noise
from ..support.onnx_models import parsed, program, result_of

X = {"x": noise(1, 2, 4, 4)}
CONSTANTS = {"w": noise(2, 2, 3, 3), "s": np.float32([1, 1, 2, 2]), "n": [1, 2, 8, 8], "i": [1, 1]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu<slope=1.0>(x)", "no attribute 'slope'"),
        ("y = ReduceSum<axes=[1]>(x)", "no attribute 'axes' in this opset"),
        ("y = LeakyRelu<alpha=1>(x)", "must be of type FLOAT"),
        ("y = Softmax<axis=0, axis=1>(x)", "given twice"),
        ("y = Concat(x, x)", "axis is missing"),
        ("y = Relu(x, x)", "at most 1 inputs"),
        ("y = Reshape(x, s)", "cannot be float32"),
        ("y = Swish(x)", "not an operator of opset 21"),
        ("y = Relu(x) y = Neg(x)", "defined twice"),
        ("y = LayerNormalization<stash_type=16>(x, s)", "stash_type=16 is not supported"),
        ('y = Resize<mode="sinc">(x, , s)', "sinc"),
        ("y = Resize(x, , s, n)", "input 3 is not supported"),
        ("y, z = AveragePool<kernel_shape=[2, 2]>(x)", "first 1 outputs"),
        ("y = Conv<kernel_shape=[2, 2]>(x, w)", "kernel_shape"),
        ("y = Conv<strides=[2]>(x, w)", "strides must have 2"),
        ("y = Conv<strides=[0, 1]>(x, w)", "strides must be at least 1"),
        ('y = Conv<auto_pad="SAME">(x, w)', "auto_pad 'SAME'"),
        ('y = Conv<auto_pad="VALID", pads=[1, 1, 1, 1]>(x, w)', "together with auto_pad"),
        ('y = Gelu<approximate="sigmoid">(x)', "approximate 'sigmoid'"),
        ('y = Pad<mode="mean">(x, n)', "mode 'mean'"),
        ("y = LpNormalization<p=3>(x)", "p 3"),
        ("y = Slice(x, i, i, i)", "repeat"),
        ("y = Unsqueeze(x, i)", "repeat"),
        ("y = Expand(x, n)", "does not broadcast"),
        ("k = Constant<value_int=0>() y = Range(k, k, k)", "cannot count"),
    ],
)
def test_a_node_that_is_not_understood_is_refused(body, message):
    with pytest.raises(ModelError, match=message):
        result_of(body, X, **CONSTANTS)


def test_an_attribute_that_a_converter_overlooks_must_have_its_default(monkeypatch):
    monkeypatch.setitem(_reader.CONVERTERS, "Elu", lambda call: call[0])
    assert_array_equal(result_of("y = Elu<alpha=1.0>(x)", X), X["x"])
    with pytest.raises(ModelError, match=r"alpha=2\.0 is not supported"):
        result_of("y = Elu<alpha=2.0>(x)", X)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.graph.node[0].MergeFromString(b"\xf8\x07\x01"), "unknown field 127"),
        (lambda m: m.graph.node[0].MergeFromString(b"\x22\x01\xff"), "not UTF-8"),
        (lambda m: m.training_info.add(), "training_info"),
        (lambda m: m.graph.sparse_initializer.add(), "sparse_initializer"),
        (lambda m: m.graph.initializer[0].segment.SetInParent(), "segment"),
        (lambda m: m.graph.initializer[0].float_data.append(1), "more than one field"),
        (lambda m: m.graph.initializer[0].dims.append(2), "truncated or damaged"),
        (lambda m: m.graph.initializer[0].dims.append(-1), "none negative"),
        (lambda m: m.graph.initializer.append(m.graph.initializer[0]), "same name"),
        (lambda m: m.opset_import.add(version=13), "both opset 13 and opset 21"),
        (lambda m: setattr(m.graph.initializer[0], "data_type", 99), "type 99"),
        (lambda m: setattr(m.graph.node[0], "overload", "fast"), "overload"),
        (lambda m: setattr(m.graph.node[0].attribute[0], "f", 2), "not of its type"),
        (lambda m: setattr(m.graph.node[0].attribute[0], "ref_attr_name", "a"), "outside any"),
        (lambda m: setattr(m.graph.output[0].type.tensor_type, "elem_type", 7), "declared"),
        (lambda m: setattr(m, "ir_version", 999), "IR version"),
    ],
)
def test_a_field_that_is_not_understood_is_refused(damage, message):
    model = program("y = Conv<group=1>(x, w)", X, w=CONSTANTS["w"])
    damage(model)
    with pytest.raises(ModelError, match=message):
        run_model(model, X)


def test_descriptions_are_accepted():
    model = program("y = Neg(x)", X)
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0]):
        part.doc_string = "Negates."
        part.metadata_props.add(key="author", value="nobody")
    model.graph.value_info.add(name="y")
    assert_array_equal(run_model(model, X)[0], -X["x"])


@pytest.mark.parametrize(
    ("call", "body", "message"),
    [
        ("f.F(x)", "f.F(x)", "call themselves"),
        ("f.F<gain=2>(x)", "Neg(x)", "attribute 'gain'"),
        ("f.F(x, x)", "Neg(x)", "at most 1 inputs"),
    ],
)
def test_a_function_that_is_misused_is_refused(call, body, message):
    function = f'<domain: "f", opset_import: ["": 18]> F (x) => (y) {{ y = {body} }}'
    with pytest.raises(ModelError, match=message):
        run_model(parsed(f"g (float[2] x) => (y) {{ y = {call} }} {function}"), [noise(2)])


def test_4_bit_integers_can_only_be_dequantized():
    model = program("y = DequantizeLinear(q, s)", {}, s=np.float32(2))
    model.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [3], [-8, 7, 1])
    )
    assert run_model(model, [])[0].tolist() == [-16, 14, 2]
    model.graph.node[0].CopyFrom(onnx.helper.make_node("QuantizeLinear", ["s", "s", "q"], ["y"]))
    with pytest.raises(ModelError, match="4-bit"):
        run_model(model, [])


@pytest.mark.parametrize("fault", [KeyError, ValueError, MemoryError])
def test_a_fault_in_a_converter_is_not_blamed_on_the_model(monkeypatch, fault):
    def convert(call):
        raise fault

    monkeypatch.setitem(_reader.CONVERTERS, "Neg", convert)
    with pytest.raises(fault) as caught:
        result_of("y = Neg(x)", X)
    assert not isinstance(caught.value, ModelError)
