"""Binding and running a model: open sizes, fixed values, names, and shared weights."""

import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import Dim, ModelError, PackError, TensorInfo, cpu, interop, ops
from ..support.helpers import noise
from ..support.onnx_models import model_of


def sums():
    return model_of(
        "(float[N, 4] a, float[N, 4] b) => (float[N, 4] s, float[N, 4] d)"
        "{ s = Add(a, b) d = Sub(a, b) }"
    )


def buffers_of(*bindings):
    snapshots = {entry.snapshot for bound in bindings for entry in bound.prepared.values()}
    return {id(view.array): view.nbytes for x in snapshots for view in x.buffers}


def test_the_signature_has_what_the_file_declares():
    signature = sums().signature
    assert list(signature) == ["a", "b", "s", "d"]
    assert {tuple(x) for x in signature.values()} == {(np.dtype("float32"), None, ("N", 4))}


@pytest.mark.parametrize("data", [b"", b"model.onnx", bytearray(b"\x08\x07\x3a\x7f")])
def test_bytes_that_are_no_model(data):
    with pytest.raises(ModelError, match="from bytes: not a TFLite or ONNX model"):
        interop.load(data)


@pytest.mark.parametrize("shapes", [None, {"N": 3}, {"b": (3, 4)}])
def test_running_by_name(backend, shapes):
    a, b, out = noise(3, 4), noise(3, 4, seed=1), np.zeros((3, 4), np.float32)
    bound = sums().bind(backend, shapes)
    for _ in range(2):
        results = bound.run({"b": b, "a": np.asfortranarray(a)}, out={"d": out})
        assert list(results) == ["s", "d"]
        assert results["d"] is out
        assert_array_equal([results["s"], out], [a + b, a - b])
        assert_array_equal(bound.run({"a": b, "b": a})["d"], b - a)


def test_sizes_that_disagree_are_named():
    with pytest.raises(PackError, match="size 'N' is 2 in input 'a', but 1 in input 'b'"):
        sums().bind(cpu)(noise(2, 4), noise(1, 4))
    with pytest.raises(ModelError, match=r"'a' has the shape \(2, 4\), not \(3, 4\)"):
        sums().bind(cpu, {"N": 2, "a": (3, 4)})
    with pytest.raises(ModelError, match=r"shapes has 'M'.* the open sizes 'N'"):
        sums().bind(cpu, {"M": 2})


@pytest.mark.parametrize("shapes", [None, {"N": 2}])
def test_errors_speak_of_the_models_inputs(shapes):
    bound, x = sums().bind(cpu, shapes), noise(2, 4)
    for inputs, out, message in [
        ({"a": x, "b": noise(2, 5)}, None, "the model's input 'b' must have shape"),
        ({"a": x.astype("f8"), "b": x}, None, "the model's input 'a' must have dtype float32"),
        ({"a": x}, None, "the model's input 'b' is missing"),
        ({"a": x, "b": x, "c": x}, None, "the model has no input 'c'"),
        ([x, x], None, "inputs must map names to tensors"),
        ({"a": x, "b": x}, {"a": x}, "the model has no output 'a'"),
        ({"a": x, "b": x}, {"s": noise(2, 3)}, "the model's output 's' must have shape"),
    ]:
        with pytest.raises(PackError, match=message):
            bound.run(inputs, out=out)


def test_names_that_no_slot_can_have_survive_a_pickle():
    text = "(float[2] workspace, float[2] x, float[1] idle) => (float[2] x, float[2] y)"
    bound = model_of(text + "{ y = Add(workspace, x) }").bind(cpu)
    x, w = noise(2), noise(2, seed=1)
    for each in bound, pickle.loads(pickle.dumps(bound)):
        results = each.run({"workspace": w, "x": x, "idle": noise(1)})
        assert_array_equal([results["x"], results["y"]], [x, w + x])


def reshaping():
    return model_of("(float[N] x, int64[2] shape) => (float[A, B] y) { y = Reshape(x, shape) }")


def test_values_fix_inputs():
    x, shape = noise(6), np.array([2, 3])
    with pytest.raises(ModelError, match="fix 'shape' with bind's values="):
        reshaping().bind(cpu, {"N": 6})
    for shapes in None, {"N": 6}:
        bound = reshaping().bind(cpu, shapes, {"shape": (given := shape.copy())})
        given[:] = 0
        assert bound.inputs == ("x",)
        assert_array_equal(bound(x)[0], x.reshape(2, 3))
    assert sums().bind(cpu, values={"b": [[1, 2, 3, 4]]}).infos["a"].shape == (1, 4)


def test_an_open_model_follows_inputs_that_decide_shapes():
    bound, x = reshaping().bind(cpu), noise(6)
    for shape in [2, 3], [6, 1], [2, 3]:
        assert_array_equal(bound.run({"x": x, "shape": np.array(shape)})["y"], x.reshape(shape))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shape": [2, 3.5]}, "cannot hold 3.5"),
        ({"x": [1e300]}, "cannot hold 1e"),
        ({"shape": ["2", "3"]}, "must be int64"),
        ({"shape": [[1], [2, 3]]}, "is not an array"),
        ({"shape": [6]}, "has the shape"),
        ({"y": 1}, "values has 'y'"),
    ],
)
def test_values_that_do_not_fit(values, message):
    with pytest.raises(ModelError, match=message):
        reshaping().bind(cpu, values=values)


def test_bindings_share_their_weights(backend):
    w, x = noise(64, 96), noise(48, 64, seed=1)
    model = model_of("(float[N, 64] x) => (float[N, 96] y) { y = MatMul(x, w) }", w=w)
    first, second = model.bind(backend, {"N": 48}), model.bind(backend, {"N": 96})
    for rows in 48, 2, 3, 7, 1000, Dim("rows", max=99):
        assert buffers_of(model.bind(backend, {"N": rows})) == buffers_of(second)
    del first
    gc.collect()
    assert_allclose(second(np.vstack([x, x]))[0][48:], x @ w, atol=1e-4)
    del second
    gc.collect()
    assert not model._shared


def test_a_model_pickles_while_it_is_bound():
    model = model_of("(float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=noise(4, 4))
    bound, x = model.bind(cpu), noise(3, 4)
    assert_array_equal(bound(x), pickle.loads(pickle.dumps(model)).bind(cpu)(x))


def test_fixed_values_are_not_mistaken_for_each_other():
    model = model_of("(float[8, 8] x, float[8, 8] w) => (float[8, 8] y) { y = MatMul(x, w) }")
    x, weights = noise(8, 8), [noise(8, 8, seed=n) for n in (1, 2)]
    bindings = [model.bind(cpu, values={"w": w}) for w in weights]
    for bound, w in zip(bindings, weights, strict=True):
        assert_allclose(bound(x)[0], x @ w, atol=1e-5)


def test_nodes_that_share_a_weight_share_its_packed_copy(backend):
    w, x = noise(64, 64) / 8, noise(16, 64, seed=1)
    nodes = [
        ops.Node(ops.FullyConnected(), src=f"x{n}", weights="w", dst=f"x{n + 1}") for n in range(5)
    ]
    kernel = backend.configure(ops.Graph(nodes), x0=TensorInfo.of(x), w=TensorInfo.of(w))
    constants = kernel.prepare(w=w)
    assert sum(view.nbytes for view in constants["w"].snapshot.buffers) < 2 * w.nbytes
    assert_allclose(kernel(constants, x0=x), x @ np.linalg.matrix_power(w.T, 5), atol=1e-4)

    body = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(5))
    bound = model_of(f"(float[16, 64] x0) => (float[16, 64] x5) {{ {body} }}", w=w).bind(backend)
    assert sum(buffers_of(bound).values()) < 2 * w.nbytes
    assert_allclose(bound(x)[0], x @ np.linalg.matrix_power(w, 5), atol=1e-4)


def test_validate_gives_every_slots_info():
    status = cpu.validate(ops.Reduce("sum", axes=1), src=TensorInfo((2, 3), "float32"))
    assert status.infos == {
        "src": TensorInfo((2, 3), "float32"),
        "dst": TensorInfo((2,), "float32"),
    }
    assert pickle.loads(pickle.dumps(status)).infos == status.infos
    assert not cpu.validate(ops.Softmax(7), src=TensorInfo((2, 3), "float32")).infos
