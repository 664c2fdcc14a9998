"""PyTorch's tensors in a pack, and a PyTorch network on opslib's kernels."""

import torch
from torch import nn

import opslib.interop.torch  # noqa: F401  An installed opslib needs no import.
from opslib import TensorInfo, TensorPack, cpu, ops

x = torch.tensor([-1.0, 2.0])
cpu.configure(ops.Activation("relu"), src=TensorInfo.of(x)).run_op(TensorPack(src=x, dst=x))
assert x.tolist() == [0, 2]

layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 10)
model = nn.Sequential(*layers).eval()
compiled = torch.compile(model, backend="opslib")
with torch.no_grad():
    for batch in (1, 4):
        images = torch.randn(batch, 3, 8, 8)
        torch.testing.assert_close(compiled(images), model(images))
        print(f"batch {batch} matches eager mode")
