"""ResNet-50 as one opslib graph, from weights named as in ``microsoft/resnet-50``."""

from collections.abc import Mapping

import numpy as np

from opslib import ops

BLOCKS = (3, 4, 6, 3)
BATCH_NORM_EPSILON = 1e-5


def resnet50(state: Mapping[str, np.ndarray]) -> tuple[ops.Graph, dict[str, np.ndarray]]:
    """A graph from ``image`` (NHWC) to ``logits``, and the constants for its other slots."""
    net = ops.GraphBuilder()
    constants = {
        "head.weights": state["classifier.1.weight"],
        "head.bias": state["classifier.1.bias"],
    }

    def conv(x: str, name: str, stride: int = 1, activation: str | None = "relu") -> str:
        """A convolution with the batch normalization that follows it folded in."""
        gamma, beta, mean, variance = (
            state[f"{name}.normalization.{part}"].astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma / np.sqrt(variance + BATCH_NORM_EPSILON)
        weights = state[f"{name}.convolution.weight"].transpose(0, 2, 3, 1)
        constants[f"{name}.weights"] = (weights * gain[:, None, None, None]).astype(np.float32)
        constants[f"{name}.bias"] = (beta - mean * gain).astype(np.float32)
        op = ops.Conv2d(stride, padding=weights.shape[1] // 2, activation=activation)
        return net.add(op, src=x, weights=f"{name}.weights", bias=f"{name}.bias")

    def bottleneck(x: str, name: str, stride: int, *, projects: bool) -> str:
        y = conv(x, f"{name}.layer.0")
        y = conv(y, f"{name}.layer.1", stride)
        y = conv(y, f"{name}.layer.2", activation=None)
        shortcut = conv(x, f"{name}.shortcut", stride, activation=None) if projects else x
        return net.add(ops.Binary("add", activation="relu"), lhs=y, rhs=shortcut)

    x = conv("image", "resnet.embedder.embedder", stride=2)
    x = net.add(ops.Pool2d("max", size=3, stride=2, padding=1), src=x)
    for stage, blocks in enumerate(BLOCKS):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            x = bottleneck(x, name, stride, projects=block == 0)
    x = net.add(ops.Pool2d("avg"), src=x)
    x = net.add(ops.FullyConnected(), src=x, weights="head.weights", bias="head.bias")
    return net.build(logits=x), constants
