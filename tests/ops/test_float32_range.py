"""Normalizations and averages whose squares or sums leave float32, although their results fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import cpu, ops, testing
from ..support.cl_samples import check, posing_as_a_phone
from ..support.helpers import noise, run

LARGEST = np.finfo(np.float32).max


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cl", "phone"))])
def backend(request):
    if request.param == "cpu":
        return cpu.Backend()
    device = request.getfixturevalue("cl_backend")
    return posing_as_a_phone(device) if request.param == "phone" else device


def of_every_size(*shape, least=2e-38):
    """A tensor for each size, with elements from once to twice that and mostly of one sign."""
    rng = np.random.default_rng(0)
    sizes = np.array([least, 1e-30, 1e-21, 1, 1e19, 1e20, 1e30, 1.7e38])
    signs = rng.choice([1, 1, 1, -1], (len(sizes), *shape))
    return ((signs * rng.uniform(1, 2, signs.shape)).T * sizes).T.astype(np.float32, order="C")


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (ops.LayerNorm(epsilon=0), (3000,)),
        (ops.LayerNorm(), (37,)),
        (ops.LayerNorm(epsilon=0, center=False), (37,)),
        (ops.L2Normalize(epsilon=0), (70_000,)),
        (ops.L2Normalize(1, epsilon=0), (300, 5)),
        (ops.GroupNorm(3, epsilon=0), (300, 21)),
        (ops.GroupNorm(2, epsilon=0, layout="nchw"), (4, 37)),
    ],
)
def test_standardizing(backend, op, shape):
    check(backend, testing.Case(op, {"src": of_every_size(*shape)}))


@pytest.mark.parametrize("op", [ops.LayerNorm(epsilon=0), ops.L2Normalize(epsilon=0)])
def test_standardizing_subnormal_numbers(op):
    check(cpu, testing.Case(op, {"src": of_every_size(37, least=1e-43)}))


@pytest.mark.parametrize("op", [ops.LayerNorm(), ops.GroupNorm(1)])
def test_equal_elements_of_any_size_give_zeros(backend, op):
    assert not run(backend, op, src=np.full((2, 9, 8), LARGEST)).any()


def test_a_group_with_weights_of_any_size(backend):
    inputs = {"src": of_every_size(50, 4), "scale": np.float32([1e-6, 1e-20, 1e20, 0])}
    check(backend, testing.Case(ops.GroupNorm(2, epsilon=0), inputs))


@pytest.mark.parametrize("epsilon", [0, 3e38])
def test_batch_norm(backend, epsilon):
    channels = [
        # The element, the mean, the variance and the scale.
        (3e38, -3e38, 16, 1),
        (1e20, 0, 3e38, 1),
        (3e38, 1, 1e38, 1e-30),
        (3e-30, 1e-30, 1e-36, 1e30),
        (1e30, 1e30, 1e-36, 1e30),
        (5, 2, 4, 0),
    ]
    src, *weights = np.float32(channels).T.copy()
    inputs = {"src": src[None], **dict(zip(("mean", "variance", "scale"), weights, strict=True))}
    check(backend, testing.Case(ops.BatchNorm(epsilon), inputs))


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"beta": 0.5, "bias": 0, "alpha": 1},
        {"beta": 1, "bias": 1e-36, "alpha": 1e30},
        {"beta": 1, "alpha": 0},
        {"beta": 1, "alpha": -1e-4, "bias": 3},
        {"beta": 2.5, "alpha": 1e-30},
        {"beta": -0.3, "alpha": 1e-38, "bias": 0},
    ],
    ids=str,
)
def test_local_response(backend, layout, parameters):
    op = ops.LocalResponseNorm(4, **parameters, layout=layout)
    check(backend, testing.Case(op, {"src": of_every_size(19, 21)}))


def test_a_large_response_leaves_its_neighbours_right(backend):
    src = [[1e20, 0, 0, 3, 0, 0, np.inf, 1]]
    result = run(backend, ops.LocalResponseNorm(3, alpha=3, beta=0.5, bias=16), src=src)
    assert_allclose(result, [[1, 0, 0, 0.6, 0, 0, np.nan, 0]], rtol=1e-6)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize(
    ("kind", "window"),
    [
        ("avg", {"size": 2}),
        ("avg", {"size": 3, "stride": 1, "padding": 1, "exclude_padding": False}),
        ("avg", {"size": 7, "stride": 1, "padding": 3, "activation": "relu"}),
        ("avg", {"size": (3, 4), "stride": 5, "activation": "relu6"}),
        ("l2", {"size": 3, "stride": 2}),
    ],
    ids=str,
)
def test_pooling(backend, layout, kind, window):
    op = ops.Pool2d(kind, **window, layout=layout)
    src = of_every_size(13, 12, 19, least=1e-33)
    check(backend, testing.Case(op, {"src": src}))


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("size", [3, 7])
def test_the_average_of_the_largest_number_is_that_number(backend, layout, size):
    op = ops.Pool2d("avg", size=size, stride=1, layout=layout)
    assert_allclose(run(backend, op, src=np.full((2, 7, 7, 7), LARGEST)), LARGEST, rtol=3e-7)


def test_an_activation_does_not_hide_the_overflow_of_a_global_average(backend):
    src = np.float32([1, 1, 1, 1, 1, 1, 1, 1, -3.5, -3.5, -3.5, -3.5]).reshape(1, 3, 4, 1) * 2**126
    assert run(backend, ops.Pool2d("avg", size=(3, 4), activation="relu"), src=-src) == 2**125


def test_an_average_that_overflows_leaves_tiny_ones_beside_it_exact():
    src = np.full((1, 4, 4, 9), 1e-44, np.float32)
    src[..., 0], src[..., 1] = 2.0**127, noise(1)
    assert_array_equal(run(cpu, ops.Pool2d("avg", size=2), src=src), src[:, :2, :2])
