"""Attention's edge cases, and its heads at other strides."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import TensorInfo, cpu, ops, reference, testing
from ..support.helpers import noise, run

# One query and many take different kernels.
each_kernel = pytest.mark.parametrize("queries", [1, 37])


@each_kernel
def test_a_fully_masked_row_gives_zeros(backend, queries):
    query, key = np.zeros((2, 1, queries, 1), np.float32), np.zeros((2, 1, 2, 1), np.float32)
    value = np.float32([1, 3, 1, 3]).reshape(key.shape)
    mask = np.array([False, False, True, False]).reshape(2, 1, 1, 2)
    y = run(backend, ops.Attention(), query=query, key=key, value=value, mask=mask)
    assert_array_equal(y[:, 0, :, 0].T, [[0, 1]] * queries)


@each_kernel
def test_keys_beyond_the_lengths_are_never_read(backend, queries):
    query, key, value = noise(1, 4, queries, 9), noise(1, 2, 150, 9, seed=1), noise(1, 2, 150, 7)
    op = ops.Attention(causal=True)
    expected = reference.run(
        op, {"query": query, "key": key[:, :, :101], "value": value[:, :, :101]}
    )
    key[:, :, 101:] = value[:, :, 101:] = np.nan
    y = run(backend, op, query=query, key=key, value=value, lengths=np.array([101]))
    assert_allclose(y, expected["dst"], atol=2e-6)


@each_kernel
@pytest.mark.parametrize("hidden", [False, -np.inf, -1e30])
def test_a_masked_key_may_be_nan(backend, queries, hidden):
    key, value = np.float32([[[[np.nan], [1]]]]), np.float32([[[[5], [3]]]])
    mask = np.array([False, True]) if hidden is False else np.float32([hidden, 0])
    y = run(
        backend, ops.Attention(), query=noise(1, 1, queries, 1), key=key, value=value, mask=mask
    )
    assert (y == 3).all()


@each_kernel
def test_scores_that_rise_far_beyond_exps_range(backend, queries):
    key = np.linspace(-3e4, 3e4, 301, dtype=np.float32).reshape(1, 1, -1, 1)
    query = np.resize(np.float32([1, -1]), (1, 1, queries, 1))
    assert_array_equal(run(backend, ops.Attention(), query=query, key=key, value=key), 3e4 * query)


@each_kernel
def test_the_lowest_float_as_a_mask_leaves_the_mean(backend, queries):
    query, key = noise(1, 1, queries, 8), noise(1, 1, 200, 8, seed=1)
    mask = np.full(200, np.finfo(np.float32).min)
    y = run(backend, ops.Attention(), query=query, key=key, value=key, mask=mask)
    assert_allclose(y, np.broadcast_to(key.mean(2), y.shape), atol=1e-6)


@pytest.mark.parametrize(
    "op", [ops.Attention(), ops.Attention(causal=True, window=130), ops.Attention(window=(3, 99))]
)
@pytest.mark.parametrize("queries", [2, 290])
def test_many_blocks_of_grouped_heads(backend, op, queries):
    inputs = {
        "query": noise(1, 4, queries, 20),
        "key": noise(1, 2, 333, 20, seed=1),
        "value": noise(1, 2, 333, 27, seed=2),
        "mask": noise(4, queries, 333, seed=3),
    }
    case = testing.Case(op, inputs)
    testing.check_kernel(backend.configure(op, **case.infos), case)


@pytest.mark.parametrize("order", [(*x, 3) for x in permutations(range(3))][1:])
def test_permutes_of_heads_cost_no_copy(backend, order):
    nodes = [ops.Node(ops.Permute(order), src=name, dst=f"{name} heads") for name in "qkv"]
    nodes.append(
        ops.Node(ops.Attention(), query="q heads", key="k heads", value="v heads", dst="a")
    )
    nodes.append(ops.Node(ops.Permute(order), src="a", dst="y"))
    inputs = {name: noise(2, 9, 3, 5, seed=n) for n, name in enumerate("qkv")}
    # An input of the output's size might be overwritten in place, and would keep its copy.
    nodes.append(ops.Node(ops.Reduce("sum", axes=3), src="y", dst="z"))
    case = testing.Case(ops.Graph(nodes), inputs)
    kernel = backend.configure(case.op, **case.infos)
    assert len(kernel._schedules.whole.positions) == 2
    testing.check_kernel(kernel, case)


def test_one_permuted_tensor_as_every_input_and_in_place(backend):
    swap = ops.Permute((0, 2, 1, 3))
    nodes = [
        ops.Node(swap, src="x", dst="h"),
        ops.Node(ops.Attention(), query="h", key="h", value="h", dst="a"),
        ops.Node(swap, src="a", dst="y"),
    ]
    case = testing.Case(ops.Graph(nodes), {"x": noise(2, 150, 3, 8)})
    kernel = backend.configure(case.op, **case.infos)
    assert kernel.in_place == (("x", "y"),)
    testing.check_kernel(kernel, case)


def test_no_memory_grows_with_the_scores_and_lengths_share_code():
    def configured(length):
        infos = dict.fromkeys(("query", "key", "value"), TensorInfo((1, 1, length, 64), "float32"))
        return cpu.Backend(threads=1).configure(ops.Attention(), **infos)

    short, long = configured(512), configured(2**20)
    assert short.workspace_size == long.workspace_size
    assert short._executable.functions == long._executable.functions


def test_an_input_that_is_read_later_survives_running_in_place(backend):
    nodes = [
        ops.Node(ops.Attention(), query="x", key="x", value="x", dst="a"),
        ops.Node(ops.Permute((0, 2, 1, 3)), src="a", dst="y"),
    ]
    case = testing.Case(ops.Graph(nodes), {"x": noise(1, 3, 150, 8)})
    kernel = backend.configure(case.op, **case.infos)
    assert kernel.in_place == (("x", "y"),)
    testing.check_kernel(kernel, case)
