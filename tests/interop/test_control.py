"""ONNX models that branch, loop, draw, or work sizes out from their data."""

import copy
import pickle

import numpy as np
import pytest

from opslib import ModelError, OutOfRangeError, PackError, cpu, interop
from ..support.helpers import noise
from ..support.onnx_models import model_of, parsed, program, result_of, run_in_onnxruntime


def agree(model, bound, *inputs, atol=1e-5):
    for ours, theirs in zip(bound(*inputs), run_in_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol, strict=True)


def loaded(model):
    return interop.load(model.SerializeToString())


def test_a_branch_on_the_data_runs_inside_one_kernel(backend):
    model = parsed(
        """g (float[N, 4] x) => (y) { s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
        y = If(c) <then_branch = a () => (p) { p = MatMul(x, w) },
                   else_branch = b () => (q) { r = Relu(x) q = Sub(r, s) }> }""",
        zero=np.array(0, np.float32),
        w=noise(4, 4),
    )
    bound = loaded(model).bind(backend)
    for x in noise(3, 4), -noise(3, 4), noise(9, 4), -noise(9, 4):
        agree(model, bound, x)
    assert len(bound._bindings) == 1
    assert "branch" in bound.kernel.algorithm


def test_branches_of_different_shapes_get_a_binding_each(backend):
    model = parsed(
        """g (float[99] x) => (y) { s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
        y = If(c) <then_branch = a () => (p) { p = Concat<axis=0>(x, x) },
                   else_branch = b () => (q) { q = Neg(x) }> }""",
        zero=np.array(0, np.float32),
    )
    bound = loaded(model).bind(backend)
    for sign in 1, -1, 2, -2:
        agree(model, bound, sign * noise(99))
    assert len(bound._bindings) == 2


HALVING = """g (float[3] x, float limit) => (y, float[?, 3] all) {
    y, all = Loop(, yes, x)
    <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] u, float[3] k) {
        u = Mul(v, half) k = Identity(v) m = ReduceMax<keepdims=0>(u) d = Greater(m, limit) }> }"""


def test_a_loop_stops_on_its_data_and_never_hangs(backend):
    model = parsed(HALVING, yes=np.array(True), half=np.array(0.5, np.float32))
    bound, x = loaded(model).bind(backend), np.float32([1, 900, 3])
    for limit in 10, 0.01, 5000:
        agree(model, bound, x, np.array(limit, np.float32))
    assert len(bound._bindings) == 1
    if isinstance(backend, cpu.Backend):
        with pytest.raises(OutOfRangeError, match="65536 turns"):
            bound(x, np.array(-1, np.float32))


def test_a_loop_whose_shapes_grow_is_written_out():
    model = parsed(
        """g (float[2] x, int64 n) => (y) { y = Loop(n, yes, x)
        <body = b (int64 i, bool c, float[?] v)
        => (bool d, float[?] u) { u = Concat<axis=0>(v, x) d = Identity(c) }> }""",
        yes=np.array(True),
    )
    bound = loaded(model).bind(cpu)
    for turns in 2, 0, 5:
        agree(model, bound, noise(2), np.array(turns))
    with pytest.raises(ModelError, match="at most 1024 turns"):
        bound(noise(2), np.array(10**9))


def test_one_binding_serves_every_count_of_nonzero(backend):
    model = parsed(
        """g (float[N, 5] x) => (y, z) { c = Greater(x, one) i = NonZero(c) t = Transpose(i)
        y = GatherND(x, t) e = Exp(y) z = ScatterND(x, t, e) }""",
        one=np.array(1, np.float32),
    )
    bound = loaded(model).bind(backend)
    for x in noise(7, 5), noise(30, 5, seed=1), noise(2, 5) * 0, noise(4, 5) + 9:
        agree(model, bound, x, atol=0.05)
    assert len(bound._bindings) == 1
    agree(model, pickle.loads(pickle.dumps(loaded(model).bind(cpu))), noise(7, 5))
    with pytest.raises(ModelError, match="no one kernel"):
        _ = bound.kernel


def test_a_predicted_length_is_bound_again_only_beyond_its_room():
    model = parsed(
        """g (float[N] x) => (y) { c = Ceil(x) s = ReduceSum<keepdims=0>(c) n = Cast<to=7>(s)
        r = Range(zero, n, one) y = Mul(r, r) }""",
        zero=np.array(0),
        one=np.array(1),
    )
    bound = loaded(model).bind(cpu)
    for length, bindings in (3, 1), (90, 1), (2000, 2), (5, 2):
        agree(model, bound, np.full(length, 1.5, np.float32))
        assert len(bound._bindings) == bindings


def test_suppression_takes_any_number_of_boxes(backend):
    model = parsed(
        "g (float[2, N, 4] b, float[2, 3, N] s) => (y)"
        "{ y = NonMaxSuppression(b, s, k, iou, least) }",
        k=np.int64([9]),
        iou=np.float32([0.2]),
        least=np.float32([0.1]),
    )
    bound = loaded(model).bind(backend)
    for count in 40, 3, 77:
        agree(model, bound, noise(2, count, 4), noise(2, 3, count))
    assert len(bound._bindings) == 1


def test_draws_follow_the_state():
    bound = model_of(
        "(float[50] x) => (a, b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }"
    ).bind(cpu)
    inputs, state = {"x": noise(50)}, bound.new_state()
    first, saved = bound.run(inputs, state=state), copy.deepcopy(state)
    assert not np.array_equal(first["a"], first["b"])
    np.testing.assert_array_equal(bound(noise(50))[0], first["a"])
    second = bound.run(inputs, state=state)["a"]
    assert not np.isin(second, [*first.values()]).any()
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(bound)).run(inputs, state=dict(saved))["a"], second
    )
    with pytest.raises(PackError, match="has no state 'other'"):
        bound.run(inputs, state={"other": noise(1)})


def test_bernoulli_gives_ones_with_the_given_probability():
    assert result_of(
        "y = Bernoulli(p)", {"p": np.full(9999, 0.2, np.float32)}
    ).mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    "equation",
    [
        "bij,bjk->bik",
        "ij,kj",
        "...ii->...i",
        "i,j->ji",
        "abc,cd,bd->a",
        "bhqd, bhkd -> bhkq",
        "ij->",
    ],
)
def test_einsum(equation):
    terms = equation.partition("->")[0].replace("...", "z").split(",")
    inputs = {
        f"x{n}": noise(*(2 + ord(x) % 3 for x in term.strip()), seed=n)
        for n, term in enumerate(terms)
    }
    ours = result_of(f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs)
    np.testing.assert_allclose(ours, np.einsum(equation, *inputs.values()), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "node",
    [
        "LSTM<input_forget=1, clip=0.7,",
        "GRU<linear_before_reset=1,",
        'GRU<activations=["HardSigmoid", "Softsign", "Sigmoid", "Relu"],',
    ],
)
def test_recurrent_layers_agree_at_any_length(backend, node):
    rows, extra = (28, ", h, p") if "LSTM" in node else (21, "")
    model = parsed(
        f"""g (float[T, 3, 5] x, int32[3] n) => (y, last)
        {{ y, last = {node} hidden_size=7,
        direction="bidirectional">(x, w, r, b, n, h{extra}) }}""",
        w=noise(2, rows, 5) / 2,
        r=noise(2, rows, 7) / 4,
        b=noise(2, 2 * rows),
        h=noise(2, 3, 7),
        p=noise(2, 21),
    )
    bound = loaded(model).bind(backend)
    for steps in 4, 9:
        agree(model, bound, noise(steps, 3, 5), np.int32([steps, 1, 3]))
    assert len(bound._bindings) == 1


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_dynamically_quantized_lstm(backend, dtype):
    zeros, inputs = np.full(2, 128 * (dtype == "uint8"), dtype), {"x": noise(4, 2, 5)}
    w, r = (((noise(2, depth, 28) * 20).clip(-60, 60) + zeros[0]).astype(dtype) for depth in (5, 7))
    body = """y = com.microsoft.DynamicQuantizeLSTM<hidden_size=7, direction="bidirectional">
        (x, w, r, , , , , , s, z, s, z)"""
    model = program(body, inputs, w=w, r=r, s=np.float32([0.01, 0.02]), z=zeros)
    agree(model, loaded(model).bind(backend), inputs["x"], atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "scale"),
    [
        ('mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"', 3),
        ('mode="linear"', 4),
        ('mode="linear"', 0.25),
    ],
)
def test_a_length_that_varies_is_resized_by_one_binding(mode, scale):
    model = parsed(
        f"g (float[1, 3, N] x) => (y) {{ y = Resize<{mode}>(x, , s) }}", s=np.float32([1, 1, scale])
    )
    bound = loaded(model).bind(cpu)
    for length in 8, 36, 20:
        agree(model, bound, noise(1, 3, length))
    assert len(bound._bindings) == 1


NUMBERS = {
    "zero": np.array(0, np.float32),
    "one": np.array(1, np.float32),
    "yes": np.array(True),
    "three": np.array(3),
    "first": np.int64([0]),
}


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, first, n)",
        "y = Tile(x, n)",
        "y, i = TopK(x, n)",
        "d = Add(n, three) v = Concat<axis=0>(first, d) y = OneHot(f, d, v)",
        """y = Loop(three, yes) <body = b (int64 i, bool c) => (bool d, float k) {
        d = Identity(c) k = Gather(x, i) }>""",
        """p = Compress(x, g) m = Size(p) y = Loop(m, yes, x) <body =
        b (int64 i, bool c, float[?] v) => (bool d, float[?] u) {
        d = Identity(c) k = Gather(p, i) q = Unsqueeze(k, first) u = Concat<axis=0>(v, q) }>""",
        """go = Unsqueeze(yes, first) y = Loop(three, go) <body =
        b (int64 i, bool[1] c) => (bool[1] d, bool[1] k) { d = Identity(c) k = Not(c) }>""",
    ],
)
def test_a_model_of_fixed_shapes_follows_its_data(body):
    start = "g = Greater(x, zero) f = Cast<to=7>(g) n = ReduceSum(f)"
    model = parsed(f"g (float[6] x) => (y) {{ {start} {body} }}", **NUMBERS)
    bound = loaded(model).bind(cpu)
    for x in np.float32([[1, 2, -1, 3, -2, -3], [-1] * 6, [6, 5, 4, 3, 2, 1]]):
        agree(model, bound, x)


def test_endless_loops_inside_each_other_end_at_the_first_bound(backend, monkeypatch):
    monkeypatch.setattr("opslib.interop._ir.control.MAX_TURNS", 4096)
    model = parsed(
        """g (float x) => (y) {
        y = Loop(, yes, x) <body = b (int64 i, bool c, float v) => (bool d, float u) {
            u = Loop(, yes, v) <body = a (int64 j, bool e, float w) => (bool f, float z) {
                z = Add(w, one) f = Greater(z, zero) }>
            d = Greater(u, zero) }> }""",
        **NUMBERS,
    )
    with pytest.raises(OutOfRangeError):
        loaded(model).bind(backend)(np.array(1, np.float32))


def test_an_empty_sequence_ends_in_a_state_of_zeros():
    inputs = {"x": noise(2, 2, 3), "n": np.int32([0, 2])}
    weights = {"w": noise(1, 8, 3), "r": noise(1, 8, 2), "h": noise(1, 2, 2)}
    model = program("all, last, y = LSTM<hidden_size=2>(x, w, r, , n, h, h)", inputs, **weights)
    agree(model, loaded(model).bind(cpu), *inputs.values())


@pytest.mark.parametrize(
    ("body", "shape", "setting"),
    [
        ("y = AffineGrid(x, s)", (1, 2, 3), np.int64([1, 1, 4, 5])),
        ("y = AffineGrid<align_corners=1>(x, s)", (1, 3, 4), np.int64([1, 1, 2, 4, 5])),
        *(
            (
                f'y = Resize<mode="cubic", exclude_outside={flag}, '
                'coordinate_transformation_mode="asymmetric">(x, , s)',
                (1, 1, 3, 4),
                np.float32([1, 1, 3, 4]),
            )
            for flag in (0, 1)
        ),
    ],
)
def test_the_ends_of_a_grid(body, shape, setting):
    model = program(body, {"x": noise(*shape)}, 21, s=setting)
    agree(model, loaded(model).bind(cpu), noise(*shape))
