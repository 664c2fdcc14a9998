"""What is past a limit is refused early, and what is within one costs no more than its work."""

import cProfile
import itertools
import pstats
import tracemalloc

import numpy as np
import onnx
import pytest

from opslib import (
    ConfigError,
    ModelError,
    QuantizationInfo,
    TensorInfo,
    cpu,
    interop,
    ops,
    reference,
)
from opslib._lowering.planning import memory as schedule
from opslib.cpu._codegen import compiler
from ..support.cpu_samples import plan_of
from ..support.helpers import floats, noise, python, run
from ..support.onnx_models import parsed


def effort(work):
    """The function calls and the peak bytes that it takes. Unlike times, these repeat."""
    profile = cProfile.Profile()
    tracemalloc.start()
    try:
        profile.runcall(work)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return np.array([pstats.Stats(profile).total_calls, peak])


def nested(depth, copies):
    op = ops.Activation("relu")
    for _ in range(depth):
        wires = ["src", *"abcdefgh"[: copies - 1], "dst"]
        op = ops.Graph([ops.Node(op, src=a, dst=b) for a, b in itertools.pairwise(wires)])
    return op


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: floats(*[1] * 17), "at most 16"),
        (lambda: floats(2**44 + 1), "2\\*\\*46 bytes"),
        (lambda: floats(2**32, 2**32), "2\\*\\*46 bytes"),
        (lambda: TensorInfo(range(10**30), "f"), "items long"),
        (lambda: cpu.configure(ops.Tile([2**31 - 1] * 2), src=floats(2, 2)), "2\\*\\*46 bytes"),
        (lambda: cpu.configure(ops.Resize(2**30), src=floats(1, 1, 1, 1)), "size"),
        (lambda: ops.Conv2d(stride=2**31), "stride"),
        (lambda: ops.Concat(count=4097), "4096"),
        (lambda: nested(65, 1), "64 deep"),
        (lambda: nested(40, 2), "100000"),
    ],
)
def test_refusals_take_little(build, message):
    def refuse():
        with pytest.raises(ConfigError, match=message):
            build()

    assert (effort(refuse) < (200_000, 2**21)).all()


@pytest.mark.parametrize("rounding", ["float", "double"])
def test_one_scale_for_two_billion_filters_stays_one(rounding):
    def codes(*shape):
        return TensorInfo(shape, "int8", QuantizationInfo(0.5))

    def plan():
        infos = {"src": codes(1, 4), "weights": codes(2**31, 4), "dst": codes(1, 2**31)}
        assert cpu.validate(ops.FullyConnected(rounding=rounding), **infos)

    plan()
    assert (effort(plan) < (200_000, 2**21)).all()


def test_a_dilated_window_is_planned_without_a_visit_to_each_tap():
    def plan():
        infos = {"src": floats(1, 1, 8, 2), "weights": floats(4, 1, 10**6, 2)}
        assert plan_of(ops.Conv2d(padding="same", dilation=2), infos, "avx2").steps

    plan()
    assert (effort(plan) < (200_000, 2**21)).all()


@pytest.mark.parametrize("op", ["BroadcastTo((2**20, 2**20, 4))", "ComputeAnchors((2**31 - 1, 1))"])
def test_an_output_or_a_table_that_no_memory_holds(op):
    code = f"""
        import resource
        import numpy as np
        from opslib import OpslibError, TensorInfo, cpu, ops

        resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
        src = np.zeros((1, 4), np.float16)
        try:
            cpu.configure(ops.{op}, src=TensorInfo.of(src))(src=src)
        except OpslibError as error:
            print(isinstance(error, MemoryError), error)
    """
    assert python(code).startswith("True cannot allocate")


def test_functions_that_double_at_each_level_are_refused_unexpanded(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 18, "f": 1]> g (float[2] x) => (y) { y = f.F40(x) }'
    heading = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    text += f"{heading} F0 (x) => (y) {{ y = Neg(x) }}"
    for n in range(40):
        text += f"{heading} F{n + 1} (x) => (y) {{ a = f.F{n}(x) y = f.F{n}(a) }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")

    def refuse():
        with pytest.raises(ModelError, match="100000"):
            interop.load(tmp_path / "model.onnx").bind(cpu)

    assert (effort(refuse) < (200_000, 2**25)).all()


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = np.full((2**21 + 1, 1024), -1, np.int8)
    x[-1, 5], info = 127, TensorInfo.of(x, QuantizationInfo(1))

    def result(op, **others):
        infos = {slot: TensorInfo.of(array) for slot, array in others.items()}
        return cpu.configure(op, src=TensorInfo.of(x), **infos)(src=x, **others)

    assert result(ops.Gather(), indices=np.int32([-1]))[0, 5] == 127
    assert result(ops.Slice([slice(None), slice(5, 6)]))[-2:, 0].tolist() == [-1, 127]
    assert cpu.configure(ops.Reduce("max"), src=info)(src=x) == 127
    weights = np.eye(1, 1024, 5, np.int8)
    assert result(ops.FullyConnected(), weights=weights)[-2:, 0].tolist() == [-1, 127]
    flat = x.reshape(-1)
    cpu.configure(ops.Activation("neg"), src=TensorInfo.of(flat)).run_op({"src": flat, "dst": flat})
    assert (x[:-1].min(), x[-1, 5], x[-1, -1]) == (1, -127, 1)
    cpu.configure(ops.Softmax(), src=info).run_op({"src": x, "dst": x})
    assert x[-1].tolist() == [-128] * 1024


def chain(count):
    kinds = ops.Softmax(), ops.Activation("tanh"), ops.Activation("abs")
    return [ops.Node(kinds[n % 3], src=f"t{n}", dst=f"t{n + 1}") for n in range(count)]


def element_wise(count):
    return [ops.Node(ops.Activation("abs"), src=f"t{n}", dst=f"t{n + 1}") for n in range(count)]


def layers(count):
    op = ops.FullyConnected()
    return [ops.Node(op, src=f"t{n}", weights=f"w{n}", dst=f"t{n + 1}") for n in range(count)]


def fan(count):
    """All of its tensors are alive at once."""
    branches = [ops.Node(ops.Softmax(), src="t0", dst=f"b{n}") for n in range(count // 2)]
    sums = [
        ops.Node(ops.MatMul(), lhs=f"t{n}", rhs=f"b{n}", dst=f"t{n + 1}") for n in range(count // 2)
    ]
    return branches + sums


def many_outputs(count):
    sums = (ops.Node(ops.Reduce("sum"), src=f"t{n}", dst=f"y{n}") for n in range(count // 2))
    return [*layers(count // 2), *sums]


def test_crowded_temporaries_never_share_bytes():
    rng, blocks = np.random.default_rng(0), []
    for first in range(400):
        blocks.append(schedule._Block(64 * rng.integers(0, 9), first, first + rng.integers(0, 300)))
    assert schedule._is_crowded(blocks)
    size = schedule._pack_in_order(blocks)
    assert size < 0.7 * sum(block.nbytes for block in blocks)
    users = np.zeros((700, size // 64))
    for x in blocks:
        users[x.first : x.last + 1, x.offset // 64 : (x.offset + x.nbytes) // 64] += 1
    assert users.max() == 1
    assert users.sum() == sum(x.nbytes // 64 * (x.last + 1 - x.first) for x in blocks)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [chain, element_wise, layers, fan, many_outputs])
def test_ten_times_the_nodes(nodes):
    def configure_and_run(count):
        graph = ops.Graph(nodes(count))
        kernel = cpu.configure(graph, **dict.fromkeys(graph._slots.inputs, floats(4, 4)))
        first, *rest = kernel.inputs
        kernel(kernel.prepare(**dict.fromkeys(rest, noise(4, 4))), {first: noise(4, 4)})

    # Compiling comes first, since it depends on the kinds of steps and not on their number.
    for count in (240, 2400):
        configure_and_run(count)
    usual, large = (effort(lambda count=count: configure_and_run(count)) for count in (240, 2400))
    assert (large < 12 * usual).all(), large / usual


@pytest.mark.slow
def test_ten_times_the_nodes_in_a_model(tmp_path):
    def bind(count):
        steps = (
            f"c{n} = Conv(t{n}, w) r{n} = Relu(c{n}) t{n + 1} = Add(r{n}, t{n})"
            for n in range(count)
        )
        text = f"g (float[1, 2, 3, 3] t0) => (t{count}) {{ {' '.join(steps)} }}"
        onnx.save(parsed(text, w=noise(2, 2, 1, 1)), tmp_path / "model.onnx")
        interop.load(tmp_path / "model.onnx").bind(cpu)

    bind(5)
    usual, large = (effort(lambda count=count: bind(count)) for count in (40, 400))
    assert (large < 12 * usual).all(), large / usual


@pytest.mark.parametrize(
    ("op", "others"),
    [
        (ops.Conv2d(padding=1), {"weights": floats(64, 3, 3, 64)}),
        (ops.Pool2d("avg", size=3), {}),
        (ops.Softmax(1), {}),
        (ops.Resize((99, 99)), {}),
        (ops.Reduce("sum"), {}),
    ],
    ids=str,
)
def test_ten_times_the_tensor_takes_no_more_planning_and_workspace_than_its_share(op, others):
    def workspace(height):
        return cpu.configure(op, src=floats(1, height, 224, 64), **others).workspace_size

    assert workspace(2240) <= 10 * workspace(224)
    usual, large = (effort(lambda height=height: workspace(height)) for height in (224, 2240))
    assert (large < 2 * usual).all()


@pytest.mark.parametrize("size", [9, 65537, 2**31 - 1])
@pytest.mark.parametrize(("kind", "fold"), [("max", np.max), ("avg", np.mean)])
def test_taps_that_only_see_padding_cost_nothing(backend, kind, fold, size):
    op, x = ops.Pool2d(kind, size=size, stride=1, padding="same"), noise(1, 4, 5, 3)
    expected = np.broadcast_to(fold(x, axis=(1, 2)), x.shape)
    for result in (run(backend, op, src=x), reference.run(op, {"src": x})["dst"]):
        np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "src", "weights"),
    [
        (ops.Conv2d(10_000), (1, 1, 1_000_000, 1), (32, 1, 3, 1)),
        (ops.Conv2d((2**31 - 1, 1)), (1, 1, 100_000, 3), (32, 1, 3, 3)),
        (ops.Conv2d(64), (1, 1024, 1024, 3), (32, 3, 3, 3)),
    ],
)
def test_code_does_not_grow_with_a_stride(op, src, weights):
    plan = plan_of(op, {"src": floats(*src), "weights": floats(*weights)}, "avx2")
    assert compiler.assembly(plan.steps[-1].routine.emit, plan.target).count("prefetch") < 30


def test_code_does_not_grow_with_the_pitch_of_an_output():
    product = ops.Node(ops.FullyConnected(), src="x", weights="w", dst="y")
    graph = ops.Graph([product, ops.Node(ops.Concat(1), src0="y", src1="z", dst="dst")])
    infos = {"x": floats(10**5, 4), "w": floats(16, 4), "z": floats(10**5, 10**6)}
    plan = plan_of(graph, infos, "avx2")
    for step in plan.steps:
        assert compiler.assembly(step.routine.emit, plan.target).count("prefetch") < 300
