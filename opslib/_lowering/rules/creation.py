"""The rules for tensors that are made from parameters."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32, UINT64
from opslib.ops._sliding import pair
from opslib.ops.creation import MIXING, SEED_STEP
from opslib.ops.resampling import size_pair
from ..ir.formulas.tracing import Expr, clamp, setting, where
from ..ir.plan import Plan
from ..ir.tensors import Tensor
from .dispatch import rule_for
from .elementwise import map_into, mapped
from .movement import counting, stored_number


@rule_for(ops.Fill)
def lower_fill(plan: Plan[Any], op: ops.Fill, dst: Tensor) -> None:
    words = stored_number(op.value, dst.info).reshape(1).view(f"u{dst.dtype.alignment}")
    map_into(plan, lambda x: x, [words], dst.viewed((dst.info.size, words.size), words.dtype))


def _mixed(bits: Expr) -> Expr:
    for shift, factor in MIXING:
        bits = (bits ^ bits >> shift) * setting(factor, UINT64)
    return bits


@rule_for(ops.Random)
def lower_random(plan: Plan[Any], op: ops.Random, seed: Tensor, dst: Tensor) -> None:
    def number(position: Expr, key: Expr) -> Expr:
        bits = _mixed(key + (position.to(UINT64) + 1) * setting(SEED_STEP, UINT64))
        draw, turn = (x.to(INT32).to(FLOAT32) * 2.0**-24 for x in (bits >> 40, bits & 2**24 - 1))
        if op.distribution == "normal":
            # This is the Box-Muller transform.
            draw = ((1 - draw).apply("log") * -2).apply("sqrt") * (turn * math.tau).apply("cos")
        value = draw * setting(op.scale, FLOAT32) + setting(op.offset, FLOAT32)
        highest = setting(op._highest(), FLOAT32)
        return where(value > highest, highest, value).to(dst.dtype)

    key = mapped(plan, _mixed, seed.viewed((), UINT64))
    map_into(plan, number, [counting(plan, dst.info.size), key], dst.viewed((dst.info.size,)))


@rule_for(ops.PriorBoxes)
def lower_prior_boxes(plan: Plan[Any], op: ops.PriorBoxes, dst: Tensor) -> None:
    (height, width), steps, image = size_pair(op.plane), op._steps(), pair(op.image)
    halves = np.array(op._sides()) / 2 / image[::-1]
    corners = np.hstack([-halves, halves]).ravel()
    # The first of these has the step down in the lanes of y, and the second that across in x's.
    down, across = (
        np.resize(np.eye(2)[1 - n] * steps[n] / image[n], corners.size) for n in range(2)
    )

    def corner(row: Expr, column: Expr, down: Expr, across: Expr, reach: Expr) -> Expr:
        y, x = (cell.to(FLOAT32) + setting(op.offset, FLOAT32) for cell in (row, column))
        return (
            clamp(y * down + x * across + reach, 0, 1) if op.clip else y * down + x * across + reach
        )

    cells = counting(plan, height).viewed((height, 1, 1)), counting(plan, width).viewed((width, 1))
    tables = (x.astype(FLOAT32) for x in (down, across, corners))
    boxes = dst.viewed((height, width, corners.size))
    map_into(plan, corner, [*cells, *tables], boxes)
    variances = np.resize(np.array(op.variances, FLOAT32), corners.size)
    map_into(plan, lambda x: x, [variances], boxes.shifted(boxes.info.size))
