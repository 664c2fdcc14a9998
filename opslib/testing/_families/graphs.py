"""The strategy and the tolerance of graphs."""

from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import FLOAT32, DType, TensorInfo, kind_of
from .._case import Case, strategy_for, tolerance_for
from .._strategies import tensors
from .intervals import Interval, magnitude, within

# Every step keeps this shape, so that any tensor may feed any slot, and a run compiles little.
_SIDE = 6
_SHAPE = (1, _SIDE, _SIDE, _SIDE)
_CONSTANTS = {"weights": (_SIDE, 3, 3, _SIDE), "gains": (_SIDE,)}


def _graph(draw: st.DrawFn, depth: int) -> ops.Graph:
    builder, names = ops.GraphBuilder(), ["x", "y"]

    def pick() -> str:
        return draw(st.sampled_from(names[::-1]))

    steps = ["tanh", "add", "view", "conv", "softmax", "norm", "permute", "copy", "join", "gain"]
    steps += ["nested"] * depth
    for step in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=7)):
        if step == "add":
            result = builder.add(ops.Binary("add"), lhs=pick(), rhs=pick())
        elif step == "view":
            result = builder.add(ops.Reshape(_SHAPE), src=builder.add(ops.Flatten(), src=pick()))
        elif step == "conv":
            conv = ops.Conv2d(padding="same", activation="tanh")
            result = builder.add(conv, src=pick(), weights="weights")
        elif step == "gain":
            result = builder.add(ops.Binary("mul"), lhs=pick(), rhs="gains")
        elif step == "join":
            axis, start = draw(st.sampled_from([3, 1])), draw(st.sampled_from([2, _SIDE]))
            both = builder.add(ops.Concat(axis), src0=pick(), src1=pick())
            middle = ops.Slice([slice(None)] * axis + [slice(start, start + _SIDE)])
            result = builder.add(middle, src=both)
        elif step == "nested":
            inner = _graph(draw, depth - 1)
            wires = {slot: slot if slot in _CONSTANTS else pick() for slot in inner._slots.inputs}
            result = builder.add(inner, **wires)
        else:
            unary = {
                "tanh": ops.Activation("tanh"),
                "softmax": ops.Softmax(),
                # A large epsilon keeps it from magnifying rounding errors.
                "norm": ops.LayerNorm(epsilon=1),
                "copy": ops.Activation(),
            }
            result = builder.add(unary.get(step, ops.Permute((0, 3, 1, 2))), src=pick())
        names += result if isinstance(result, tuple) else [result]

    others = draw(st.lists(st.sampled_from(names[2:]), max_size=2))
    return builder.build(**{f"out{n}": name for n, name in enumerate([names[-1], *others])})


@strategy_for(ops.Graph, (FLOAT32,))
def graph(draw: st.DrawFn, dtype: DType) -> Case:
    op = _graph(draw, depth=1)
    inputs = {}
    for slot in op._slots.inputs:
        shape = _CONSTANTS.get(slot, _SHAPE)
        # Small weights keep a chain of convolutions from magnifying rounding errors.
        scale = 2**-6 if slot in _CONSTANTS else 1
        inputs[slot] = draw(tensors(TensorInfo(shape, dtype), extremes=False)) * scale
    return Case(op, inputs)


GRAPH_ERROR = 1e-4


@tolerance_for(ops.Graph)
def graph_tolerance(case: Case, slot: str) -> Interval | None:
    expected = case.expected[slot]
    if kind_of(expected.dtype) != "f":
        return within(case, slot, 1) if case.infos[slot].quantization else None
    share = GRAPH_ERROR if expected.dtype.itemsize > 2 else 50 * GRAPH_ERROR
    return within(case, slot, share * float(magnitude(expected).max(initial=1)))
