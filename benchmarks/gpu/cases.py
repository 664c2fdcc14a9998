"""The cases of each suite of single operators."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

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


_NEAREST = {"mode": "nearest", "coordinates": "asymmetric", "nearest": "floor"}

MEMORY_BOUND: dict[str, Callable[[], Iterable[Case]]] = {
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
CONVOLUTIONS = {
    f"{name}-{dtype}": partial(convolutions, layers, dtype)
    for name, layers in (("conv", NETWORK_LAYERS), ("other", ODD_LAYERS + OTHER_LAYERS))
    for dtype in ("float32", "float16", "int8")
}
