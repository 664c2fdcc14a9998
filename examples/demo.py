"""Configures a small pipeline once, runs it over many packs, and checks every result."""

import time

import numpy as np

from opslib import TensorInfo, TensorPack, cpu, ops, reference

FRAMES, PASSES = 32, 20

rng = np.random.default_rng(0)
weights = rng.standard_normal((32, 3, 3, 16), np.float32) / 12
bias = rng.standard_normal(32, np.float32)

# Configure: from metadata alone.
conv = cpu.configure(
    ops.Conv2d(padding="same"),
    src=TensorInfo((1, 64, 64, 16), "float32"),
    weights=TensorInfo.of(weights),
    bias=TensorInfo.of(bias),
)
swish = cpu.configure(ops.Activation("hard_swish"), src=conv.infos["dst"])
pool = cpu.configure(ops.Pool2d("max", size=2), src=swish.infos["dst"])
print(conv, swish, pool, sep="\n")

# All memory is the caller's: packed weights, frames, results, and one buffer in between.
constants = conv.prepare(weights=weights, bias=bias)
frames = rng.standard_normal((FRAMES, *conv.infos["src"].shape), np.float32)
results = np.empty((FRAMES, *pool.infos["dst"].shape), np.float32)
features = np.empty(conv.infos["dst"].shape, np.float32)
in_place = TensorPack(src=features, dst=features)
packs = [
    (TensorPack(src=frame, dst=features), TensorPack(src=features, dst=result))
    for frame, result in zip(frames, results, strict=True)
]

start = time.perf_counter()
for first, last in packs * PASSES:
    conv.run_op(constants, first)
    swish.run_op(in_place)
    pool.run_op(last)
rate = FRAMES * PASSES / (time.perf_counter() - start)

expected = reference.run(conv.op, {"src": frames[:, 0], "weights": weights, "bias": bias})["dst"]
for kernel in (swish, pool):
    expected = reference.run(kernel.op, {"src": expected})["dst"]
np.testing.assert_allclose(results[:, 0], expected, rtol=1e-5, atol=1e-5)

error, flops = np.abs(results[:, 0] - expected).max(), 2 * features.size * weights[0].size
print(f"\nAll {FRAMES} frames match the reference, within {error:.1e}.")
print(f"{rate:,.0f} frames a second, or {rate * flops / 1e9:.0f} GFLOP/s, on {cpu.Backend()}.")
