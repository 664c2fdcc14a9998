"""Keeps recurrent layers whole. Tracing would write out each of their steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opslib._errors import ModelError

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}

torch.library.define(
    "opslib::recurrent",
    "(str kind, Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, "
    "bool bidirectional, bool batch_first) -> Tensor[]",
)


def _in_pytorch(
    kind: str,
    x: Any,
    states: Sequence[Any],
    weights: Any,
    has_biases: bool,
    layers: int,
    *rest: bool,
) -> list[Any]:
    first = states if kind == "lstm" else states[0]
    return [*getattr(torch, kind)(x, first, weights, has_biases, layers, 0.0, False, *rest)]


def _results_like(kind: str, x: Any, states: Sequence[Any], *rest: Any) -> list[Any]:
    *_, bidirectional, batch_first = rest
    length, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    steps = x.new_empty((length, batch, states[0].shape[-1] * (1 + bidirectional)))
    return [
        steps.transpose(0, 1) if batch_first else steps,
        *(y.new_empty(y.shape) for y in states),
    ]


torch.library.impl("opslib::recurrent", "default", _in_pytorch)
torch.library.register_fake("opslib::recurrent", _results_like)


def _whole(kind: str, x: Any, states: Any, weights: Any, *options: Any) -> Any:
    has_biases, layers, _, _, bidirectional, batch_first = options
    listed = [*states] if kind == "lstm" else [states]
    return torch.ops.opslib.recurrent(
        kind, x, listed, [*weights], has_biases, layers, bidirectional, batch_first
    )


def _is_plain(node: Node) -> bool:
    """Packed sequences have their weights, and all that follows them, one place later."""
    if node.op != "call_function" or node.target not in _KINDS or len(node.args) != 9:
        return False
    is_packed = not isinstance(node.args[2], list | tuple) or isinstance(node.args[3], list | tuple)
    dropout, is_training = node.args[5 + is_packed : 7 + is_packed]
    if dropout != 0 and is_training is not False:
        raise ModelError("a recurrent layer has dropout, which tracing would lose")
    return not is_packed


@contextmanager
def layers_kept_whole(module: GraphModule) -> Iterator[None]:
    """Afterwards the graph is as it was, so that it can still be run with gradients."""
    originals = {node: (node.target, node.args) for node in module.graph.nodes if _is_plain(node)}
    for node, (target, arguments) in originals.items():
        node.target, node.args = _whole, (_KINDS[target], *arguments)
    module.recompile()
    try:
        yield
    finally:
        for node, original in originals.items():
            node.target, node.args = original
        module.recompile()
