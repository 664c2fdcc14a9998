"""Operators as PyTorch runs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from opslib import ops

Peers = dict[str, Callable[[], Any]]


def in_pytorch(
    op: Any, src: Any, weights: Any = None, bias: Any = None, scale: Any = None
) -> Callable[[], Any]:
    """Channels-last where it applies, which is the same memory as ours."""
    spatial = isinstance(op, ops.Conv2d | ops.Pool2d | ops.Resize)
    x = src.permute(0, 3, 1, 2) if spatial else src
    padding = [side[0] for side in op.padding] if hasattr(op, "padding") else None
    match op:
        case ops.Conv2d():
            w = weights.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
            return lambda: functional.conv2d(x, w, bias, op.stride, padding, 1, op.groups).relu_()
        case ops.FullyConnected():
            return lambda: functional.linear(x, weights, bias)
        case ops.Pool2d(size=None):
            return lambda: functional.adaptive_avg_pool2d(x, 1)
        case ops.Pool2d("max"):
            return lambda: functional.max_pool2d(x, op.size, op.stride, padding)
        case ops.Pool2d():
            return lambda: functional.avg_pool2d(x, op.size, op.stride, padding, False, False)
        case ops.Activation(function):
            name = {"hard_swish": "hardswish", "logistic": "sigmoid"}.get(function, function)
            return lambda: getattr(functional, name)(x)
        case ops.Resize(size):
            return lambda: functional.interpolate(x, size, mode=op.mode)
        case ops.LayerNorm():
            return lambda: functional.layer_norm(x, x.shape[-1:], scale, bias)
        case ops.Softmax(axis):
            return lambda: x.softmax(axis)
        case ops.Reduce("argmax"):
            return lambda: x.argmax(op.axes[0])
        case ops.Reduce(kind):
            return lambda: getattr(torch, "amax" if kind == "max" else kind)(x, op.axes)
    return lambda: x.permute(op.order).contiguous()


def fused_in_cudnn(op: ops.Conv2d, src: Any, weights: Any, bias: Any) -> Callable[[], Any]:
    x, w = (tensor.permute(0, 3, 1, 2) for tensor in (src, weights))
    geometry = op.stride, [side[0] for side in op.padding], (1, 1), op.groups
    return lambda: torch.cudnn_convolution_relu(x, w, bias, *geometry)


def peers_of(op: Any, tensors: dict[str, Any]) -> Peers:
    if isinstance(op, ops.Attention):
        fused = functional.scaled_dot_product_attention
        is_causal = op.causal and tensors["query"].shape[2] > 1
        return {"eager": lambda: fused(*tensors.values(), is_causal=is_causal, enable_gqa=True)}
    peers = {"eager": in_pytorch(op, **tensors)}
    return peers | {"cuDNN": fused_in_cudnn(op, **tensors)} if isinstance(op, ops.Conv2d) else peers


def as_cuda_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    # The first calls compile and tune, which a capture may not.
    for _ in range(3):
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    # The graph reads the tensors that `run` holds.
    return lambda alive=run: graph.replay()


def in_every_mode(run: Callable[[], Any]) -> Peers:
    """Capturing Inductor's code by hand also spares it the guards and copies of its own graphs."""
    torch.compiler.reset()
    return {
        "eager": run,
        "graph": as_cuda_graph(run),
        "compiled": as_cuda_graph(torch.compile(run)),
    }
