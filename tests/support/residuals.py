"""Graphs in which a norm follows a residual sum."""

from opslib import ops, testing
from .helpers import noise

ADD = ops.Binary("add")


def residual_norm(keeps=True):
    """Normalizes ``x + skip * gain + positions``. If it ``keeps`` that sum, it is an output too."""
    net = ops.GraphBuilder()
    total = net.add(ADD, lhs="x", rhs=net.add(ops.Binary("mul"), lhs="skip", rhs="gain"))
    total = net.add(ADD, lhs=total, rhs="positions")
    y = net.add(ops.LayerNorm(), src=total, scale="scale")
    return net.build(y=y, **{"total": total} if keeps else {})


def residual_shapes(*shape):
    return {"x": shape, "skip": shape, "gain": (), "positions": shape[1:], "scale": shape[-1:]}


def residual_case(*shape, dtype="float32", keeps=True):
    shapes = residual_shapes(*shape).items()
    inputs = {slot: noise(*x, seed=n).astype(dtype) for n, (slot, x) in enumerate(shapes)}
    return testing.Case(residual_norm(keeps), inputs)
