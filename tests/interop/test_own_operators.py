"""A file's custom operators, given to `load`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opslib import ConfigError, ModelError, cpu, interop, ops
from ..support.helpers import noise
from ..support.onnx_models import parsed
from ..support.own_operators import Expanded, Native, Sums
from ..support.tflite_models import Operand, one_operator

pytestmark = pytest.mark.slow

X, BIAS = noise(3, 4), noise(4, seed=1)


def onnx_file(body, **weights):
    model = parsed(f"g (float[n, 4] x) => (float[n, 4] y) {{ {body} }}", **weights)
    model.opset_import.add(domain="com.acme", version=3)
    return model.SerializeToString()


@pytest.mark.parametrize("name", ["com.acme.Sums", "com.acme::Sums", "Sums"])
def test_an_onnx_node_with_attributes_and_open_sizes(name, backend):
    file = onnx_file("t = com.acme.Sums <gain = 2.0> (x, b) y = com.acme.Sums (t)", b=BIAS)
    model = interop.load(file, operators={name: Native}).bind(backend)
    for rows in 3, 1:
        expected = (X[:rows].cumsum(1) * 2 + BIAS).cumsum(1)
        assert_allclose(model(X[:rows])[0], expected, atol=1e-5)


def test_a_bound_model_pickles():
    model = interop.load(onnx_file("y = com.acme.Sums (x)"), operators={"Sums": Native}).bind(cpu)
    assert_allclose(pickle.loads(pickle.dumps(model))(X)[0], X.cumsum(1), atol=1e-5)


def test_constants_are_folded_without_a_reference():
    class Unreferenced(Native):
        reference = ops.CustomOperator.reference

    file = onnx_file("t = com.acme.Sums (w) y = Add(x, t)", w=X[:1])
    (y,) = interop.load(file, operators={"Sums": Unreferenced}).bind(cpu)(X)
    assert_allclose(y, X + X[:1].cumsum(1), atol=1e-5)


def test_any_operator_may_stand_for_a_node_even_a_standard_one():
    file = onnx_file("t = Relu(x) y = com.acme.Gate (t, x)")
    own = {"Relu": ops.Activation("abs"), "Gate": ops.Formula(lambda a, b: a * b)}
    assert_allclose(interop.load(file, operators=own).bind(cpu)(X)[0], abs(X) * X)


@pytest.mark.parametrize("kind", [Native, Expanded])
def test_a_tflite_operator_with_options(kind):
    file = one_operator("Sums", [Operand(X, True), Operand(BIAS)], [Operand(X)], gain=3.0)
    (y,) = interop.load(file, operators={"Sums": kind}).bind(cpu)(X)
    assert_allclose(y, X.cumsum(1) * 3 + BIAS, atol=1e-5)


def test_tflite_options_of_other_kinds_arrive_as_python_values():
    seen = []
    file = one_operator("Own", [Operand(X, True)], [Operand(X)], mode="a", axes=[1, 2], on=True)
    own = {"Own": lambda **options: seen.append(options) or ops.Activation("relu")}
    interop.load(file, operators=own).bind(cpu)
    assert seen == [{"axes": (1, 2), "mode": "a", "on": True}]


@pytest.mark.parametrize(
    ("body", "own", "message"),
    [
        ("y = com.acme.Sums (x)", {"Other": Native}, "lacks these operators: com.acme.Sums"),
        ("y = com.acme.Sums <odd = 1> (x)", {"Sums": Native}, "unexpected keyword argument 'odd'"),
        ("y = com.acme.Sums <gain = 2.0> (x)", {"Sums": Native()}, "'gain' would be ignored"),
        ("y = com.acme.Sums (x, x, x)", {"Sums": Native}, "takes 2 inputs, got 3"),
        ("y = com.acme.Sums (x, x)", {"Sums": Sums}, "bias must be like a row"),
        ("y = com.acme.Sums (x)", {"Sums": lambda: 3}, "must give an operator"),
    ],
)
def test_refusals(body, own, message):
    with pytest.raises(ModelError, match=message):
        interop.load(onnx_file(body), operators=own).bind(cpu)(np.ones((2, 4), np.float32))


def test_operators_must_be_a_mapping():
    with pytest.raises(ConfigError, match="a mapping from names"):
        interop.load(b"", operators=[Native])
