"""The cases of each suite."""

from collections.abc import Callable, Iterable, Iterator

from opslib import TensorInfo, ops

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
}
