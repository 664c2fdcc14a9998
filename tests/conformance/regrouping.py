"""Runs the NNAPI cases that regroup, fill or invert elements."""

from functools import partial

import numpy as np

from opslib import ops
from .nnapi import Call, activation, binary


def _blocks(kind, call, **settings):
    return call.run(
        kind(call["block_shape"], layout="nchw" if call.get("nchw") else "nhwc", **settings)
    )


def _pack(call):
    parts = [name for name in call.operands if name != "axis"]
    return call.run(
        ops.Stack(call["axis"], count=len(parts)),
        **{f"src{n}": call.tensor(x) for n, x in enumerate(parts)},
    )


def _reverse(call):
    (axis,) = call["axis"]
    return call.run(ops.Slice([slice(None)] * (axis % call.output.ndim) + [slice(None, None, -1)]))


def _fill(shape, value, call):
    return [call.backend.configure(ops.Fill(shape, value, dtype=call.output.dtype))()]


def _local_response(call):
    axis, size = call.get("axis", -1), 2 * call["radius"] + 1
    op = ops.LocalResponseNorm(
        size, alpha=call["alpha"] * size, beta=call["beta"], bias=call["bias"]
    )
    (result,) = call.run(
        op, src=call.tensor("input", lambda x: np.ascontiguousarray(np.moveaxis(x, axis, -1)[None]))
    )
    return [np.moveaxis(result[0], -1, axis)]


OPERATIONS = {
    "BATCH_TO_SPACE_ND": partial(_blocks, ops.BatchToSpace),
    "CHANNEL_SHUFFLE": lambda call: call.run(ops.ChannelShuffle(call["groups"], axis=call["axis"])),
    "EMBEDDING_LOOKUP": lambda call: call.run(
        ops.Gather(), src=call.tensor("table"), indices=call.tensor("indices")
    ),
    "FILL": lambda call: _fill(call["shape"], call["value"], call),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOGICAL_AND": partial(binary, "and"),
    "LOGICAL_NOT": lambda call: call.run(ops.Not()),
    "LOGICAL_OR": partial(binary, "or"),
    "PACK": _pack,
    "RANK": lambda call: _fill((), call.tensor("input")[1].ndim, call),
    "REVERSE": _reverse,
    "SIN": partial(activation, "sin"),
    "SPACE_TO_BATCH_ND": lambda call: _blocks(ops.SpaceToBatch, call, padding=call["paddings"]),
}

NNAPI = {
    name: lambda backend, case, run=run: run(Call(backend, case))
    for name, run in OPERATIONS.items()
}
