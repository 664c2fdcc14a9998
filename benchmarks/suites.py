"""The cases of each suite."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops
from . import memory_bound, models, proposals
from .case import Case, ModelCase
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


def quantized(case: Case, dtype: str) -> Case:
    """As a TFLite model has it: int8 weights per channel, or uint8 ones with a zero point."""
    src, weights, bias = (case.infos[slot].shape for slot in ("src", "weights", "bias"))
    lowest, per_channel = np.iinfo(dtype).min, np.linspace(0.005, 0.01, weights[0])
    of_weights = QuantizationInfo(*((per_channel, 0, 0) if dtype == "int8" else (0.0075, 131)))
    infos = {
        "src": TensorInfo(src, dtype, QuantizationInfo(0.05, lowest + 125)),
        "weights": TensorInfo(weights, dtype, of_weights),
        "bias": TensorInfo(bias, "int32"),
        "dst": OutputInfo(dtype, QuantizationInfo(0.03 * np.sqrt(np.prod(weights[1:])), lowest)),
    }
    op = replace(case.op, padding="same") if isinstance(case.op, ops.Conv2d) else case.op
    return replace(case, op=op, infos=infos)


def quantized_layers(dtype: str, *, depthwise: bool) -> Iterator[Case]:
    return (quantized(convolution(x), dtype) for x in NETWORK_LAYERS if (x.groups > 1) == depthwise)


def quantized_products() -> Iterator[Case]:
    for dtype in ("int8", "uint8"):
        for case in matrix_products():
            if case.constants:
                yield replace(quantized(case, dtype), name=f"{case.name} {dtype}")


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
    for sizes in ((12, 128, 32, 128), (12, 128, 128, 32), (1, 1024, 1024, 1024)):
        yield matmul(*sizes)


def matmul(batch: int, rows: int, depth: int, columns: int) -> Case:
    return Case(
        f"matmul {batch} of {rows}x{depth}x{columns}",
        ops.MatMul(),
        {"lhs": floats(batch, rows, depth), "rhs": floats(batch, depth, columns)},
        flops=2 * batch * rows * depth * columns,
    )


def thin_products() -> Iterator[Case]:
    """Few rows or few columns, with both sides given anew on each call."""
    for sizes in (
        (1, 1, 1024, 1024),
        (12, 1, 64, 512),
        (12, 1, 512, 64),
        (1, 4, 2048, 2048),
        (1, 16, 768, 768),
        (1, 2048, 2048, 1),
        (1, 2048, 512, 4),
        (1, 32, 8192, 32),
    ):
        yield matmul(*sizes)


def odd_convolutions() -> Iterator[Case]:
    yield from map(convolution, (*ODD_LAYERS, Layer(32, 384, 384, 13, 1, 384)))
    for layer, dilation in ((Layer(33, 320, 256, 3), 12), (Layer(65, 256, 256, 3, 1, 256), 6)):
        case = convolution(layer)
        op = ops.Conv2d(padding=dilation, dilation=dilation, groups=layer.groups, activation="relu")
        yield replace(case, name=f"{case.name}, {dilation} apart", op=op)


def attentions() -> Iterator[Case]:
    for name, heads, key_heads, queries, keys, size, form in (
        ("minilm", 12, 12, 128, 128, 32, ""),
        ("short", 12, 12, 20, 20, 64, ""),
        ("t5", 8, 8, 128, 128, 64, "biased"),
        ("whisper", 6, 6, 1500, 1500, 64, ""),
        ("prefill", 9, 3, 512, 512, 64, "causal"),
        ("wide heads", 8, 2, 256, 256, 128, "causal"),
        ("decode", 12, 12, 1, 512, 64, ""),
        ("grouped decode", 9, 3, 1, 2048, 64, ""),
    ):
        infos = {"query": floats(1, heads, queries, size)}
        infos |= dict.fromkeys(("key", "value"), floats(1, key_heads, keys, size))
        infos |= {"mask": floats(1, heads, queries, keys)} if form == "biased" else {}
        flops = (2 if form == "causal" else 4) * heads * queries * keys * size
        op = ops.Attention(causal=form == "causal")
        yield Case(f"{name}, {heads}x{queries}x{keys}x{size}", op, dict(infos), flops=flops)


SUITES: dict[str, Callable[[], Iterable[Case | ModelCase]]] = {
    "models": models.cases,
    "resnet50": models.resnet50,
    "conv": lambda: map(convolution, NETWORK_LAYERS),
    "conv-odd": odd_convolutions,
    "matmul": matrix_products,
    "matmul-thin": thin_products,
    "attention": attentions,
    "conv-int8": lambda: quantized_layers("int8", depthwise=False),
    "conv-uint8": lambda: quantized_layers("uint8", depthwise=False),
    "depthwise-int8": lambda: quantized_layers("int8", depthwise=True),
    "depthwise-uint8": lambda: quantized_layers("uint8", depthwise=True),
    "matmul-8-bit": quantized_products,
    "activation": memory_bound.activations,
    "softmax": memory_bound.softmaxes,
    "pool": memory_bound.poolings,
    "reduce": memory_bound.reductions,
    "permute": memory_bound.permutations,
    "quantize": memory_bound.quantizations,
    "resize": memory_bound.resizings,
    "layer-norm": memory_bound.normalizations,
    "proposals": proposals.cases,
}
