"""Writes a Llama model of 1B random 4-bit weights, in the form of ONNX Runtime's model builder."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .case import Array

# The sizes of Llama 3.2 1B.
CONFIG = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
BLOCK, POSITIONS = 32, 4096
_WIDTH, _HIDDEN, _LAYERS, _HEADS, _KEY_HEADS, _WORDS = CONFIG.values()
_SIZE = _WIDTH // _HEADS


class _Writer:
    def __init__(self, dtype: str) -> None:
        # The builder rounds activations to int8 for CPUs, where they are float32, and not for GPUs.
        self.dtype, self.accuracy_level = np.dtype(dtype), 4 * (dtype == "float32")
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.rng = np.random.default_rng(0)

    def constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op: str, *inputs: str, outputs: Any = (), **attributes: Any) -> str:
        outputs = outputs or [f"t{len(self.nodes)}"]
        is_contrib = not onnx.defs.has(op) and op != "SimplifiedLayerNormalization"
        domain = "com.microsoft" * is_contrib
        self.nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **attributes))
        return str(outputs[0])

    def matrix(self, filters: int, depth: int) -> tuple[str, str]:
        shape = filters, depth // BLOCK
        codes: Array = np.frombuffer(self.rng.bytes(filters * depth // 2), np.uint8)
        # Scales of both signs keep the weights' mean at zero.
        scales = self.rng.standard_normal(shape, np.float32) / np.float32(8 * depth**0.5)
        return self.constant(codes.reshape(*shape, -1)), self.constant(scales.astype(self.dtype))

    def linear(self, x: str, filters: int, depth: int, matrix: Any = None, **more: Any) -> str:
        sizes = {"K": depth, "N": filters, "bits": 4, "block_size": BLOCK}
        sizes["accuracy_level"] = self.accuracy_level
        return self.add("MatMulNBits", x, *matrix or self.matrix(filters, depth), **sizes, **more)


def model(dtype: str = "float32") -> onnx.ModelProto:
    net, real = _Writer(dtype), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    add, one, ones = net.add, net.constant([1]), net.constant(np.ones(_WIDTH, dtype))
    last = add("Sub", add("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = add("Gather", add("Shape", "attention_mask"), net.constant(1))
    lengths = [add("Cast", x, to=TensorProto.INT32) for x in (last, total)]
    angles = np.outer(np.arange(POSITIONS), 5e5 ** (-np.arange(0, _SIZE, 2) / _SIZE))
    tables = [net.constant(turn(angles).astype(dtype)) for turn in (np.cos, np.sin)]
    words = net.matrix(_WORDS, _WIDTH)
    rows = add("Reshape", words[0], net.constant([_WORDS, _WIDTH // 2]))
    x = add("GatherBlockQuantized", rows, "input_ids", words[1], bits=4, block_size=BLOCK)
    y = add("SimplifiedLayerNormalization", x, ones, epsilon=1e-5)

    def skip(x: str, y: str) -> tuple[str, str]:
        names = [f"normed_{y}", "", "", f"sum_{y}"]
        add("SkipSimplifiedLayerNormalization", x, y, ones, outputs=names, epsilon=1e-5)
        return names[3], names[0]

    caches = [[f"{n}.key", f"{n}.value"] for n in range(_LAYERS)]
    for n, names in enumerate(caches):
        qkv = net.linear(y, (_HEADS + 2 * _KEY_HEADS) * _SIZE, _WIDTH)
        y = add(
            *("GroupQueryAttention", qkv, "", "", *(f"past_key_values.{name}" for name in names)),
            *lengths,
            *tables,
            outputs=[f"attended{n}", *(f"present.{name}" for name in names)],
            num_heads=_HEADS,
            kv_num_heads=_KEY_HEADS,
            do_rotary=1,
        )
        x, y = skip(x, net.linear(y, _WIDTH, _WIDTH))
        gate, up = (net.linear(y, _HIDDEN, _WIDTH) for _ in range(2))
        y = add("Mul", add("Mul", gate, add("Sigmoid", gate)), up)
        x, y = skip(x, net.linear(y, _WIDTH, _HIDDEN))
    y = add("Unsqueeze", add("Gather", y, net.constant(-1), axis=1), one)
    net.linear(y, _WORDS, _WIDTH, words, outputs=["logits"])

    def cache_infos(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        names, shape = [x for pair in caches for x in pair], ["batch", _KEY_HEADS, length, _SIZE]
        return [info(f"{prefix}.{name}", real, shape) for name in names]

    info = helper.make_tensor_value_info
    inputs = [
        info("input_ids", TensorProto.INT64, ["batch", "tokens"]),
        info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *cache_infos("past_key_values", "past"),
    ]
    outputs = [info("logits", real, ["batch", 1, _WORDS])]
    outputs += cache_infos("present", "total")
    graph = helper.make_graph(net.nodes, "llama", inputs, outputs, net.constants)
    versions = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets config.json and model.onnx")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    onnx.save(model(), folder / "model.onnx")


if __name__ == "__main__":
    main()
