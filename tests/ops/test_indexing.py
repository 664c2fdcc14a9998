"""The gathers and TopK: worked examples, the paths that only large inputs take, and refusals."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opslib import ConfigError, OutputInfo, QuantizationInfo, TensorInfo, testing
from opslib.ops.indexing import Gather, GatherElements, GatherNd, TopK
from ..support.helpers import floats, noise


def run(backend, op, infos=None, **inputs):
    """The outputs, once they are seen to agree with the reference."""
    case = testing.Case(op, inputs, **(infos or {}))
    outputs = backend.configure(op, **case.infos)(**inputs)
    testing.check_outputs(case, outputs)
    return outputs


@pytest.mark.parametrize(
    ("op", "indices", "expected"),
    [
        (Gather(), [1, -2], [[4, 5, 6], [1, 2, 3]]),
        (Gather(1), 2, [3, 6]),
        (Gather(1, batch_dims=1), [[2, 0], [1, 1]], [[3, 1], [5, 5]]),
        (Gather(-1, batch_dims=-1), [[2], [0]], [[3], [4]]),
        (GatherElements(), [[1, 0], [0, -1], [1, 1]], [[4, 2], [1, 5], [4, 5]]),
        (GatherElements(1), [[2, 2, 0, 1]], [[3, 3, 1, 2]]),
        (GatherNd(), [[1, 0], [0, -1]], [4, 3]),
        (GatherNd(), [[[1]]], [[[4, 5, 6]]]),
        (GatherNd(1), [[2], [0]], [3, 4]),
    ],
)
def test_what_indices_name(backend, op, indices, expected):
    src = np.float32([[1, 2, 3], [4, 5, 6]])
    assert run(backend, op, src=src, indices=np.array(indices, np.int32)).tolist() == expected


def test_an_index_out_of_range_gives_the_zero_point(backend):
    infos = {"src": TensorInfo((3,), "int8", QuantizationInfo(0.5, -7))}
    indices = np.int64([3, -4, -3, 2**32, 2**63 - 1, -(2**63), 2] * 5)
    dst = run(backend, Gather(), infos, src=np.int8([1, 2, 3]), indices=indices)
    assert dst.tolist() == [-7, -7, 1, -7, -7, -7, 3] * 5


def test_one_index_out_of_range_does_not_reach_the_next_row(backend):
    dst = run(backend, GatherNd(), src=noise(2, 3), indices=np.int32([[0, 3], [1, -4]]))
    assert dst.tolist() == [0, 0]


def test_every_index_is_out_of_an_empty_axis(backend):
    assert run(backend, Gather(), src=noise(0, 2), indices=np.int32([0])).tolist() == [[0, 0]]


@pytest.mark.parametrize("width", [384, 40_004])
def test_long_rows(backend, width):
    src, indices = noise(5, width), np.int32([[4, 0], [2, 4]])
    assert_array_equal(run(backend, Gather(), src=src, indices=indices), src[indices])


@pytest.mark.parametrize(
    ("largest", "expected"), [(True, [1, 6, 4, 2, 3, 0, 5]), (False, [5, 0, 2, 3, 4, 1, 6])]
)
def test_nan_is_largest_and_both_zeros_tie(backend, largest, expected):
    src = np.float32([-1, -math.nan, -0.0, 0.0, math.inf, -math.inf, math.nan])
    values, indices = run(backend, TopK(7, largest=largest), src=src)
    assert indices.tolist() == expected
    assert values.tobytes() == src[expected].tobytes()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_are_ranked_exactly(backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    src = np.array([high - 1, low + 1, high, low, high // 2 + 1, 2**24], dtype)
    _, indices = run(backend, TopK(3), src=src)
    assert indices.tolist() == [2, 0, 4]


@pytest.mark.parametrize(
    ("k", "width"), [(5, 1000), (50, 50257), (300, 5001), (700, 1000)], ids=str
)
def test_long_rows_in_any_order(backend, k, width):
    ramp, spikes = np.arange(width), np.arange(width) % 64 == 3
    rows = [noise(width), ramp, -ramp, ramp * 0, ramp * math.nan, spikes * ramp, ramp > width - k]
    src = np.float32(rows)
    values, _ = run(backend, TopK(k), src=src)
    assert_array_equal(values, np.sort(src)[:, : -k - 1 : -1])


def integers(*shape):
    return TensorInfo(shape, "int32")


PER_CHANNEL = TensorInfo((2, 3), "int8", QuantizationInfo([1, 2], axis=0))


@pytest.mark.parametrize(
    ("op", "infos", "name"),
    [
        (Gather(2), {"indices": integers(1)}, "src"),
        (Gather(), {"indices": floats(1)}, "indices"),
        (Gather(), {"indices": integers(*[1] * 16)}, "indices"),
        (Gather(), {"indices": integers(1), "src": PER_CHANNEL}, "src"),
        (Gather(), {"indices": integers(1), "dst": OutputInfo("float16")}, "dst"),
        (Gather(batch_dims=1), {"indices": integers(2)}, "batch_dims"),
        (Gather(1, batch_dims=-2), {"indices": integers(2)}, "batch_dims"),
        (Gather(1, batch_dims=1), {"indices": integers(3)}, "indices"),
        (GatherElements(), {"indices": integers(2)}, "indices"),
        (GatherElements(), {"indices": integers(2, 4)}, "indices"),
        (GatherNd(), {"indices": integers()}, "indices"),
        (GatherNd(), {"indices": integers(2, 0)}, "indices"),
        (GatherNd(1), {"indices": integers(2, 2)}, "indices"),
        (TopK(4), {}, "src"),
        (TopK(1, axis=2), {}, "src"),
        (TopK(1), {"src": PER_CHANNEL}, "src"),
        (TopK(1), {"indices": OutputInfo("int64")}, "indices"),
    ],
)
def test_bad_infos_are_refused(backend, op, infos, name):
    with pytest.raises(ConfigError, match=f"^{type(op).__name__}: {name} must be"):
        backend.configure(op, **{"src": floats(2, 3)} | infos)
