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


def _runs(case: Case, tensors: dict[str, Any]) -> Iterator[Run]:
    match case.op:
        case ops.Conv2d():
            yield from _convolutions(case.op, **tensors)
        case ops.FullyConnected():
            yield lambda: functional.linear(tensors["src"], tensors["weights"], tensors["bias"])
        case ops.MatMul():
            out = tensors["lhs"] @ tensors["rhs"]
            yield lambda: torch.matmul(tensors["lhs"], tensors["rhs"], out=out)


def entries(case: Case, threads: int) -> Iterator[Entry]:
    if case.constants and case.inputs["src"].dtype.kind != "f":
        return
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    nhwc = getattr(case.op, "layout", None) == "nhwc"
    tensors = {slot: torch.from_numpy(array).clone() for slot, array in case.inputs.items()}
    if nhwc:
        tensors = {slot: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for slot, x in tensors.items()}
    for run in _runs(case, tensors):
        yield Entry(run, lambda run=run: (run().permute(0, 2, 3, 1) if nhwc else run()).numpy())
