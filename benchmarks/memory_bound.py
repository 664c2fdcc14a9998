"""Cases that do little arithmetic for each byte, at sizes inside and beyond the L2 cache."""

from collections.abc import Iterator

from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops
from .case import Case

SMALL, LARGE = (1, 28, 28, 64), (4, 112, 112, 96)
CODES = QuantizationInfo(0.05, -3)


def _case(
    name: str, op: ops.Operator, shape: tuple[int, ...], dtype: str = "float32", **dst: OutputInfo
) -> Case:
    src = TensorInfo(shape, dtype, CODES if dtype == "int8" else None)
    return Case(f"{name} {dtype} {'x'.join(map(str, shape))}", op, {"src": src, **dst})


def activations() -> Iterator[Case]:
    for shape in (SMALL, LARGE):
        for function in ("relu", "hard_swish", "logistic", "tanh", "gelu", "elu"):
            yield _case(function, ops.Activation(function), shape)
        for function in ("logistic",):
            yield _case(function, ops.Activation(function), shape, "int8")


def softmaxes() -> Iterator[Case]:
    for shape in ((64, 1000), (12, 128, 128), (32, 50257), (16384, 21), (4420, 2)):
        yield _case("softmax", ops.Softmax(), shape)
    yield _case("log softmax", ops.Softmax(log=True), (256, 1000))
    yield _case("softmax axis 1", ops.Softmax(1), (1, 21, 128, 128))
    yield _case("softmax", ops.Softmax(), (256, 1000), "int8")


def poolings() -> Iterator[Case]:
    for dtype in ("float32", "int8"):
        yield _case("max 3x3/2", ops.Pool2d("max", size=3, stride=2), (1, 113, 113, 64), dtype)
        yield _case("max 2x2", ops.Pool2d("max", size=2), LARGE, dtype)
        yield _case(
            "avg 3x3", ops.Pool2d("avg", size=3, stride=1, padding=1), (1, 35, 35, 192), dtype
        )
        yield _case("avg 2x2", ops.Pool2d("avg", size=2), (1, 56, 56, 128), dtype)
        yield _case("global avg", ops.Pool2d("avg"), (1, 7, 7, 2048), dtype)
    yield _case(
        "max 3x3/2 nchw", ops.Pool2d("max", size=3, stride=2, layout="nchw"), (1, 64, 113, 113)
    )
    yield _case("max 13x13", ops.Pool2d("max", size=13, stride=1, padding=6), (1, 19, 19, 512))
    yield _case("global avg nchw", ops.Pool2d("avg", layout="nchw"), (1, 2048, 7, 7))


def reductions() -> Iterator[Case]:
    for shape in ((128, 768), (2048, 2048)):
        for kind, axes in (
            ("sum", 1),
            ("sum", 0),
            ("sum", None),
            ("max", 1),
            ("max", 0),
            ("argmax", 1),
        ):
            yield _case(f"{kind} axes={axes}", ops.Reduce(kind, axes=axes), shape)
    yield _case("argmax axes=1", ops.Reduce("argmax", axes=1), (1, 21, 257, 257))
    for dtype in ("float32", "int8"):
        yield _case("mean axes=1,2", ops.Reduce("mean", axes=(1, 2)), (8, 28, 28, 240), dtype)


def permutations() -> Iterator[Case]:
    for shape, order in (
        (SMALL, (0, 3, 1, 2)),
        (LARGE, (0, 3, 1, 2)),
        ((1, 3, 224, 224), (0, 2, 3, 1)),
        ((1, 224, 224, 3), (0, 3, 1, 2)),
        ((8, 128, 12, 64), (0, 2, 1, 3)),
        ((2048, 2048), (1, 0)),
    ):
        for dtype in ("float32", "int8"):
            yield _case("".join(map(str, order)), ops.Permute(order), shape, dtype)


def quantizations() -> Iterator[Case]:
    other = OutputInfo("int8", QuantizationInfo(0.07, 5))
    for shape in (SMALL, LARGE):
        yield _case("quantize", ops.Quantize(), shape, dst=OutputInfo("int8", CODES))
        yield _case("dequantize", ops.Dequantize(), shape, "int8")
        yield _case("requantize", ops.Quantize(), shape, "int8", dst=other)


def resizings() -> Iterator[Case]:
    nearest = {"mode": "nearest", "coordinates": "asymmetric", "nearest": "floor"}
    for shape, size in (((1, 20, 20, 64), 40), ((1, 64, 64, 256), 128), ((1, 65, 65, 21), 257)):
        for dtype in ("float32", "int8"):
            yield _case(f"bilinear to {size}", ops.Resize(size), shape, dtype)
        yield _case(f"nearest to {size}", ops.Resize(size, **nearest), shape)
    yield _case("bilinear to 224", ops.Resize(224), (1, 480, 640, 3))
    yield _case("bilinear to 128 nchw", ops.Resize(128, layout="nchw"), (1, 64, 64, 64))


def normalizations() -> Iterator[Case]:
    for rows, width in ((128, 384), (197, 768), (4096, 1024)):
        shapes = {"src": (rows, width), "scale": (width,), "bias": (width,)}
        infos = {slot: TensorInfo(shape, "float32") for slot, shape in shapes.items()}
        yield Case(f"layer norm {rows}x{width}", ops.LayerNorm(), {**infos}, ("scale", "bias"))
