"""A case of each kernel's ways with sizes that vary."""

from dataclasses import replace

import numpy as np

from opslib import Dim, OutputInfo, QuantizationInfo, ops, testing
from opslib._core.dims import resolve_kernel
from opslib._core.sizes import largest
from .cases import random_case
from .residuals import residual_norm, residual_shapes

B, M, N = Dim("b", max=5), Dim("m", max=45), Dim("n", max=77)
ANY = Dim("n", min=0, max=77)
LONG = Dim("n", min=9, max=700)


def varying(op, dtype="float32", dst=None, given=(), **shapes):
    """``given`` has the arrays that are not random."""
    sample = random_case(
        op,
        dtype,
        dst,
        given,
        **{s: [*map(largest, x)] for s, x in shapes.items() if s not in given},
    )
    infos = {slot: replace(sample.infos[slot], shape=shape) for slot, shape in shapes.items()}
    return testing.VaryingCase(
        op, dict(resolve_kernel(op, infos | {"dst": dst} if dst else infos)), sample
    )


def _products(dtype):
    dst = OutputInfo(dtype, QuantizationInfo(0.7, 20)) if "int" in dtype else None
    line, same = (B, 1, N, 12), {"padding": "same"}
    forms = {
        "dense": (ops.FullyConnected("gelu"), (ANY, 300), (100, 300)),
        "narrow dense": (ops.FullyConnected(), (N, 83), (2, 83)),
        "one panel": (ops.FullyConnected(), (LONG, 16), (8, 16)),
        "matmul": (ops.MatMul(), (B, N, 17), (B, 17, 35)),
        "shared rhs": (ops.MatMul(True), (B, 17, N), (17, 35)),
        "1-D conv": (ops.Conv2d((1, 2), **same), line, (37, 1, 5, 12)),
        "long 1-D conv": (ops.Conv2d((1, 3), dilation=2), (2, 1, LONG, 8), (37, 1, 4, 8)),
        "tall 1-D conv": (ops.Conv2d(groups=2, **same), (B, N, 1, 12), (36, 3, 1, 6)),
        "nchw 1-D conv": (ops.Conv2d(layout="nchw", **same), (B, 12, 1, N), (19, 12, 1, 3)),
        "1-D depthwise": (ops.Conv2d((1, 2), groups=12, **same), line, (12, 1, 5, 1)),
        "tall depthwise": (ops.Conv2d(groups=12, **same), (B, N, 1, 12), (24, 7, 1, 1)),
        "1-D transposed": (ops.ConvTranspose2d((1, 4), **same), line, (9, 1, 8, 12)),
        "uneven transposed": (
            ops.ConvTranspose2d((3, 1), output_padding=(2, 0), padding=(1, 0), groups=3),
            (B, N, 1, 12),
            (9, 5, 1, 4),
        ),
        "gapped transposed": (ops.ConvTranspose2d((1, 4), dilation=2), line, (9, 1, 3, 12)),
        "batch of 3x3": (ops.Conv2d(**same), (B, 13, 13, 36), (37, 3, 3, 36)),
        "batch of 1x1": (ops.Conv2d(), (B, 3, 3, 20), (37, 1, 1, 20)),
    }
    return {
        f"{name} in {dtype}": varying(
            op, dtype, dst, **dict(zip(op._slots.inputs, shapes, strict=False))
        )
        for name, (op, *shapes) in forms.items()
    }


def _indices(*shape):
    return {"indices": np.random.default_rng(0).integers(-50, 50, shape)}


SAMPLES = {
    **_products("float32"),
    **_products("uint8"),
    **_products("int8"),
    "broadcast": varying(ops.Binary("add"), lhs=(M, 1, ANY), rhs=(3, 1)),
    "short rows": varying(ops.Binary("sub"), lhs=(M, N, 3), rhs=(3,)),
    "narrow rows": varying(ops.Binary("sub"), lhs=(2, M, N), rhs=(2, 1, N)),
    "narrow rows and a column": varying(ops.Binary("sub"), "float16", lhs=(M, 1), rhs=(M, N)),
    "table": varying(ops.Activation("gelu"), "int8", src=(M, N)),
    **{
        f"transpose of {x}": varying(ops.Permute((0, 2, 1)), x, src=(2, M, N))
        for x in ("f", "uint8")
    },
    "planes": varying(ops.Permute((0, 2, 1)), src=(M, N, 3)),
    "runs": varying(ops.Permute((1, 0, 2)), "float16", src=(M, 3, N)),
    "slice": varying(ops.Slice(np.s_[3:-2, ::-2]), src=(M, N)),
    "concat": varying(ops.Concat(1), src0=(3, M), src1=(3, ANY)),
    "split": varying(ops.Split(2, axis=2), src=(M, N, 6)),
    "tile": varying(ops.Tile((2, 3)), src=(M, N)),
    "pad": varying(ops.Pad([(1, 2), (3, 0)], value=7), src=(M, ANY)),
    "wrap": varying(ops.Pad([(0, 1), (5, 3)], mode="wrap"), src=(M, N)),
    "edge": varying(ops.Pad([(2, 0), (1, 3)], mode="edge"), "float16", src=(M, N)),
    "mirror": varying(ops.Pad([(1, 1), (0, 0)], mode="symmetric"), "int8", src=(M, N)),
    "gather rows": varying(ops.Gather(), given=_indices(5), src=(M, N), indices=(B,)),
    "gather columns": varying(ops.Gather(1), given=_indices(45), src=(3, ANY), indices=(M,)),
    "gather elements": varying(
        ops.GatherElements(1), given=_indices(45, 77), src=(M, N), indices=(M, N)
    ),
    **{
        f"{kind} along {axes}": varying(
            ops.Reduce(kind, axes=axes), dtype, src=(Dim("m", max=90), LONG)
        )
        for kind, dtype in (("mean", "f"), ("argmax", "f"), ("sum", "uint8"), ("max", "float16"))
        for axes in (0, 1, None)
    },
    "sum of nothing": varying(ops.Reduce("sum", axes=1), src=(M, ANY)),
    "running sums": varying(ops.CumSum(1, reverse=True), src=(M, N)),
    "running sums down": varying(ops.CumSum(0, exclusive=True), src=(M, N)),
    "softmax": varying(ops.Softmax(), src=(M, LONG)),
    "softmax of narrow rows": varying(ops.Softmax(), "float16", src=(M, N)),
    "sums of narrow rows": varying(ops.Reduce("sum", axes=1), src=(Dim("m", max=90), N)),
    "softmax down": varying(ops.Softmax(0, log=True), src=(M, N)),
    "softmax of short rows": varying(ops.Softmax(), "int8", src=(N, 3)),
    "layer norm": varying(ops.LayerNorm(), src=(M, N, 21), scale=(21,)),
    "residual norm": varying(residual_norm(), **residual_shapes(B, M, 24)),
    "L2 norm": varying(ops.L2Normalize(), src=(M, ANY)),
    "group norm": varying(ops.GroupNorm(3), src=(B, LONG, 6), scale=(6,)),
    "planar group norm": varying(ops.GroupNorm(3, layout="nchw"), src=(B, 6, LONG)),
    "attention": varying(
        ops.Attention(causal=True),
        query=(2, 4, M, 13),
        key=(2, 2, ANY, 13),
        value=(2, 2, ANY, 9),
        mask=(M, ANY),
    ),
    "1-D max pool": varying(
        ops.Pool2d("max", size=(1, 3), stride=2, padding="same"), "int8", src=(B, 1, N, 21)
    ),
    "1-D average": varying(
        ops.Pool2d("avg", size=(4, 1), stride=3, padding=(1, 0), ceil_mode=True),
        src=(B, LONG, 1, 9),
    ),
    "nchw 1-D pool": varying(ops.Pool2d("avg", size=(1, 2), layout="nchw"), src=(B, 3, 1, LONG)),
    "global pool": varying(ops.Pool2d("avg"), src=(B, 3, N, 9)),
}
