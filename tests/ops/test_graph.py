"""Building graphs, and what the planner makes of them."""

import numpy as np
import pytest

from opslib import ConfigError, OutputInfo, QuantizationInfo, cpu, ops, testing
from opslib.cpu._runtime import loader
from opslib.ops import Graph, GraphBuilder, Node
from ..support.helpers import floats, noise

TANH, ADD = ops.Activation("tanh"), ops.Binary("add")


def chain(*operators):
    net, x = GraphBuilder(), "x"
    for op in operators:
        x = net.add(op, src=x)
    return net.build(y=x)


def test_slots_are_the_names_that_nobody_writes_or_reads(backend):
    graph = Graph([Node(TANH, src="a", dst="t"), Node(ADD, lhs="t", rhs="b", dst="sum")])
    kernel = backend.configure(graph, a=floats(3), b=floats(1))
    assert (kernel.inputs, kernel.outputs) == (("a", "b"), ("sum",))
    np.testing.assert_allclose(
        kernel(a=noise(3), b=noise(1)), np.tanh(noise(3)) + noise(1), atol=1e-6
    )
    assert graph == Graph(list(graph.nodes), outputs="sum")
    assert repr(graph) == "Graph(2 nodes, 'a', 'b' -> 'sum')"


@pytest.mark.parametrize(
    "name", ["self", "op", "plan", "graph", "window", "a b/c:0", '"; ret void', "ü"]
)
def test_any_text_is_a_name(backend, name):
    case = testing.Case(Graph([Node(TANH, src=name, dst=f"{name}!")]), {name: noise(5)})
    testing.check_kernel(backend.configure(case.op, **case.infos), case)


def test_quantizations_come_from_nodes_and_from_output_slots(backend):
    net = GraphBuilder()
    codes = net.add(ops.Quantize(), src="x", dst=OutputInfo("int8", QuantizationInfo(0.5)))
    graph = net.build(y=net.add(ADD, lhs=codes, rhs=codes))
    with pytest.raises(ConfigError, match=r"Graph: node 1, .*Binary: dst must be"):
        backend.configure(graph, x=floats(2))
    kernel = backend.configure(graph, x=floats(2), y=OutputInfo("uint8", QuantizationInfo(0.25, 9)))
    assert kernel(x=np.float32([1.1, -0.4])).tolist() == [17, 5]


def test_outputs_may_repeat_a_tensor_or_an_input(backend):
    graph = Graph([Node(TANH, src="x", dst="t")], outputs={"a": "t", "b": "t", "c": "x"})
    case = testing.Case(graph, {"x": noise(40)})
    kernel = backend.configure(graph, **case.infos)
    assert kernel.in_place == (("x", "c"),)
    testing.check_kernel(kernel, case)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graph([]), "one or more Node"),
        (lambda: Node(TANH, src="x"), "dst must be wired to a tensor's name"),
        (lambda: Node(TANH, src=noise(1), dst="y"), "src must be wired to a tensor's name"),
        (lambda: Node(TANH, scr="x", dst="y"), "did you mean 'src'"),
        (lambda: GraphBuilder().add("relu", src="x"), "needs an operator"),
        (lambda: Graph([Node(TANH, src="x", dst="x")]), "'x', which is already read"),
        (lambda: Graph([Node(TANH, src="x", dst="y")] * 2), "'y', which is already written"),
        (lambda: Graph([Node(TANH, src="x", dst="y")], outputs=["z"]), "among 'y', got 'z'"),
        (lambda: Graph([Node(TANH, src="x", dst="y")], outputs=["x"]), "differ from"),
        (lambda: Graph([Node(TANH, src="workspace", dst="y")]), "reserved"),
    ],
)
def test_bad_wiring_names_its_cause(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_graph_that_doubles_by_nesting_is_refused_early():
    def nest(times):
        graph = chain(TANH)
        for _ in range(times):
            graph = Graph([Node(graph, x="x", y="t"), Node(graph, x="t", y="y")])

    with pytest.raises(ConfigError, match="at most 100000 in all"):
        nest(40)


def test_reshapes_are_views(backend):
    graph = chain(ops.Reshape((10, -1)), TANH, ops.Activation(), ops.Flatten(0))
    kernel = backend.configure(graph, x=floats(1000))
    assert kernel.workspace_size == 0
    assert kernel.in_place == (("x", "y"),)


def test_element_wise_steps_go_in_place_and_others_take_turns():
    tensor = floats(64, 64)
    in_place = cpu.configure(chain(*[TANH, ops.Softmax()] * 5), x=tensor)
    alternating = cpu.configure(chain(*[ops.Permute((1, 0)), ops.Softmax()] * 5), x=tensor)
    assert in_place.workspace_size // tensor.nbytes == 1
    assert alternating.workspace_size // tensor.nbytes == 2


def test_an_input_that_is_read_late_cannot_be_overwritten_early(backend):
    nodes = [Node(TANH, src="x", dst="early"), Node(ADD, lhs="x", rhs="early", dst="late")]
    kernel = backend.configure(Graph(nodes, outputs=["early", "late"]), x=floats(9))
    assert kernel.in_place == (("x", "late"),)


def test_a_run_is_one_native_call(monkeypatch):
    kernel = cpu.configure(chain(TANH, ops.Permute((1, 0)), ops.Softmax()), x=floats(4, 5))
    calls, native = [], loader.runtime()
    counted = native._replace(run=lambda *arguments: calls.append(native.run(*arguments)))
    monkeypatch.setattr(loader, "_started", [counted])
    np.testing.assert_allclose(kernel(x=noise(4, 5)).sum(axis=1), 1, rtol=1e-6)
    assert len(calls) == 1


def test_a_window_still_covers_everything_when_the_last_step_is_prepared_away(backend):
    nodes = [
        Node(TANH, src="x", dst="y"),
        Node(TANH, src="constant", dst="folded"),
        Node(ADD, lhs="folded", rhs="empty", dst="nothing"),
    ]
    inputs = {"x": noise(999), "constant": noise(1), "empty": noise(0)}
    case = testing.Case(Graph(nodes), inputs)
    kernel, y = backend.configure(case.op, **case.infos), np.zeros(999, np.float32)
    pack = {"x": inputs["x"], "empty": noise(0), "y": y, "nothing": noise(0)}
    kernel.run_op(kernel.prepare(constant=noise(1)), pack, window=kernel.window)
    np.testing.assert_allclose(y, case.expected["y"], rtol=1e-6)


def test_an_outputs_quantization_reaches_back_through_reshapes(backend):
    graph = chain(ops.Quantize(), ops.Flatten(), ops.Reshape(-1))
    kernel = backend.configure(graph, x=floats(2, 1), y=OutputInfo("uint8", QuantizationInfo(0.5)))
    assert kernel(x=np.float32([[1], [3]])).tolist() == [2, 6]
