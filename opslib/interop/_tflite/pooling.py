"""TFLite's pooling operators."""

from functools import partial
from typing import Any

from opslib import ops
from .._ir.values import Value
from .call import Call, Converter


def _pool(kind: Any, call: Call) -> Value:
    size = call.options["filter_height"], call.options["filter_width"]
    return call.on_codes(ops.Pool2d(kind, size=size, **call.window))


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": partial(_pool, "avg"),
    "L2_POOL_2D": partial(_pool, "l2"),
    "MAX_POOL_2D": partial(_pool, "max"),
}
