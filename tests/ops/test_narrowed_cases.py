"""Every draw of a narrowed strategy fits, and the rest of it still varies."""

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from opslib import ConfigError, Dim, cpu, ops, testing

C = Dim("c", max=40)
DEPTHWISE = {"parameters": {"groups": C}, "shapes": {"weights": (C, 3, 3, 1)}}


def drawn(strategy, count=40):
    found = []
    settings(max_examples=count, database=None, phases=[Phase.generate])(
        given(strategy)(lambda case: found.append(case))
    )()
    assert len(found) == count
    return found


@pytest.mark.slow
def test_a_depthwise_3x3_convolution():
    found = drawn(testing.cases(ops.Conv2d, **DEPTHWISE), 100)
    for case in found:
        assert case.infos["weights"].shape == (case.op.groups, 3, 3, 1)
        assert case.infos["src"].shape[3] == case.op.groups
    for feature in (
        lambda case: case.op.groups,
        lambda case: case.op.stride,
        lambda case: case.op.padding,
        lambda case: case.infos["src"].shape[1:3],
        lambda case: (case.infos["src"].dtype, "bias" in case.inputs),
    ):
        assert len(set(map(feature, found))) >= 5


@pytest.mark.slow
def test_narrowed_cases_serve_the_whole_suite():
    testing.check_backend(cpu, testing.cases(ops.Conv2d, **DEPTHWISE), examples=10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "parameters", "shapes"),
    [
        (ops.Conv2d, {"stride": (2, 2), "groups": 2}, {"weights": (16, 5, 5, 3), "bias": (16,)}),
        (ops.Conv2d, {"layout": "nchw"}, {"src": (1, 3, 9, None), "bias": None}),
        (ops.Conv2d, {}, {"weights": (7, 3, 3, 1), "src": (None, None, None, 7)}),
        (ops.Conv2d, {"padding": ((0, 0), (1, 2)), "dilation": (1, 1)}, {}),
        (ops.Pool2d, {"kind": "max", "size": (2, 2), "stride": (2, 2)}, {}),
        (ops.FullyConnected, {"activation": None}, {"weights": (8, 12)}),
        (ops.MatMul, {"transpose_rhs": False}, {"lhs": (4, None), "rhs": (None, 5)}),
        (ops.Softmax, {"axis": -1, "log": False}, {"src": (None, 1000)}),
        (ops.Attention, {"causal": True}, {"query": (2, 8, None, 64)}),
        (ops.Binary, {"kind": "add"}, {"lhs": (3, 1), "rhs": (None,)}),
        (ops.Gather, {"axis": 0}, {"src": (3, 5)}),
        (ops.LayerNorm, {}, {"src": (2, 768), "scale": (768,)}),
        (ops.Reduce, {"kind": "max"}, {"src": (4, 5)}),
        (ops.Activation, {"function": "gelu"}, {}),
        (ops.Softmax, {"axis": 3}, {}),
        (ops.Concat, {"axis": 2}, {}),
        (ops.Reduce, {"axes": (1, 2)}, {}),
        (ops.Lstm, {}, {"src": (5, 1, 16)}),
    ],
)
def test_every_draw_fits(kind, parameters, shapes):
    for case in drawn(testing.cases(kind, parameters=parameters, shapes=shapes)):
        assert {name: getattr(case.op, name) for name in parameters} == parameters
        assert cpu.validate(case.op, **case.infos)
        for slot, shape in shapes.items():
            sizes = zip(shape, case.inputs[slot].shape, strict=True) if shape else ()
            assert all(wanted in (None, size) for wanted, size in sizes)
            assert (slot in case.inputs) == (shape is not None)


def test_a_strategy_may_stand_for_a_parameter_or_a_size():
    wanted = {"parameters": {"axis": st.sampled_from([0, 1])}, "shapes": {"src": (st.just(2), 3)}}
    case = find(testing.cases(ops.Softmax, **wanted), lambda case: case.op.axis == 1)
    assert case.inputs["src"].shape == (2, 3)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"parameters": {"strides": 2}}, "no parameter 'strides'"),
        ({"shapes": {"weight": (1, 1, 1, 1)}}, "did you mean 'weights'"),
        ({"shapes": {"src": 5}}, "a sequence of sizes"),
        ({"shapes": {"src": (1, 2), "weights": (1, 1, 1, 1)}}, "src must be of rank 4"),
    ],
)
def test_what_cannot_be_drawn_is_explained(wanted, message):
    with pytest.raises(ConfigError, match=message):
        drawn(testing.cases(ops.Conv2d, dtypes=["float32"], **wanted), 1)
