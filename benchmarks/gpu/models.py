"""ResNet-50 and MobileNetV2 with random weights, and batch norm already folded for both sides."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from opslib import TensorInfo, ops
from ..case import Array
from ..networks import MOBILENET_STAGES
from .pytorch import Peers, in_every_mode
from .race import GpuCase


class _Network:
    def __init__(self) -> None:
        self.graph, self.rng = ops.GraphBuilder(), np.random.default_rng(0)
        self.weights: dict[str, Array] = {}
        self.channels = {"src": 3}

    def _constants(self, filters: int, *shape: int) -> dict[str, str]:
        names = {slot: f"{slot}{len(self.weights)}" for slot in ("weights", "bias")}
        values = self.rng.standard_normal((filters, *shape)) / np.sqrt(np.prod(shape))
        self.weights[names["weights"]] = values
        self.weights[names["bias"]] = self.rng.standard_normal(filters) / 10
        return names

    def conv(self, x: str, filters: int, window: int = 1, stride: int = 1, **settings: Any) -> str:
        op = ops.Conv2d(stride, padding=window // 2, **settings)
        constants = self._constants(filters, window, window, self.channels[x] // op.groups)
        self.channels[y := self.graph.add(op, src=x, **constants)] = filters
        return y

    def keeping_channels(self, op: ops.Operator, **inputs: str) -> str:
        self.channels[y := self.graph.add(op, **inputs)] = self.channels[
            next(iter(inputs.values()))
        ]
        return y

    def classifier(self, x: str) -> ops.Graph:
        pooled, constants = (
            self.graph.add(ops.Pool2d("avg"), src=x),
            self._constants(1000, self.channels[x]),
        )
        return self.graph.build(dst=self.graph.add(ops.FullyConnected(), src=pooled, **constants))


def resnet50(net: _Network) -> ops.Graph:
    x = net.conv("src", 64, 7, 2, activation="relu")
    x = net.keeping_channels(ops.Pool2d("max", size=3, stride=2, padding=1), src=x)
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block, stride in enumerate([first_stride] + [1] * (blocks - 1)):
            shortcut = x if block else net.conv(x, 4 * width, 1, stride)
            y = net.conv(net.conv(x, width, activation="relu"), width, 3, stride, activation="relu")
            join = ops.Binary("add", activation="relu")
            x = net.keeping_channels(join, lhs=net.conv(y, 4 * width), rhs=shortcut)
    return net.classifier(x)


def mobilenet_v2(net: _Network) -> ops.Graph:
    x = net.conv("src", 32, 3, 2, activation="relu6")
    for filters, blocks, first_stride in MOBILENET_STAGES:
        for block, stride in enumerate([first_stride] + [1] * (blocks - 1)):
            y = x if filters == 16 else net.conv(x, 6 * net.channels[x], activation="relu6")
            y = net.conv(y, net.channels[y], 3, stride, groups=net.channels[y], activation="relu6")
            y = net.conv(y, filters)
            x = net.keeping_channels(ops.Binary("add"), lhs=y, rhs=x) if block else y
    return net.classifier(net.conv(x, 1280, activation="relu6"))


def _case(name: str, build: Callable[[_Network], ops.Graph], dtype: str, batch: int) -> GpuCase:
    graph = build(net := _Network())
    given = {slot: values.astype(dtype) for slot, values in net.weights.items()}
    infos = {"src": TensorInfo((batch, 224, 224, 3), dtype)}
    infos |= {slot: TensorInfo.of(array) for slot, array in given.items()}

    def peers(src: Any) -> Peers:
        tensors = {slot: torch.from_numpy(x).cuda() for slot, x in given.items()}
        return in_every_mode(in_eager_mode(graph, tensors | {"src": src}))

    return GpuCase(name, graph, infos, tuple(given), given=given, peers=peers)


def models(dtype: str) -> Iterator[tuple[str, Callable[[], GpuCase]]]:
    for build, batch in product((resnet50, mobilenet_v2), (1, 32)):
        name = f"{build.__name__} {dtype}, batch {batch}"
        yield name, partial(_case, name, build, dtype, batch)


def _layer(op: Any) -> Callable[..., Any]:
    padding = [side[0] for side in getattr(op, "padding", ())]
    match op:
        case ops.Conv2d(stride, groups=groups):
            return lambda x, w, b: functional.conv2d(x, w, b, stride, padding, 1, groups)
        case ops.Pool2d("max", size=size, stride=stride):
            return lambda x: functional.max_pool2d(x, size, stride, padding)
        case ops.Pool2d():
            return lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1)
        case ops.Binary():
            return lambda x, shortcut: x.add_(shortcut)
    return functional.linear


def in_eager_mode(graph: ops.Graph, tensors: dict[str, Any]) -> Callable[[], Any]:
    """The same layers, channels-last, with sums and activations in place."""
    given = {name: x.permute(0, 3, 1, 2) if x.ndim == 4 else x for name, x in tensors.items()}
    steps = []
    for node in graph.nodes:
        *inputs, output = (name for _, name in node.names)
        fused = getattr(node.op, "activation", None)
        steps.append(
            (_layer(node.op), inputs, output, fused and getattr(functional, fused.function))
        )

    def run() -> Any:
        values = dict(given)
        for layer, inputs, output, activation in steps:
            result = layer(*[values[name] for name in inputs])
            values[output] = activation(result, inplace=True) if activation else result
        return result

    return run
