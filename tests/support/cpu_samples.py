"""A case of every CPU kernel."""

import numpy as np

from opslib import OutputInfo, QuantizationInfo, ops, testing
from opslib._core.operator import resolve
from opslib._lowering import lower_kernel
from opslib.cpu._codegen.target import TARGETS
from opslib.cpu._machine import typical_machine
from opslib.cpu._plan import CpuPlan
from . import cl_samples
from .cases import random_case
from .helpers import noise

CODES = OutputInfo("int8", QuantizationInfo(0.3, 5))


def plan_of(op, infos, target, threads=1, **options):
    machine = typical_machine(TARGETS[target])
    plan = CpuPlan(target=TARGETS[target], machine=machine, threads=threads, **options)
    lower_kernel(plan, op, resolve(op, infos))
    return plan


def _product(op, dtype, src, weights):
    dst = OutputInfo(dtype, QuantizationInfo(0.7, 20)) if "int" in dtype else None
    return random_case(op, dtype, dst, **dict(zip(op._slots.inputs, (src, weights), strict=False)))


SAMPLES = cl_samples.SAMPLES | {
    **{
        f"{name} in {dtype}": _product(op, dtype, *shapes)
        for dtype in ("int8", "uint8", "float16")
        for name, (op, *shapes) in {
            "conv": (ops.Conv2d(padding=1, activation="relu"), (1, 9, 11, 21), (37, 2, 3, 21)),
            "depthwise": (ops.Conv2d(padding=1, groups=42), (1, 9, 11, 42), (42, 3, 3, 1)),
            "two rows": (ops.FullyConnected(), (2, 83), (19, 83)),
            "matmul": (ops.MatMul(), (2, 13, 17), (2, 17, 19)),
        }.items()
    },
    "large winograd": _product(ops.Conv2d(padding=1), "float32", (1, 21, 19, 20), (37, 3, 3, 20)),
    "winograd in int8": _product(ops.Conv2d(padding=1), "int8", (1, 21, 19, 261), (19, 3, 3, 261)),
    "skipped padding": _product(
        ops.Conv2d(padding=12, dilation=12), "float32", (1, 19, 20, 331), (19, 3, 3, 331)
    ),
    "dots": _product(ops.FullyConnected(), "float32", (19, 83), (2, 83)),
    "unpacked": _product(ops.MatMul(), "float32", (2, 3, 19), (2, 19, 117)),
    "pool by axis": random_case(
        ops.Pool2d("avg", size=5, stride=1, padding=2), "float32", src=(1, 9, 9, 21)
    ),
    "argmax of rows": testing.Case(ops.Reduce("argmax", axes=1), {"src": noise(67, 75)}),
    "maxima of columns": testing.Case(ops.Reduce("max", axes=0), {"src": noise(11, 301)}),
    "table": random_case(ops.Activation("gelu"), "int8", src=(301,)),
    "gelu": random_case(ops.Activation("gelu"), "float32", src=(1301,)),
    "tanh": testing.Case(ops.Activation("tanh"), {"src": noise(301) * 9}),
    "quantize": testing.Case(ops.Quantize(), {"src": noise(301) * 20}, dst=CODES),
    "requantize": random_case(ops.Quantize(), "int8", CODES, src=(301,)),
    "short rows": testing.Case(ops.Binary("sub"), {"lhs": noise(37, 3), "rhs": noise(3)}),
    "copy": testing.Case(ops.Reshape(-1), {"src": noise(7, 151)}),
    "every other": testing.Case(ops.Slice([slice(None, None, 2)]), {"src": noise(75)}),
    "whole rows": testing.Case(ops.Permute((1, 0, 2)), {"src": noise(3, 4, 21)}),
    "global average": random_case(ops.Pool2d("avg", size=7), "float32", src=(2, 7, 7, 21)),
    "attention by tiles": random_case(
        ops.Attention(causal=True),
        "float32",
        query=(1, 2, 11, 13),
        key=(1, 1, 107, 13),
        value=(1, 1, 107, 19),
        mask=(11, 107),
    ),
    "attention by rows": random_case(
        ops.Attention(), "float16", query=(1, 2, 1, 13), key=(1, 2, 75, 13), value=(1, 2, 75, 19)
    ),
    "attention in parts": random_case(
        ops.Attention(), "float16", query=(1, 5, 1, 13), key=(1, 1, 575, 13), value=(1, 1, 575, 19)
    ),
    "8-bit blocks by rows": cl_samples.block_product(2, 8, True),
    "8-bit blocks by tiles": cl_samples.block_product(11, 8, True),
    "exact blocks by rows": cl_samples.block_product(1, 4, False),
    "lone row": _product(ops.FullyConnected(), "float32", (1, 83), (37, 83)),
    "16-bit weights": _product(ops.FullyConnected(), "bfloat16", (9, 83), (37, 83)),
    "bfloat16 in fours": _product(ops.FullyConnected(), "bfloat16", (9, 84), (37, 84)),
    "bfloat16 conv": _product(ops.Conv2d(padding=1), "bfloat16", (1, 5, 7, 12), (19, 3, 3, 12)),
    "max pool": random_case(ops.Pool2d("max", size=3, stride=2), "int8", src=(1, 9, 9, 37)),
    "planar pool": random_case(
        ops.Pool2d("max", size=2, layout="nchw"), "float32", src=(1, 3, 9, 21)
    ),
    "softmax across rows": random_case(ops.Softmax(0), "int8", src=(5, 21)),
    "top k": testing.Case(ops.TopK(5), {"src": noise(3, 301)}),
    "row sums": testing.Case(ops.Reduce("sum", axes=1), {"src": noise(67, 45)}),
    "row sums of bytes": random_case(ops.Reduce("mean", axes=1), "int8", src=(67, 145)),
    "sum of unsigned bytes": random_case(ops.Reduce("mean"), "uint8", src=(1145,)),
    "softmax of short rows": random_case(ops.Softmax(), "float32", src=(67, 3)),
    "repeated pixels": random_case(ops.Resize((6, 74), mode="nearest"), "int8", src=(1, 3, 37, 3)),
    "take": testing.Case(ops.Gather(), {"src": noise(9, 21), "indices": np.int32([8, -9, 3])}),
}
