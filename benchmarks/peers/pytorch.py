"""PyTorch: eager in both memory formats, and oneDNN's fused convolution on packed weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from opslib import ops
from ..case import Case, Entry

Run = Callable[[], torch.Tensor]


def _convolutions(op: Any, src: Any, weights: Any, bias: Any) -> Iterator[Run]:
    geometry = [side[0] for side in op.padding], op.stride, op.dilation, op.groups
    padding, stride, *rest = geometry
    for memory_format in (torch.channels_last, torch.contiguous_format):
        x, w = (tensor.contiguous(memory_format=memory_format) for tensor in (src, weights))
        yield lambda x=x, w=w: functional.conv2d(x, w, bias, stride, padding, *rest).relu_()
    packed = torch.ops.mkldnn._reorder_convolution_weight(weights, *geometry, src.shape)
    fused = torch.ops.mkldnn._convolution_pointwise.default
    yield lambda: fused(src, packed, bias, *geometry, "relu", [], "")


def _activation(function: str, x: Any, out: Any) -> Run:
    operator = {"hard_swish": "hardswish", "logistic": "sigmoid"}.get(function, function)
    if function == "relu":
        return lambda: torch.clamp_min(x, 0, out=out)
    into = getattr(torch.ops.aten, operator).out
    return lambda: into(x, out=out)


def _pooling(op: Any, x: Any) -> Run:
    if op.size is None:
        return lambda: functional.adaptive_avg_pool2d(x, 1)
    window = op.size, op.stride, [side[0] for side in op.padding]
    if op.kind == "max":
        return lambda: functional.max_pool2d(x, *window)
    return lambda: functional.avg_pool2d(x, *window, count_include_pad=not op.exclude_padding)


def _runs(case: Case, tensors: dict[str, Any]) -> Iterator[Run]:
    op: Any = case.op
    x, out = tensors.get("src"), torch.from_numpy(next(iter(case.expected.values()))).clone()
    if x is not None and not x.is_floating_point() and not isinstance(op, ops.Permute):
        return
    match op:
        case ops.Conv2d():
            yield from _convolutions(op, **tensors)
        case ops.FullyConnected():
            yield lambda: functional.linear(x, tensors["weights"], tensors["bias"])
        case ops.MatMul():
            lhs = tensors["lhs"].mT if op.transpose_lhs else tensors["lhs"]
            rhs = tensors["rhs"].mT if op.transpose_rhs else tensors["rhs"]
            yield lambda: torch.matmul(lhs, rhs, out=out)
        case ops.Attention():
            heads = tensors["query"], tensors["key"], tensors["value"]
            options = {"is_causal": op.causal, "enable_gqa": heads[0].shape[1] > heads[1].shape[1]}
            yield lambda: functional.scaled_dot_product_attention(
                *heads, tensors.get("mask"), **options
            )
        case ops.Activation(function):
            yield _activation(function, x, out)
        case ops.Softmax(axis):
            softmax = torch._log_softmax if op.log else torch._softmax
            yield lambda: softmax(x, axis, False, out=out)
        case ops.Pool2d():
            yield _pooling(op, x)
        case ops.Reduce("argmax"):
            yield lambda: x.argmax(op.axes[0])
        case ops.Reduce(kind):
            reduce = torch.amax if kind == "max" else getattr(torch, kind)
            yield lambda: reduce(x, op.axes, out=out)
        case ops.Resize(size):
            yield lambda: functional.interpolate(x, size, mode=op.mode)
        case ops.LayerNorm():
            yield lambda: functional.layer_norm(x, x.shape[-1:], tensors["scale"], tensors["bias"])
        case ops.Permute(order):
            permuted = x.permute(order)
            yield lambda: out.copy_(permuted)


def entries(case: Case, threads: int) -> Iterator[Entry]:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    nhwc = getattr(case.op, "layout", None) == "nhwc"
    tensors = {slot: torch.from_numpy(array).clone() for slot, array in case.inputs.items()}
    if nhwc:
        tensors = {slot: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for slot, x in tensors.items()}
    for run in _runs(case, tensors):
        yield Entry(run, lambda run=run: (run().permute(0, 2, 3, 1) if nhwc else run()).numpy())
