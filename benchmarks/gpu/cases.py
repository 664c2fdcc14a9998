"""The cases of each suite of single operators."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from opslib import TensorInfo, ops
from ..case import Case
from ..networks import NETWORK_LAYERS, ODD_LAYERS, OTHER_LAYERS, Layer
from ..suites import convolution, floats, quantized

BATCH = 32
IMAGES = (64, 112, 112, 64)


def _case(name: str, op: ops.Operator, *shape: int) -> Case:
    return Case(f"{name} {'x'.join(map(str, shape))}", op, {"src": floats(*shape)})


def convolutions(layers: Iterable[Layer], dtype: str) -> Iterator[Case]:
    for case in map(convolution, layers):
        shapes = {slot: info.shape for slot, info in case.infos.items()}
        shapes["src"] = BATCH, *shapes["src"][1:]
        infos = {slot: TensorInfo(shape, dtype) for slot, shape in shapes.items()}
        batched = replace(case, infos=infos, flops=BATCH * case.flops)
        yield replace(quantized(batched, dtype), op=case.op) if dtype == "int8" else batched


def _layer_norm(width: int) -> Case:
    case = _case("layer norm", ops.LayerNorm(), 2**26 // width, width)
    return replace(case, infos=case.infos | {"scale": floats(width), "bias": floats(width)})


def large(dtype: str) -> Iterator[Case]:
    """Dense layers of VGG, of ResNet-50 and of transformers, each of over 7 GFLOP."""
    sizes = (112, 128), (56, 256), (28, 512), (14, 512), (28, 128), (14, 256)
    yield from convolutions([Layer(size, width, width, 3) for size, width in sizes], dtype)
    for rows, depth, filters in _PRODUCTS:
        shapes = {"src": (rows, depth), "weights": (filters, depth), "bias": (filters,)}
        infos = {slot: TensorInfo(shape, dtype) for slot, shape in shapes.items()}
        name, flops = f"{rows}x{depth} by {depth}x{filters}", 2 * rows * depth * filters
        yield Case(name, ops.FullyConnected(), infos, ("weights", "bias"), flops)


def attention(dtype: str, sizes: Iterable[tuple[int, ...]]) -> Iterator[Case]:
    for batch, heads, queries, keys, size, is_causal in sizes:
        shapes = {"query": (batch, heads, queries, size)}
        shapes |= dict.fromkeys(("key", "value"), (batch, heads, keys, size))
        name = f"{batch}x{heads} heads of {size}, {queries}x{keys}" + ", causal" * is_causal
        infos = {slot: TensorInfo(shape, dtype) for slot, shape in shapes.items()}
        flops = 4 * batch * heads * queries * keys * size // (1 + is_causal)
        yield Case(name, ops.Attention(causal=bool(is_causal)), infos, flops=flops * (queries > 1))


_PRODUCTS = (
    *((n, n, n) for n in (2048, 4096, 8192)),
    *((12288, 768, 768), (12288, 768, 3072), (12288, 3072, 768), (2048, 4096, 11008)),
)
# Batch, heads, queries, keys, size and whether it is causal. Each has 8,192 tokens in all.
_PROMPTS = [
    (8192 // tokens, 1024 // size, tokens, tokens, size, is_causal)
    for tokens, size, is_causal in product((512, 1024, 4096), (64, 128), (0, 1))
]
_OTHER_ATTENTION = (
    *((1, 12, 128, 128, 32, 0), (32, 12, 128, 128, 64, 0), (1, 6, 1500, 1500, 64, 0)),
    *((8, 12, 512, 512, 64, 0), (1, 12, 1, 2048, 64, 0), (1, 32, 1, 16384, 128, 0)),
)
_NEAREST = {"mode": "nearest", "coordinates": "asymmetric", "nearest": "floor"}

_MEMORY_BOUND: dict[str, Callable[[], Iterable[Case]]] = {
    "activation": lambda: (
        _case(function, ops.Activation(function), *IMAGES)
        for function in ("relu", "hard_swish", "logistic", "tanh", "gelu")
    ),
    "softmax": lambda: [
        *(_case("softmax", ops.Softmax(), 2**26 // n, n) for n in (21, 128, 1000, 4096, 50257)),
        _case("softmax axis 1", ops.Softmax(1), 32, 21, 256, 256),
    ],
    "reduce": lambda: [
        *(
            _case(f"{kind} axes={axes}", ops.Reduce(kind, axes=axes), 8192, 8192)
            for kind, axes in (("sum", 1), ("sum", 0), ("sum", None), ("max", 1), ("argmax", 1))
        ),
        _case("mean axes=1,2", ops.Reduce("mean", axes=(1, 2)), *IMAGES),
    ],
    "pool": lambda: [
        _case("max 3x3/2", ops.Pool2d("max", size=3, stride=2, padding=1), *IMAGES),
        _case("max 2x2", ops.Pool2d("max", size=2), *IMAGES),
        _case("avg 3x3", ops.Pool2d("avg", size=3, stride=1, padding=1), *IMAGES),
        _case("global avg", ops.Pool2d("avg"), 512, 7, 7, 2048),
    ],
    "permute": lambda: (
        _case("".join(map(str, order)), ops.Permute(order), *shape)
        for shape, order in (
            (IMAGES, (0, 3, 1, 2)),
            ((256, 3, 224, 224), (0, 2, 3, 1)),
            ((256, 224, 224, 3), (0, 3, 1, 2)),
            ((128, 512, 12, 64), (0, 2, 1, 3)),
            ((8192, 8192), (1, 0)),
        )
    ),
    "normalization": lambda: map(_layer_norm, (384, 1024, 4096)),
    "resize": lambda: [
        _case("bilinear to 112", ops.Resize(112), 64, 56, 56, 64),
        _case("nearest to 112", ops.Resize(112, **_NEAREST), 64, 56, 56, 64),
    ],
}
_CONVOLUTIONS = {
    f"{name}-{dtype}": partial(convolutions, layers, dtype)
    for name, layers in (("conv", NETWORK_LAYERS), ("other", ODD_LAYERS + OTHER_LAYERS))
    for dtype in ("float32", "float16", "int8")
}
SINGLE_OPERATORS = {
    **_CONVOLUTIONS,
    **_MEMORY_BOUND,
    **{f"large-{dtype}": partial(large, dtype) for dtype in ("float16", "bfloat16")},
    "attention": partial(attention, "float16", _PROMPTS),
    **{
        f"other-attention-{dtype}": partial(attention, dtype, _OTHER_ATTENTION)
        for dtype in ("float16", "float32")
    },
}
