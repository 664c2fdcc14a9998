"""The strategies of If and Loop, whose tolerance is that of a graph."""

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import BOOL, FLOAT32, DType, TensorInfo
from .._case import Case, strategy_for, tolerance_for
from .._strategies import tensors
from .graphs import graph_tolerance

tolerance_for(ops.If, ops.Loop)(graph_tolerance)

_WIDTH = 6


def _layer(draw: st.DrawFn, builder: ops.GraphBuilder, x: str, depth: int = 1) -> str:
    """Adds some steps that keep the shape of the matrix ``x``."""
    for step in draw(
        st.lists(st.sampled_from(["dense", "softmax", "flip", "loop"][: 3 + depth]), max_size=3)
    ):
        if step == "dense":
            x = builder.add(ops.FullyConnected("tanh"), src=x, weights="weights")
        elif step == "loop":
            inner = ops.GraphBuilder()
            body = inner.build(last=_layer(draw, inner, "first", depth - 1))
            wires = {slot: slot for slot in body._slots.inputs} | {"first": x}
            x = builder.add(ops.Loop(body, 2, carried={"first": "last"}), **wires)
        else:
            x = builder.add(
                ops.Softmax() if step == "softmax" else ops.Slice(np.s_[:, ::-1]), src=x
            )
    return builder.add(ops.Activation("tanh"), src=x)  # type: ignore[no-any-return]


def _case(
    draw: st.DrawFn, op: ops.Operator, shapes: dict[str, tuple[int, ...]], **inputs: np.ndarray
) -> Case:
    for slot, shape in (shapes | {"weights": (_WIDTH, _WIDTH)}).items():
        if slot in op._slots.inputs:
            values = draw(tensors(TensorInfo(shape, FLOAT32), extremes=False))
            # Small weights keep the turns from magnifying rounding errors.
            inputs[slot] = np.tanh(values) / _WIDTH if slot == "weights" else values
    return Case(op, inputs)


@strategy_for(ops.If, (BOOL,))
def branch(draw: st.DrawFn, dtype: DType) -> Case:
    builders = ops.GraphBuilder(), ops.GraphBuilder()
    graphs = (x.build(out=_layer(draw, x, draw(st.sampled_from("xy")))) for x in builders)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys("xy", (draw(st.integers(1, 5)), _WIDTH))
    return _case(draw, ops.If(*graphs), shapes, condition=np.array(draw(st.booleans())))


@strategy_for(ops.Loop, (FLOAT32,))
def loop(draw: st.DrawFn, dtype: DType) -> Case:
    builder, turns, shape = (
        ops.GraphBuilder(),
        draw(st.integers(0, 4)),
        (draw(st.integers(1, 5)), _WIDTH),
    )
    total = builder.add(ops.Binary("add"), lhs="state", rhs="x")
    outputs, carried = {"next": _layer(draw, builder, total), "totals": total}, {"state": "next"}
    inputs, stops = {}, draw(st.booleans())
    if stops:
        left = np.array(draw(st.integers(0, turns)))
        outputs["fewer"] = builder.add(ops.Binary("shift_right"), lhs="left", rhs="one")
        outputs["again"] = builder.add(ops.Cast("bool"), src=outputs["fewer"])
        outputs["was"] = builder.add(ops.Not(), src="goes_on")
        carried |= {"left": "fewer", "goes_on": "again"}
        inputs = {"left": left, "one": np.array(1), "goes_on": left > 0}
    op = ops.Loop(
        builder.build(**outputs),
        turns,
        carried=carried,
        scanned="x",
        condition="goes_on" if stops else None,
    )
    return _case(draw, op, {"state": shape, "x": (turns, *shape)}, **inputs)
