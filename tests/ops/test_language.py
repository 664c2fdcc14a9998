"""The operators of language models: blocks of weights, 16-bit floats, positions and caches."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opslib import Dim, OutOfRangeError, PackError, TensorInfo, cpu, ops, testing
from ..support.helpers import noise


def run(backend, op, **inputs):
    return backend.configure(op, **{slot: TensorInfo.of(x) for slot, x in inputs.items()})(inputs)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("quantizes", [False, True])
def test_the_padding_of_a_partial_block_does_not_count(backend, quantizes, rows):
    weights = np.uint8([[0x99] * 10 + [0xFF] * 6, [0xAA] * 10 + [0xFF] * 6])
    op = ops.BlockFullyConnected(block=16, quantize_src=quantizes)
    ones = {"src": np.ones((rows, 20), "f"), "scales": np.ones((2, 2), "f")}
    assert_allclose(run(backend, op, weights=weights, **ones), [[20, 40]] * rows, rtol=1e-6)


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [32, 128, None])
def test_no_sum_of_extreme_codes_saturates(target, bits, block):
    depth, rows = 8192, Dim("rows", max=9)
    weights = np.repeat(np.uint8([[0], [255]]), depth * bits // 8, axis=1)
    scales = np.ones((2, depth // (block or depth)), "f")
    kernel = cpu.Backend(target=target).configure(
        ops.BlockFullyConnected(bits=bits, block=block, quantize_src=True),
        src=TensorInfo((rows, depth), "float32"),
        weights=TensorInfo.of(weights),
        scales=TensorInfo.of(scales),
    )
    sums = np.array([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]) * 127 * depth
    for signs in np.float32([[1], [-1]]), np.float32([[1], [-1]] * 4):
        result = kernel(src=np.full(depth, 127, "f") * signs, weights=weights, scales=scales)
        assert_allclose(result, signs * sums, rtol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights_come_back_within_a_step(backend, bits):
    real = noise(7, 75)
    weights, scales = run(backend, ops.BlockQuantize(bits=bits), src=real)
    op = ops.BlockGather(bits=bits, width=75)
    back = run(backend, op, weights=weights, scales=scales, indices=np.arange(7))
    assert (abs(back - real) <= np.repeat(abs(scales), 32, axis=1)[:, :75]).all()
    assert abs(back - real).mean() < 0.3 * abs(scales).mean()


def prepared_bytes(pack):
    snapshots = {entry.snapshot for entry in pack.values()}
    return sum(view.nbytes for snapshot in snapshots for view in snapshot.buffers)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("src", [None, "float32"])
def test_16_bit_weights_stay_16_bits(dtype, src):
    inputs = {"src": noise(5, 128).astype(src or dtype), "weights": noise(96, 128).astype(dtype)}
    case = testing.Case(ops.FullyConnected(), inputs)
    kernel = cpu.configure(case.op, **case.infos)
    testing.check_kernel(kernel, case)
    assert prepared_bytes(kernel.prepare(weights=inputs["weights"])) == inputs["weights"].nbytes


def test_bfloat16_rounds_as_pytorch_does(backend):
    # Every bfloat16, with the low bits that lie below, at and above a tie.
    bits = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    floats = bits.view(np.float32)
    ours = run(backend, ops.Cast("bfloat16"), src=floats)
    assert_array_equal(
        run(backend, ops.Cast("float32"), src=ours), torch.from_numpy(floats).bfloat16().float()
    )


def test_bfloat16_tensors_of_pytorch_are_used_in_place(backend):
    x = torch.tensor([[-1.5, 2.25, 3e38]], dtype=torch.bfloat16)
    expected, info = x.relu(), TensorInfo.of(x)
    assert info.dtype == ml_dtypes.bfloat16
    backend.configure(ops.Activation("relu"), src=info).run_op({"src": x, "dst": x})
    assert torch.equal(x, expected)


def test_a_large_position_keeps_its_own_angle(backend):
    angles = np.arange(2050.0)[:, None]
    tables = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
    pair = np.float16([[[[1, 0]]]])
    turned = run(backend, ops.RotaryEmbedding(), src=pair, positions=np.int32([2049]), **tables)
    assert_array_equal(turned.ravel(), np.float16([0.77657, 0.63003]))


def decoder(capacity, dtype):
    net, tokens = ops.GraphBuilder(), Dim("tokens", max=20)
    keys = net.add(ops.UpdateCache(), cache="cache", rows="x", positions="start")
    y = net.add(ops.Attention(causal=True), query="query", key=keys, value=keys, lengths="end")
    infos = dict.fromkeys(("start", "end"), TensorInfo((1,), "int64"))
    infos["x"], infos["query"] = (TensorInfo((1, n, tokens, 16), "float32") for n in (2, 6))
    return net.build(y=y, new=keys), infos | {"cache": TensorInfo((1, 2, capacity, 16), dtype)}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_decoding_in_place_gives_what_one_pass_does(backend, dtype):
    graph, infos = decoder(700, dtype)
    kernel, cache = backend.configure(graph, **infos), np.full((1, 2, 700, 16), np.nan, dtype)
    x, query, results = noise(1, 2, 604, 16), noise(1, 6, 604, 16), []
    bounds = [*range(0, 601, 20), 601, 602, 603, 604]
    for start, end in pairwise(bounds):
        given = {
            "x": x[:, :, start:end],
            "query": query[:, :, start:end],
            "cache": cache,
            "new": cache,
        }
        results.append(kernel(given, start=np.array([start]), end=np.array([end]))[0])
    stored = x.astype(dtype)
    whole = testing.Case(
        ops.Attention(causal=True), {"query": query, "key": stored, "value": stored}
    )
    testing.check_outputs(whole, np.concatenate(results, axis=2))
    assert np.isnan(cache[:, :, 604:]).all()


@pytest.mark.parametrize("start", [-1, 7, 8, 2**62])
def test_rows_that_do_not_fit_are_refused(backend, start):
    cache = np.zeros((1, 2, 8, 4), "f")
    inputs = {"cache": cache, "rows": noise(1, 2, 2, 4), "positions": np.array([start])}
    with pytest.raises(OutOfRangeError, match="do not fit"):
        run(backend, ops.UpdateCache(), **inputs, dst=cache)
    assert not cache.any()


def test_a_cache_is_in_place_only_while_it_does_not_grow():
    old, count = Dim("old", max=9), Dim("count", max=9)
    infos = {
        "cache": TensorInfo((1, 2, old, 1), "float32"),
        "rows": TensorInfo((1, 2, count, 1), "float32"),
    }
    kernel = cpu.configure(
        ops.UpdateCache(length=count), **infos, positions=TensorInfo((1,), "int64")
    )
    memory, start = np.zeros(8, "f"), np.array([0])
    cache, longer = memory[:6].reshape(1, 2, 3, 1), memory.reshape(1, 2, 4, 1)
    kernel.run_op(
        {"cache": cache, "rows": np.ones((1, 2, 1, 1), "f"), "positions": start, "dst": cache}
    )
    with pytest.raises(PackError, match="partly overlaps"):
        kernel.run_op({"cache": cache, "rows": longer + 5, "positions": start, "dst": longer})
    assert memory.tolist() == [1, 0, 0, 1, 0, 0, 0, 0]
