"""A residual sum and the layer norm after it, on tensors larger than the L2 cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opslib import TensorInfo, ops
from .pytorch import Peers
from .race import GpuCase


def _case(name: str, width: int, keeps_sum: bool) -> GpuCase:
    net = ops.GraphBuilder()
    total = net.add(ops.Binary("add"), lhs="x", rhs="skip")
    y = net.add(ops.LayerNorm(), src=total, scale="scale", bias="bias")
    graph = net.build(y=y, total=total) if keeps_sum else net.build(y=y)
    weights = np.random.default_rng(0).standard_normal((2, width)).astype(np.float16)
    scale, bias = torch.tensor(weights, device="cuda")

    def both(x: Any, skip: Any) -> tuple[Any, ...]:
        y = functional.layer_norm(total := x + skip, (width,), scale, bias)
        return (y, total) if keeps_sum else (y,)

    def peers(**tensors: Any) -> Peers:
        compiled = torch.compile(both, dynamic=False)
        return {"eager": lambda: both(**tensors)[0], "compiled": lambda: compiled(**tensors)[0]}

    rows, row = TensorInfo((2**26 // width, width), "float16"), TensorInfo((width,), "float16")
    given = {"scale": weights[0], "bias": weights[1]}
    infos = {"x": rows, "skip": rows, "scale": row, "bias": row}
    return GpuCase(name, graph, {**infos}, tuple(given), given=given, peers=peers)


def residual_norms() -> Iterator[tuple[str, Callable[[], GpuCase]]]:
    for width in (768, 4096):
        for keeps_sum in (False, True):
            name = f"sum and norm of {width}" + ", sum kept" * keeps_sum
            yield name, partial(_case, name, width, keeps_sum)
