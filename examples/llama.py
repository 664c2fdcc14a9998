"""A Llama-style model as one opslib graph, from the files of a Hugging Face model."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from opslib import Dim, OutputInfo, TensorInfo, TensorPack, cpu, ops

Array = np.ndarray
# A longer prompt is read in several runs.
TOKENS = Dim("tokens", max=512)
# Weights are read and quantized this many rows at a time, so no float matrix is ever whole.
ROWS = Dim("rows", max=1024)

# The matrices of a layer, each with those of the files that it stacks.
MATRICES = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "gate": ["mlp.gate_proj"],
    "up": ["mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


class CacheFullError(Exception):
    pass


@cache
def quantizer(bits: int, depth: int, dtype: np.dtype) -> Any:
    src, scales = TensorInfo((ROWS, depth), dtype), OutputInfo("float16")
    return cpu.configure(ops.BlockQuantize(bits=bits), src=src, scales=scales)


class Llama:
    """One kernel serves prompts and single tokens. The caches are this object's own tensors."""

    def __init__(self, folder: Path, backend: Any, bits: int, capacity: int) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        is_plain = rope.get("rope_type", "default") == "default" and config["model_type"] == "llama"
        if not is_plain or config.get("attention_bias") or config.get("mlp_bias"):
            raise ValueError("it must be a Llama model without biases, and with unscaled positions")
        self.bits, self.capacity, self.length = bits, capacity, 0
        self.size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self.files = {}
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                self.files |= dict.fromkeys(file.keys(), path)

        layers = [self._layer_weights(n) for n in range(config["num_hidden_layers"])]
        ends = {"norm": self._vector("model.norm"), **self._matrix("words", ["model.embed_tokens"])}
        if not config.get("tie_word_embeddings"):
            ends |= self._matrix("head", ["lm_head"])
        # Angles are worked out in float64: in 16 bits, large positions would fall together.
        base = config.get("rope_theta") or rope["rope_theta"]
        angles = np.outer(np.arange(capacity), base ** (-np.arange(0, self.size, 2) / self.size))
        ends |= {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}

        shape = 1, config["num_key_value_heads"], capacity, self.size
        caches = {
            f"{part}{n}": np.zeros(shape, "float32" if bits == 16 else "float16")
            for n in range(len(layers))
            for part in "kv"
        }
        infos = {
            slot: TensorInfo.of(x) for part in (ends, caches, *layers) for slot, x in part.items()
        }
        infos |= dict.fromkeys(("ids", "positions"), TensorInfo((TOKENS,), "int64"))
        infos |= dict.fromkeys(("start", "end"), TensorInfo((1,), "int64"))
        self.kernel = backend.configure(self._graph(), **infos)

        self.weights: dict[str, Any] = {}
        for part in (ends, *layers):
            self.weights |= self.prepared(part)
            part.clear()
        if not isinstance(backend, cpu.Backend):
            from pyopencl.array import to_device

            caches = {slot: to_device(backend.queue, x) for slot, x in caches.items()}
        # Each cache is both an input and an output, so a run writes only its new rows.
        caches |= {f"new_{slot}": x for slot, x in caches.items()}
        self.pack = TensorPack(self.weights | caches)

    def prepared(self, weights: dict[str, Array]) -> Any:
        return self.kernel.prepare(**weights)

    def __call__(self, ids: Sequence[int]) -> Array:
        """Reads more tokens, and gives the logits of the next one."""
        if self.length + len(ids) > self.capacity:
            raise CacheFullError(f"the cache is full: it holds {self.capacity} tokens")
        logits = np.empty((1, self.config["vocab_size"]), np.float32)
        for first in range(0, len(ids), TOKENS.max):
            part = np.array(ids[first : first + TOKENS.max], np.int64)
            start, self.length = self.length, self.length + len(part)
            inputs = {"ids": part, "positions": np.arange(start, self.length), "logits": logits}
            inputs |= {"start": np.array([start]), "end": np.array([self.length])}
            self.kernel.run_op(self.pack, inputs)
        return logits[0]

    def _rows(self, name: str) -> Iterator[Array]:
        start, length = 0, 1
        while start < length:
            # Closing the file each time lets go of the pages that have been read.
            with safe_open(self.files[f"{name}.weight"], "numpy") as file:
                whole = file.get_slice(f"{name}.weight")
                length = whole.get_shape()[0]
                yield whole[start : (start := min(start + ROWS.max, length))]

    def _vector(self, name: str) -> Array:
        return np.concatenate([*self._rows(name)]).astype(np.float32)

    def _matrix(self, slot: str, names: Sequence[str]) -> dict[str, Array]:
        parts = (rows for name in names for rows in self._rows(name))
        if self.bits == 16:
            return {slot: np.concatenate([*parts])}
        pairs = [quantizer(self.bits, x.shape[1], x.dtype)(src=x) for x in parts]
        codes, scales = map(np.concatenate, zip(*pairs, strict=True))
        return {slot: codes, f"{slot}_scales": scales}

    def _layer_weights(self, n: int) -> dict[str, Array]:
        layer = f"model.layers.{n}"
        weights = {f"first{n}": self._vector(f"{layer}.input_layernorm")}
        weights[f"second{n}"] = self._vector(f"{layer}.post_attention_layernorm")
        for slot, names in MATRICES.items():
            weights |= self._matrix(f"{slot}{n}", [f"{layer}.{name}" for name in names])
        return weights

    def _graph(self) -> ops.Graph:
        config, net, outputs = self.config, ops.GraphBuilder(), {}
        heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        rms = ops.LayerNorm(epsilon=config["rms_norm_eps"], center=False)
        swap, add = ops.Permute((0, 2, 1, 3)), ops.Binary("add")
        # The caller has checked that the rows fit.
        append = ops.UpdateCache(out_of_range="drop")

        def linear(x: str, slot: str, activation: Any = None) -> Any:
            if self.bits == 16:
                return net.add(ops.FullyConnected(activation), src=x, weights=slot)
            op = ops.BlockFullyConnected(activation, bits=self.bits, quantize_src=True)
            return net.add(op, src=x, weights=slot, scales=f"{slot}_scales")

        if self.bits == 16:
            x = net.add(ops.Cast("float32"), src=net.add(ops.Gather(), src="words", indices="ids"))
        else:
            words = {"weights": "words", "scales": "words_scales", "dst": OutputInfo("float32")}
            x = net.add(ops.BlockGather(bits=self.bits), indices="ids", **words)
        angles = {x: net.add(ops.Gather(), src=x, indices="positions") for x in ("cos", "sin")}
        for n in range(config["num_hidden_layers"]):
            qkv = linear(net.add(rms, src=x, scale=f"first{n}"), f"qkv{n}")
            qkv = net.add(swap, src=net.add(ops.Reshape((1, TOKENS, -1, self.size)), src=qkv))
            q, k, v = net.add(ops.Split([heads, key_heads, key_heads], axis=1), src=qkv)
            q, k = (net.add(ops.RotaryEmbedding(), src=y, **angles) for y in (q, k))
            k = outputs[f"new_k{n}"] = net.add(append, cache=f"k{n}", rows=k, positions="start")
            v = outputs[f"new_v{n}"] = net.add(append, cache=f"v{n}", rows=v, positions="start")
            y = net.add(ops.Attention(causal=True), query=q, key=k, value=v, lengths="end")
            y = net.add(ops.Reshape((TOKENS, -1)), src=net.add(swap, src=y))
            x = net.add(add, lhs=x, rhs=linear(y, f"out{n}"))

            y = net.add(rms, src=x, scale=f"second{n}")
            y = net.add(
                ops.Binary("mul"), lhs=linear(y, f"gate{n}", "swish"), rhs=linear(y, f"up{n}")
            )
            x = net.add(add, lhs=x, rhs=linear(y, f"down{n}"))
        last = net.add(rms, src=net.add(ops.Slice([slice(-1, None)]), src=x), scale="norm")
        head = "words" if config.get("tie_word_embeddings") else "head"
        return net.build(logits=linear(last, head), **outputs)
