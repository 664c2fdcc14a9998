"""The cases of each suite."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops

from . import memory_bound, proposals
from .case import Case
from .networks import NETWORK_LAYERS, ODD_LAYERS, Layer


def floats(*shape: int) -> TensorInfo:
    return TensorInfo(shape, "float32")


def convolution(layer: Layer) -> Case:
    size, channels, filters, window, stride, groups = layer
    weights = floats(filters, window, window, channels // groups)
    return Case(
        str(layer) if groups in (1, channels) else f"{layer._replace(groups=1)} in {groups} groups",
        ops.Conv2d(stride, padding=window // 2, groups=groups, activation="relu"),
        {"src": floats(1, size, size, channels), "weights": weights, "bias": floats(filters)},
        constants=("weights", "bias"),
        flops=2 * weights.size * ((size - 1) // stride + 1) ** 2,
    )


def int8_convolution(layer: Layer) -> Case:
    """As a TFLite model has it: per-channel weights, and "same" padding."""
    case = convolution(layer)
    src, weights, bias = (case.infos[slot].shape for slot in ("src", "weights", "bias"))
    scales = np.linspace(0.005, 0.01, layer.filters)
    infos = {
        "src": TensorInfo(src, "int8", QuantizationInfo(0.05, -3)),
        "weights": TensorInfo(weights, "int8", QuantizationInfo(scales, axis=0)),
        "bias": TensorInfo(bias, "int32"),
        "dst": OutputInfo("int8", QuantizationInfo(0.03 * np.sqrt(np.prod(weights[1:])), -128)),
    }
    return replace(case, op=replace(case.op, padding="same"), infos=infos)


def matrix_products() -> Iterator[Case]:
    for rows, depth, outputs in (
        (1, 2048, 1000),
        (128, 384, 1536),
        (128, 1536, 384),
        (512, 512, 512),
    ):
        infos = floats(rows, depth), floats(outputs, depth), floats(outputs)
        yield Case(
            f"fully connected {rows}x{depth} to {outputs}",
            ops.FullyConnected(),
            dict(zip(("src", "weights", "bias"), infos, strict=True)),
            constants=("weights", "bias"),
            flops=2 * rows * depth * outputs,
        )
    for batch, rows, depth, columns in (
        (12, 128, 32, 128),
        (12, 128, 128, 32),
        (1, 1024, 1024, 1024),
    ):
        yield Case(
            f"matmul {batch} of {rows}x{depth}x{columns}",
            ops.MatMul(),
            {"lhs": floats(batch, rows, depth), "rhs": floats(batch, depth, columns)},
            flops=2 * batch * rows * depth * columns,
        )


SUITES: dict[str, Callable[[], Iterable[Case]]] = {
    "conv": lambda: map(convolution, NETWORK_LAYERS),
    "conv-odd": lambda: map(convolution, ODD_LAYERS),
    "matmul": matrix_products,
    "conv-int8": lambda: (int8_convolution(x) for x in NETWORK_LAYERS if x.groups == 1),
    "depthwise-int8": lambda: (int8_convolution(x) for x in NETWORK_LAYERS if x.groups > 1),
    "activation": memory_bound.activations,
    "softmax": memory_bound.softmaxes,
    "pool": memory_bound.poolings,
    "reduce": memory_bound.reductions,
    "permute": memory_bound.permutations,
    "quantize": memory_bound.quantizations,
    "proposals": proposals.cases,
}
