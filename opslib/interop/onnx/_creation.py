"""ONNX's random operators. They draw from a seed that is a part of the model's state."""

import zlib
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from .._ir.forms import cast, compare
from .._ir.values import Value, apply
from ._call import Call, Converter
from ._tensors import dtype_of


def _random(distribution: Any, call: Call) -> Value:
    like = call.optional(0)
    dtype = (
        dtype_of(call.get("dtype")) if like is None or "dtype" in call.attributes else like.dtype
    )
    if distribution == "normal":
        offset, scale = call.get("mean"), call.get("scale")
    else:
        offset, scale = call.get("low"), call.get("high") - call.get("low")
    op = ops.Random(
        distribution,
        like.shape if like else call.get("shape"),
        offset=offset,
        scale=scale,
        dtype=dtype,
    )
    return apply(op, seed=_seed(call))


def _seed(call: Call) -> Value:
    return call.draw().combined("xor", zlib.crc32(np.float32(call.get("seed", 0)).tobytes()) << 31)


def _bernoulli(call: Call) -> Value:
    """ONNX's own definition of it gives 1 with the opposite probability."""
    draws = apply(ops.Random("uniform", call[0].shape), seed=_seed(call))
    dtype = dtype_of(call.get("dtype")) if "dtype" in call.attributes else call[0].dtype
    return cast(compare("less", draws, cast(call[0], draws.dtype)), dtype)


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    **{
        f"Random{name}{ending}": partial(_random, name.lower())
        for name in ("Normal", "Uniform")
        for ending in ("", "Like")
    },
}
