"""4-bit weights against PyTorch's float16: a token of `benchmarks.random_llama`, and its rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, numpy_helper
from torch.nn import functional

from opslib import TensorInfo, cl, interop, ops
from ..random_llama import BLOCK, CONFIG, model
from .pytorch import Peers, in_every_mode
from .race import GpuCase

CAPACITY, POSITION = 1024, 1000
_HEADS, _KEY_HEADS = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"]


def _real(codes: Any, scales: Any) -> Any:
    pairs = torch.stack([codes & 15, codes >> 4], -1).half() - 8
    return (pairs.view(*scales.shape, BLOCK) * scales[..., None]).flatten(1)


def _peers(proto: ModelProto, input_ids: Any, attention_mask: Any, **caches: Any) -> Peers:
    """A lean decoder with a static cache, which reads its position from the device."""
    stored = {
        x.name: torch.tensor(numpy_helper.to_array(x)).cuda() for x in proto.graph.initializer
    }

    *matrices, words = (
        _real(*map(stored.get, x.input[1:])) for x in proto.graph.node if x.op_type == "MatMulNBits"
    )
    layers = [matrices[n : n + 5] for n in range(0, len(matrices), 5)]
    layers = [(qkv, out, torch.cat([gate, up]), down) for qkv, out, gate, up, down in layers]
    attention = next(x for x in proto.graph.node if x.op_type == "GroupQueryAttention")
    tables = [stored[name] for name in attention.input[7:9]]
    pairs = [
        [caches[f"past_key_values.{n}.{x}"] for x in ("key", "value")] for n in range(len(layers))
    ]
    position, seen = attention_mask.sum(1) - 1, attention_mask.bool()
    gains = torch.ones_like(words[0])

    def norm(x: Any) -> Any:
        return functional.rms_norm(x, gains.shape, gains, 1e-5)

    def run() -> Any:
        x, (cos, sin) = words[input_ids[0]], (table[position] for table in tables)
        for (qkv, out, gate_and_up, down), (keys, values) in zip(layers, pairs, strict=True):
            heads = functional.linear(norm(x), qkv).view(1, _HEADS + 2 * _KEY_HEADS, 1, -1)
            a, b = heads[:, :-_KEY_HEADS].chunk(2, -1)
            turned = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
            keys.index_copy_(2, position, turned[:, _HEADS:])
            values.index_copy_(2, position, heads[:, -_KEY_HEADS:])
            # As rows, the heads of a group share one pass over their keys.
            queries = turned[:, :_HEADS].reshape(1, _KEY_HEADS, _HEADS // _KEY_HEADS, -1)
            y = functional.scaled_dot_product_attention(queries, keys, values, seen)
            x = x + functional.linear(y.reshape(1, -1), out)
            gate, up = functional.linear(norm(x), gate_and_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(norm(x), words)

    return in_every_mode(run)


def _case(name: str) -> GpuCase:
    proto, sizes = model("float16"), {"batch": 1, "tokens": 1, "past": CAPACITY, "total": CAPACITY}
    ours = interop.load(proto.SerializeToString()).bind(cl, sizes)
    given = dict(ours.constants) | {"input_ids": np.array([[1234]])}
    given["attention_mask"] = np.int64([np.arange(CAPACITY) <= POSITION])
    return GpuCase(
        *(name, ours.graph, dict(ours.infos), (*ours.constants,)),
        given=given,
        peers=partial(_peers, proto),
        in_place={x: x.replace("present", "past_key_values") for x in ours.outputs[1:]},
    )


def decoding() -> Iterator[tuple[str, Callable[[], GpuCase]]]:
    name = f"1B weights of 4 bits, at depth {POSITION}"
    yield name, partial(_case, name)


def _row(name: str, depth: int, filters: int) -> GpuCase:
    rng = np.random.default_rng(0)
    given = {
        "weights": rng.integers(256, size=(filters, depth // 2), dtype=np.uint8),
        "scales": (rng.random((filters, depth // BLOCK), np.float32) / 64).astype(np.float16),
    }

    def peers(src: Any) -> Peers:
        weights = _real(*(torch.tensor(x).cuda() for x in given.values()))
        return {"eager": lambda: functional.linear(src, weights)}

    infos = {slot: TensorInfo.of(x) for slot, x in given.items()}
    infos["src"] = TensorInfo((1, depth), "float16")
    return GpuCase(name, ops.BlockFullyConnected(), infos, (*given,), given=given, peers=peers)


def rows() -> Iterator[tuple[str, Callable[[], GpuCase]]]:
    """Each matrix is larger than the L2 cache."""
    for depth, filters in (2048, 128256), (8192, 28672), (28672, 8192), (3584, 152064):
        name = f"1x{depth} by {depth}x{filters} in 4 bits"
        yield name, partial(_row, name, depth, filters)
