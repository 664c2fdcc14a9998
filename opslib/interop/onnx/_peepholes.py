"""Groups of nodes that are replaced by one of ONNX Runtime's fused operators."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import onnx

from ._contrib import DOMAIN

FUSED_OPERATORS = {"Cast", "DynamicQuantizeLinear", "MatMulInteger", "Mul"}

_Makers = Mapping[str, onnx.NodeProto]


def fused(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """A group's other nodes stay, and drop out later unless something else reads them."""
    makers: dict[str, onnx.NodeProto] = {}
    for node in nodes:
        yield _dynamic_product(node, makers) or node
        if node.domain in ("", "ai.onnx"):
            makers |= dict.fromkeys(node.output, node)


def _inputs_of(name: str, op_type: str, makers: _Makers) -> list[str]:
    node = makers.get(name)
    return [*node.input] if node and node.op_type == op_type else []


def _dynamic_product(node: onnx.NodeProto, makers: _Makers) -> onnx.NodeProto | None:
    """``Cast(MatMulInteger(codes, weights, zero_point)) * (scale * weights_scale)``."""
    if (node.domain, node.op_type, len(node.input), len(node.attribute)) != ("", "Mul", 2, 0):
        return None
    for real_sums, scales in permutations(node.input):
        if not (sums := _inputs_of(real_sums, "Cast", makers)):
            continue
        codes, weights, zero, weights_zero = [
            *_inputs_of(sums[0], "MatMulInteger", makers),
            *[""] * 4,
        ][:4]
        if not (source := _inputs_of(codes, "DynamicQuantizeLinear", makers)):
            continue
        for scale, weights_scale in permutations(_inputs_of(scales, "Mul", makers), 2):
            if zero and [*makers[codes].output] == [codes, scale, zero]:
                inputs = source[0], weights, weights_scale, weights_zero
                return onnx.helper.make_node(
                    "DynamicQuantizeMatMul", inputs, node.output, node.name, domain=DOMAIN
                )
    return None
