"""Activations that users write."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opslib import ConfigError, OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, testing
from ..support.cases import random_case
from ..support.helpers import noise, run


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


def in_steps(x):
    y = x + 1
    alias, copy = y, +y
    y *= y
    np.maximum(y, 0.5, out=y)
    np.clip(copy, 0, 1, out=copy)
    return alias + copy


FUNCTIONS = {
    "mish": mish,
    "a ufunc": np.tanh,
    "powers": lambda x: x**2 + x**4 + 2**x + abs(x) ** 0.3 + abs(x) ** 3,
    "shrink": lambda x: np.where((x > 0.5) | (x <= -0.5), x, 0),
    "conditions as numbers": lambda x: x * (x >= 0) + ~(x < 1) + ((x != 2) & (x == x)),
    "numbers as conditions": lambda x: np.where(np.floor(x), 3, -1),
    "bounds": lambda x: np.maximum(0.25, np.clip(-x, None, 2)) / np.minimum(np.float32(-1), x),
    "conditions added": lambda x: ((x > 0) + (x > 1)) * x + (x < 0).astype(np.float32),
    "methods": lambda x: np.round(x.clip(-2, 2)) + np.maximum(x, np.zeros_like(x)),
    "augmented": in_steps,
    "itself": lambda x: x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_computes_what_numpy_does(backend, name):
    function = FUNCTIONS[name]
    x = np.concatenate([noise(301) * 3, np.float32([0, 0.5, -0.5, 1, 2])])
    assert_allclose(run(backend, ops.Activation(function), src=x), function(x), rtol=1e-5)

    codes = np.arange(-128, 128, dtype=np.int8)
    src, dst = (
        TensorInfo.of(codes, QuantizationInfo(1 / 32)),
        OutputInfo("int8", QuantizationInfo(1 / 8)),
    )
    table = backend.configure(ops.Activation(function), src=src, dst=dst)(src=codes)
    assert abs(table - np.clip(function(codes / 32) * 8.0, -128, 127)).max() <= 0.5001


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
def test_fused_into_a_convolution(backend, dtype):
    dst = OutputInfo(dtype, QuantizationInfo(0.5, 20)) if "int" in dtype else None
    shapes = {"src": (1, 6, 7, 5), "weights": (9, 3, 3, 5)}
    case = random_case(ops.Conv2d(activation=mish), dtype, dst, **shapes)
    kernel = backend.configure(case.op, **case.infos)
    assert "element-wise" not in kernel.algorithm
    testing.check_kernel(kernel, case)


def test_on_16_bit_codes(backend):
    codes = np.arange(-3000, 3000, 7, dtype=np.int16)
    src = TensorInfo.of(codes, QuantizationInfo(1 / 512))
    result = backend.configure(ops.Activation(mish), src=src)(src=codes)
    assert abs(result - mish(codes / 512) * 512).max() < 0.51


def test_it_may_apply_any_activation(backend):
    def composed(x):
        return x.apply("softplus").apply(ops.Activation("clamp", max=2)).apply(mish)

    x = noise(40)
    expected = mish(np.minimum(np.logaddexp(0, x), 2))
    assert_allclose(run(backend, ops.Activation(composed), src=x), expected, rtol=1e-5)


def test_it_is_a_value_that_forgets_its_function():
    gain = 2
    op = ops.Activation(lambda x: x * gain)
    gain = 3
    assert op == ops.Activation(lambda y: y * 2.0) == pickle.loads(pickle.dumps(op))
    assert op != ops.Activation(lambda x: x * gain)
    assert len({ops.Conv2d(activation=mish), ops.Conv2d(activation=ops.Activation(mish))}) == 1
    assert run(cpu, op, src=[1]).tolist() == [2]


def chain(steps):
    def function(x):
        for _ in range(steps):
            x = x.apply("elu")
        return x

    return function


def test_the_longest_function_compiles():
    assert cpu.validate(ops.Activation(chain(255)), src=TensorInfo((1,), "float32"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (math.exp, "or math"),
        (lambda x: x - np.asarray(x).max(), "makes no array"),
        (np.cbrt, "without cbrt"),
        (np.sum, "without sum"),
        (lambda x: x * np.ones(3), "every constant is a number"),
        (lambda x: 1.0, "computed from its argument"),
        (lambda x, y: x, "function of one element"),
        (lambda x: x.apply("gleu"), "'gelu'"),
        (chain(256), "at most 256 steps"),
    ],
)
def test_refusals_name_the_cause(function, message):
    with pytest.raises(ConfigError, match=message):
        ops.Conv2d(activation=function)
