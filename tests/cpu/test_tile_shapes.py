"""The register tiles that the cost model picks, whether or not this machine has the target."""

import re

import pytest

from opslib import TensorInfo, ops
from ..support.cpu_samples import plan_of


def tile_of(pixels, depth, filters, target):
    shapes = {"src": (pixels, depth), "weights": (filters, depth)}
    infos = {slot: TensorInfo(shape, "float32") for slot, shape in shapes.items()}
    algorithm = plan_of(ops.FullyConnected(), infos, target).algorithm
    return tuple(map(int, re.search(r"(\d+)x(\d+) float32 tiles", algorithm).groups()))


@pytest.mark.parametrize("pixels", [49, 100, 128])
def test_tiles_have_more_sums_than_the_latency_takes(pixels):
    height, width = tile_of(pixels, 256, 512, "avx2")
    assert height * width // 8 > 8


@pytest.mark.parametrize("pixels", [49, 64, 100])
def test_a_lower_tile_repeats_no_pixel(pixels):
    height, _ = tile_of(pixels, 256, 32, "avx512")
    assert pixels % height == 0


def test_rows_that_are_pages_apart_fit_one_cache_set():
    assert [tile_of(196, depth, 16, "avx512")[0] for depth in (1000, 1024)] == [14, 7]
