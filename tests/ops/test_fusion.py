"""What is done to a graph's tasks as a whole. None of it may change a byte."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops, testing
from ..support.cases import checked_tasks
from ..support.helpers import noise

SHAPES = {"x": (2, 7, 9, 20), "w": (20, 3, 3, 20), "dw": (20, 3, 3, 1), "k": (20,), "one": ()}
CONV, DEPTHWISE, ADD = ops.Conv2d(padding=1), ops.Conv2d(padding=1, groups=20), ops.Binary("add")


@pytest.fixture
def tasks(backend):
    """Checks the graph that ends in ``result``, and gives how many tasks are left of it."""

    def tasks(builder, result, dtype="float32"):
        graph = builder.build(y=result)
        inputs = {s: (noise(*SHAPES[s]) / 4).astype(dtype) for s in graph._slots.inputs}
        return checked_tasks(backend, testing.Case(graph, inputs))

    return tasks


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("conv", "weights"), [(CONV, "w"), (DEPTHWISE, "dw")])
def test_bias_residual_and_activation_join_a_convolution(tasks, conv, weights, dtype):
    net = ops.GraphBuilder()
    first = net.add(conv, src="x", weights=weights)
    y = net.add(ADD, lhs=net.add(conv, src=first, weights=weights), rhs="k")
    y = net.add(ops.Binary("mul"), lhs="one", rhs=net.add(ADD, lhs=first, rhs=y))
    assert tasks(net, net.add(ops.Activation("relu"), src=y), dtype) == 2


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_residual_joins_a_dilated_convolution(tasks, activation):
    net = ops.GraphBuilder()
    first = net.add(ops.Softmax(), src="x")
    y = net.add(ops.Conv2d(padding=3, dilation=3), src=first, weights="w")
    y = net.add(ops.Activation(activation), src=net.add(ADD, lhs=first, rhs=y))
    assert tasks(net, y) == 2


def test_a_quantized_residual_joins_a_convolution(tasks):
    def codes(scale):
        return OutputInfo("int8", QuantizationInfo(scale, -3))

    net = ops.GraphBuilder()
    x, w = (net.add(ops.Quantize(), src=name, dst=codes(0.01)) for name in ("x", "w"))
    y = net.add(ADD, lhs=net.add(CONV, src=x, weights=w, dst=codes(0.03)), rhs=x, dst=codes(0.04))
    assert tasks(net, y) == 3


def test_a_gate_on_the_same_sums_joins_too(tasks):
    net = ops.GraphBuilder()
    y = net.add(CONV, src=net.add(ops.Softmax(), src="x"), weights="w")
    gate = net.add(ops.Activation("logistic"), src=y)
    assert tasks(net, net.add(ops.Binary("mul"), lhs=y, rhs=gate)) == 2


def test_a_chain_of_maps_is_one_across_a_reshape(tasks):
    net = ops.GraphBuilder()
    y = net.add(ops.Flatten(), src=net.add(ADD, lhs="x", rhs="k"))
    assert tasks(net, net.add(ops.Activation("tanh"), src=y)) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_rounding_joins_the_norm_before_it(tasks, dtype):
    net = ops.GraphBuilder()
    y = net.add(ops.LayerNorm(), src="x", scale="k")
    assert tasks(net, net.add(ops.Cast(dtype), src=y)) == 1


def test_a_residual_that_may_be_overwritten_stays_apart(tasks):
    net = ops.GraphBuilder()
    assert tasks(net, net.add(ADD, lhs=net.add(CONV, src="x", weights="w"), rhs="x")) == 2


@pytest.mark.parametrize("axis", [0, -1])
def test_producers_write_straight_into_a_concatenation(tasks, axis):
    net = ops.GraphBuilder()
    parts = [
        net.add(CONV, src="x", weights="w"),
        net.add(DEPTHWISE, src="x", weights="dw"),
        net.add(ops.Pool2d("max", size=3, stride=1, padding=1), src="x"),
        net.add(ADD, lhs="x", rhs="k"),
        net.add(ops.Slice(np.s_[:, ::-1]), src="x"),
    ]
    joined = net.add(ops.Concat(axis, count=5), **{f"src{n}": x for n, x in enumerate(parts)})
    assert tasks(net, net.add(ops.Softmax(), src=joined)) == 6


def test_a_part_with_another_reader_is_copied(tasks):
    net = ops.GraphBuilder()
    part = net.add(CONV, src="x", weights="w")
    joined = net.add(ops.Concat(-1), src0=part, src1=net.add(ops.Softmax(), src=part))
    assert tasks(net, joined) == 3


def test_a_slice_of_whole_rows_is_a_view(tasks):
    net = ops.GraphBuilder()
    _, second = net.add(ops.Split(2), src=net.add(ops.Softmax(), src="x"))
    assert tasks(net, net.add(CONV, src=second, weights="w")) == 2


def test_constant_parts_of_a_concatenation_survive_prepare(backend):
    net = ops.GraphBuilder()
    joined = net.add(ops.Concat(), src0=net.add(ops.Softmax(), src="k"), src1="x")
    graph = net.build(y=net.add(ops.Activation("neg"), src=joined))
    kernel = backend.configure(graph, k=TensorInfo((2,), "float32"), x=TensorInfo((1,), "float32"))
    constants = kernel.prepare(k=np.zeros(2, np.float32))
    for x in (3, 4):
        assert_array_equal(kernel(constants, x=np.float32([x])), [-0.5, -0.5, -x])


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("width", [1, 5, 10])
def test_short_rows_of_a_softmax_are_the_same_in_a_view(tasks, log, width):
    net = ops.GraphBuilder()
    y = net.add(ops.Softmax(log=log), src=net.add(ops.Reshape((-1, width)), src="x"))
    other = net.add(ops.Activation("neg"), src=net.add(ops.Reshape((-1, width)), src="x"))
    tasks(net, net.add(ops.Concat(1), src0=y, src1=other))


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_branch_in_place_leaves_the_other_its_input(backend, condition, order):
    """In only one branch is `p` the last to need `a`, so that it could take its memory."""
    nodes = [ops.Node(ops.LayerNorm(), src="a", dst="p"), ops.Node(ops.Softmax(), src="a", dst="q")]
    branches = [ops.Graph(x, outputs=["p", "q"]) for x in (nodes, nodes[::-1])][::order]
    net = ops.GraphBuilder()
    p, q = net.add(ops.If(*branches), condition="c", a=net.add(ops.Softmax(), src="x"))
    graph = net.build(y=net.add(ADD, lhs=p, rhs=q))
    case = testing.Case(graph, {"c": np.array(condition), "x": noise(3, 8)})
    testing.check_kernel(backend.configure(graph, **case.infos), case)
