"""A cell outside an output's window leaves that output alone, whatever the cell holds."""

from functools import cache

import numpy as np
import pytest

from opslib import TensorInfo, cl, ops, reference
from ..support.cl_samples import posing_as_a_gpu
from ..support.helpers import noise
from ..support.machines import backend_on, winograd_only

pytestmark = pytest.mark.slow

CONV = ops.Conv2d(padding=1)
IMAGES, SIZE, CHANNELS, FILTERS = 36, 11, 21, 19
# The copy before the convolution lets many threads take one step for each stage.
GRAPH = ops.Graph(
    [
        ops.Node(ops.Pool2d("max", size=1), src="src", dst="x"),
        ops.Node(CONV, src="x", weights="weights", bias="bias", dst="dst"),
    ]
)


@cache
def configured(route, side):
    shapes = (IMAGES, SIZE, SIZE, CHANNELS), (FILTERS, 3, 3, CHANNELS), (FILTERS,)
    infos = {s: TensorInfo(x, "float32") for s, x in zip(CONV._slots.inputs, shapes, strict=True)}
    if route == "cl":
        backend = posing_as_a_gpu(cl.Backend(), winograd_sides=(side,))
    else:
        backend = backend_on(winograd_only(side), threads=1 if route == "fused" else 256)
    kernel = backend.configure(GRAPH, **infos)
    assert f"Winograd {side}x{side}" in kernel.algorithm
    assert route == "cl" or len(kernel._executable.plan.working_steps) == (
        2 if route == "fused" else 4
    )
    return kernel


@pytest.fixture(params=[(r, n) for r in ("fused", "in stages", "cl") for n in (2, 4)], ids=str)
def conv(request):
    if request.param[0] == "cl":
        request.getfixturevalue("cl_backend")
    kernel = configured(*request.param)
    return lambda x, w: kernel(src=x, weights=w, bias=np.zeros(FILTERS, np.float32))


def exact(x, w):
    return reference.run(CONV, {"src": x, "weights": w})["dst"]


def inputs(kind):
    x, w = noise(IMAGES, SIZE, SIZE, CHANNELS), noise(FILTERS, 3, 3, CHANNELS, seed=1)
    if kind == "single weights":
        w[1:] = 0
        for n in range(1, FILTERS):
            w[n, n % 3, n // 3 % 3, 0] = 1
    if kind == "scaled channels":
        scales = np.logspace(-4, 4, CHANNELS, dtype=np.float32)
        x, w = x * scales, w / scales
    if kind == "tiny":
        x *= np.float32(1e-28)
    if kind == "sparse":
        x *= noise(IMAGES, SIZE, SIZE, 1, seed=2) > 0
    return x, w


@pytest.mark.parametrize("kind", ["plain", "single weights", "scaled channels", "tiny", "sparse"])
@pytest.mark.parametrize("channels", [slice(1), slice(None)], ids=["one channel", "whole cell"])
def test_an_outlier_at_any_place_in_a_patch(conv, kind, channels):
    x, w = inputs(kind)
    clean, sizes = exact(x, w), exact(abs(x), abs(w))
    allowed = 1e-4 * np.maximum(sizes, np.median(sizes, axis=(0, 1, 2)))
    typical = abs(x).mean(axis=(0, 1, 2))[channels]
    for factor in (30, 60, 120, 250, 1e3, 1e4, -1e9, 1e30, np.inf, np.nan):
        spoiled, is_outside = x.copy(), np.ones(clean.shape[:3], bool)
        for n in range(IMAGES):
            row, column = 5 + n // 6, 3 + n % 6
            spoiled[n, row, column, channels] = typical * factor
            is_outside[n, row - 1 : row + 2, column - 1 : column + 2] = False
        assert (abs(conv(spoiled, w) - clean) <= allowed)[is_outside].all(), factor


def test_an_infinity_keeps_its_sign(conv):
    x, w = inputs("plain")
    x[:, 4, 7, 3] = -np.inf
    np.testing.assert_allclose(conv(x, w), exact(x, w), atol=1e-3)


def test_the_transforms_do_not_overflow(conv):
    x, w = inputs("plain")
    x, w = np.sign(x) * np.float32(3e38), w * np.float32(1e-10)
    np.testing.assert_allclose(conv(x, w) / 1e28, exact(x, w) / 1e28, atol=1e-3)


def test_a_blank_window_beside_a_bright_one_gives_zero(conv):
    x, w = inputs("plain")
    x[:, :, :6] = 0
    assert not conv(x, w)[:, :, :5].any()


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize(("channels", "group"), [(131, 32), (160, 256), (530, 256)])
def test_every_channel_is_guarded_on_a_gpu(cl_backend, side, channels, group):
    """A patch's channels take several rounds, or leave a work-group at an odd size."""
    x, w = noise(8, 4, 8, channels), noise(16, 3, 3, channels, seed=1)
    backend = posing_as_a_gpu(cl_backend, group=group, winograd_sides=(side,))
    kernel = backend.configure(CONV, src=TensorInfo.of(x), weights=TensorInfo.of(w))
    assert f"Winograd {side}x{side}" in kernel.algorithm
    clean, expected = kernel(src=x, weights=w), exact(x, w)
    for image, channel in enumerate(np.linspace(0, channels - 1, len(x), dtype=int)):
        x[image, 0, 0, channel] = np.inf if image % 2 else 1e9
    spoiled = kernel(src=x, weights=w)
    np.testing.assert_allclose(spoiled[:, 2:], expected[:, 2:], atol=1e-2)
    np.testing.assert_allclose(spoiled[:, :2, :2], exact(x, w)[:, :2, :2], rtol=1e-2)
    np.testing.assert_array_equal(spoiled[:, :, 4:], clean[:, :, 4:])
    # Only the patches that fail are computed another way, which rounds differently.
    assert (spoiled[1, 2:, :4] != clean[1, 2:, :4]).any() == (side == 4)
