"""Recurrent layers, loops, scatters and the like, against known values and PyTorch."""

import numpy as np
import pytest
import torch

from opslib import Dim, OutOfRangeError, TensorInfo, cpu, ops, testing
from ..support.helpers import noise


def results(backend, op, **inputs):
    return backend.configure(op, **{slot: TensorInfo.of(x) for slot, x in inputs.items()})(inputs)


@pytest.mark.parametrize(("is_linear", "expected"), [(True, 0.23106), (False, 0.38080)])
def test_a_gru_heeds_linear_before_reset(backend, is_linear, expected):
    zeros = np.zeros((3, 1), np.float32)
    inputs = {"src": zeros[:1, None], "weights": zeros, "recurrent": zeros}
    dst, _ = results(
        backend,
        ops.Gru(linear_before_reset=is_linear),
        **inputs,
        recurrent_bias=np.float32([0, 0, 1]),
    )
    assert dst.item() == pytest.approx(expected, abs=1e-5)


def test_a_scatter_adds_every_update_of_a_repeated_index(backend):
    inputs = {"src": np.ones(3, np.float32), "updates": np.float32([10, 20])}
    for op, indices in (ops.ScatterElements, [1, 1]), (ops.ScatterNd, [[1], [1]]):
        assert results(
            backend, op(reduction="add"), indices=np.int64(indices), **inputs
        ).tolist() == [1, 31, 1]


def test_a_reshape_keeps_no_size_of_an_earlier_call(backend):
    rows, columns, net = Dim("rows", max=9), Dim("columns", max=9), ops.GraphBuilder()
    flat = net.add(ops.Activation("neg"), src=net.add(ops.Reshape(-1), src="x"))
    graph = net.build(y=net.add(ops.Reshape((rows, columns)), src=flat))
    kernel = backend.configure(graph, x=TensorInfo((rows, columns), "float32"))
    for shape in (2, 6), (6, 2), (3, 4), (9, 1):
        np.testing.assert_array_equal(kernel(x=noise(*shape)), -noise(*shape), strict=True)


@pytest.mark.parametrize("name", ["Rnn", "Gru", "Lstm"])
def test_both_directions_and_lengths_agree_with_pytorch(backend, name):
    torch.manual_seed(0)
    layer = getattr(torch.nn, name.upper())(5, 9, bidirectional=True)
    x, lengths = noise(6, 3, 5), np.int64([6, 1, 4])
    packed, _ = layer(
        torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False)
    )

    def both(part):
        return np.concatenate(
            [getattr(layer, f"{part}_l0{end}").detach() for end in ("", "_reverse")]
        )

    biases = {"bias": both("bias_ih") + both("bias_hh")}
    biases = (
        {"bias": both("bias_ih"), "recurrent_bias": both("bias_hh")} if name == "Gru" else biases
    )
    inputs = {"src": x, "weights": both("weight_ih"), "recurrent": both("weight_hh"), **biases}
    dst, *_ = results(backend, getattr(ops, name)(direction="both"), lengths=lengths, **inputs)
    np.testing.assert_allclose(
        dst, torch.nn.utils.rnn.pad_packed_sequence(packed)[0].detach(), atol=1e-5
    )


def test_a_loop_past_its_bound_is_an_error(backend):
    body = ops.GraphBuilder()
    total = body.add(ops.Binary("add"), lhs="n", rhs="step")
    again = body.add(
        ops.Binary("and"), lhs="goes_on", rhs=body.add(ops.Compare("less"), lhs=total, rhs="stop")
    )
    op = ops.Loop(
        body.build(m=total, again=again),
        50,
        carried={"n": "m", "goes_on": "again"},
        condition="goes_on",
    )
    inputs = {"n": np.array(0), "stop": np.array(100), "goes_on": np.array(True)}
    assert [x.item() for x in results(backend, op, step=np.array(2), **inputs)] == [100, False, 50]
    with pytest.raises(OutOfRangeError, match="after 50 turns"):
        results(backend, op, step=np.array(0), **inputs)


@pytest.mark.parametrize("size", [(5, 4), (23, 31)])
@pytest.mark.parametrize(
    ("mode", "antialias"), [("cubic", False), ("cubic", True), ("bilinear", True)]
)
def test_filters_agree_with_pytorch(size, mode, antialias):
    x, settings = (
        noise(1, 2, 13, 17),
        {"exclude_outside": True, "cubic_coefficient": -0.5} if antialias else {},
    )
    theirs = torch.nn.functional.interpolate(
        torch.tensor(x), size, mode=mode.replace("cubic", "bicubic"), antialias=antialias
    )
    ours = results(
        cpu, ops.Resize(size, mode=mode, antialias=antialias, layout="nchw", **settings), src=x
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_an_area_has_the_mean_of_what_it_covers():
    x = np.float32([3, 6, 12]).reshape(1, 1, 3, 1)
    assert results(cpu, ops.Resize((1, 2), mode="area"), src=x).ravel() == pytest.approx([4, 10])


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_is_sampled_as_by_pytorch(mode, padding):
    x, grid = noise(2, 3, 5, 6), noise(2, 7, 4, 2)
    theirs = torch.nn.functional.grid_sample(
        torch.tensor(x), torch.tensor(grid), mode.replace("cubic", "bicubic"), padding, False
    )
    ours = results(cpu, ops.GridSample(mode, padding=padding, layout="nchw"), src=x, grid=grid)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_prior_boxes_are_in_caffes_order():
    op = ops.PriorBoxes(
        1, 100, min_sizes=20, max_sizes=80, aspect_ratios=4, variances=(0.1, 0.1, 0.2, 0.2)
    )
    boxes, variances = results(cpu, op).reshape(2, -1, 4)
    np.testing.assert_allclose(
        boxes[:, 2:] - boxes[:, :2], [[0.2, 0.2], [0.4, 0.4], [0.4, 0.1], [0.1, 0.4]], atol=1e-6
    )
    np.testing.assert_allclose(variances, [[0.1, 0.1, 0.2, 0.2]] * 4)


@pytest.mark.parametrize(
    ("distribution", "mean", "deviation"), [("uniform", 0.5, 12**-0.5), ("normal", 0, 1)]
)
def test_draws_have_their_distribution_and_follow_the_seed(distribution, mean, deviation):
    first, second = (
        results(cpu, ops.Random(distribution, 10**5), seed=np.array(n)) for n in (0, 1)
    )
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.01)
    assert (
        abs(np.corrcoef([first[1:], first[:-1], second[1:], second[:-1]]) - np.eye(4)).max() < 0.02
    )


@pytest.mark.parametrize("flips", [(False, False), (True, True)])
def test_every_size_of_a_product_may_vary(backend, flips):
    m, k, n = Dim("m", max=40), Dim("k", min=0, max=200), Dim("n", max=110)
    shapes = [
        (2, *shape[:: -1 if flip else 1])
        for shape, flip in zip(((m, k), (k, n)), flips, strict=True)
    ]
    op, infos = (
        ops.MatMul(flips[0], transpose_rhs=flips[1]),
        {s: TensorInfo(x, "float32") for s, x in zip(("lhs", "rhs"), shapes, strict=True)},
    )
    sample = testing.Case(op, {"lhs": noise(2, 9, 9), "rhs": noise(2, 9, 9, seed=1)})
    kernel = backend.configure(op, **infos)
    testing.check_varying_kernel(kernel, testing.VaryingCase(op, dict(kernel.infos), sample))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_uniform_number_is_never_rounded_up_to_one(dtype, backend):
    op = ops.Random("uniform", (20000,), dtype=dtype)
    draws = backend.configure(op, seed=TensorInfo((), "int64"))(seed=np.array(1))
    assert 0.99 < float(draws.max()) < 1
