"""Models whose sizes change from run to run."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import Dim, ModelError, PackError, cpu, interop
from opslib.interop import _mapping
from ..support.helpers import noise
from ..support.onnx_models import model_of


def ints(*values):
    return np.array(values, np.int64)


WEIGHTS = {
    **{name: ints(n) for name, n in {"zero": 0, "one": 1, "two": 2, "last": -1}.items()},
    "first": np.array(0),
    "second": np.array(1),
    "heads": ints(2, 4),
    "widths": ints(0, 2, 0, 0, 3, 0),
    "stretch": np.float32([1, 1, 2]),
    "table": noise(1, 30, 8),
    "filters": noise(8, 8, 5),
}

# The steps of each model after ``s = Shape(x)``, and how many bindings all the lengths take.
MODELS = {
    "heads": ("p = Slice(s, zero, two) t = Concat<axis=0>(p, heads) y = Reshape(x, t)", 1),
    "positions": ("n = Slice(s, one, two) p = Slice(table, zero, n, one) y = Add(x, p)", 1),
    "range": (
        "n = Gather(s, second) r = Range(first, n, second) y = Gather<axis=1>(table, r)",
        None,
    ),
    "size as data": ("n = Gather(s, second) f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)", 1),
    "causal mask": (
        "t = Transpose<perm=[0, 2, 1]>(x) p = MatMul(x, t) m = Trilu<upper=0>(p) y = Relu(m)",
        None,
    ),
    "expand": (
        "e = Equal(s, last) t = Where(e, one, s) c = ConstantOfShape(t) b = Expand(c, t)"
        " y = Sub(b, x)",
        1,
    ),
    "a function that depends on its input": ("y = Celu(x)", 1),
    "resize of other axes": ("y = Resize(x, , stretch)", 1),
    "edges": ('y = Pad<mode="edge">(x, widths)', 1),
    "hardmax": ("y = Hardmax<axis=1>(x)", 1),
    "pool with ceil_mode": (
        "t = Transpose<perm=[0, 2, 1]>(x)"
        " y = MaxPool<kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1>(t)",
        1,
    ),
    "last token": ("y = Gather<axis=1>(x, last)", 1),
    "half": ("n = Slice(s, one, two) h = Div(n, two) y = Slice(x, h, n, one)", 1),
    "squeeze": ("r = Relu(x) y = Squeeze(r)", 4),
    "convolution": (
        't = Transpose<perm=[0, 2, 1]>(x) c = Conv<strides=[2], auto_pad="SAME_LOWER">(t, filters)'
        " y = ConvTranspose<strides=[2]>(c, filters)",
        1,
    ),
    "float arithmetic on a size": (
        "n = Slice(s, one, two) f = Cast<to=1>(n) r = Sqrt(f) k = Cast<to=7>(r)"
        " y = Slice(x, zero, k, one)",
        5,
    ),
}
SHAPES = (2, 9), (1, 30), (3, 1), (2, 2), (1, 1), (5, 17), (2, 9)


@pytest.mark.parametrize("name", MODELS)
def test_arithmetic_on_shapes(backend, name):
    body, bindings = MODELS[name]
    text = '<ir_version: 9, opset_import: ["": 18]> net (float[B, T, 8] x) => (y)'
    proto = onnx.parser.parse_model(f"{text} {{ s = Shape(x) {body} }}")
    used = (onnx.numpy_helper.from_array(x, n) for n, x in WEIGHTS.items() if n in body)
    proto.graph.initializer.extend(used)
    bound = interop.load(data := proto.SerializeToString()).bind(backend)
    session = onnxruntime.InferenceSession(data)
    for shape in SHAPES:
        x = noise(*shape, 8)
        assert_allclose(bound(x)[0], session.run(None, {"x": x})[0], atol=1e-4, strict=True)
    assert bindings in (None, len(bound._bindings))


def doubling(shape="N, 4"):
    return model_of(f"(float[{shape}] x) => (y) {{ y = Add(x, x) }}")


def test_what_is_left_open_takes_any_size():
    bound = doubling().bind(cpu)
    for rows in 3, 1, 256, 0, 70_000, 5:
        assert_array_equal(bound(x := noise(rows, 4))[0], 2 * x)
    assert len(bound._bindings) == 3


def test_an_open_model_pickles_and_has_a_kernel():
    bound = pickle.loads(pickle.dumps(doubling().bind(cpu)))
    assert [dim.name for dim in bound.kernel.dims] == ["N"]
    assert_array_equal(bound.kernel(bound.prepared, x=noise(7, 4)), bound(noise(7, 4))[0])


@pytest.mark.parametrize("shapes", [{"N": Dim("rows", max=9)}, {"x": (Dim("rows", max=9), 4)}])
def test_dims_give_one_kernel(shapes):
    bound = pickle.loads(pickle.dumps(doubling().bind(cpu, shapes)))
    assert bound.kernel.dims == (Dim("rows", max=9),)
    assert_array_equal(bound(noise(9, 4))[0], 2 * noise(9, 4))
    with pytest.raises(PackError, match="the model's input 'x' has 'rows' = 10, which must be"):
        bound(noise(10, 4))


@pytest.mark.parametrize("shapes", [None, {"W": Dim("width", min=3, max=30)}])
def test_an_axis_that_cannot_vary_is_planned_again(shapes):
    w = noise(2, 1, 3, 3)
    model = model_of("(float[N, 1, 5, W] x) => (y) { y = Conv(x, w) }", w=w)
    bound = model.bind(cpu, shapes)
    for width in range(3, 21):
        for x in noise(1, 1, 5, width), noise(3, 1, 5, width):
            windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
            assert_allclose(bound(x)[0], np.einsum("nchwuv,fcuv->nfhw", windows, w), atol=1e-5)
        assert len(bound._bindings) == min(width - 2, 16)
    with pytest.raises(ModelError, match="no one kernel serves all"):
        assert bound.kernel
    if shapes:
        with pytest.raises(
            PackError, match="size 'width' must be from 3 to 30, but 31 in input 'x'"
        ):
            bound(noise(1, 1, 5, 31))


@pytest.mark.parametrize(
    ("declared", "step", "last"),
    [("float[T] c", "Add(j, c)", sum), ("float[?] c", "Add(a, c)", lambda x: x[0])],
)
def test_sizes_that_a_file_names_apart_are_related(declared, step, last):
    text = (
        f"(float[P] a, float[N] b, {declared}) => (j, y) {{ j = Concat<axis=0>(a, b) y = {step} }}"
    )
    bound = model_of(text).bind(cpu)
    for sizes in (4, 2), (1, 1), (9, 30):
        arrays = [np.ones(n, np.float32) for n in (*sizes, last(sizes))]
        assert_array_equal(bound(*arrays)[1], np.full(last(sizes), 2))
    assert len(bound._bindings) == 1
    with pytest.raises(ModelError, match="broadcast"):
        bound(noise(4), noise(2), noise(5))


def test_a_bad_run_does_not_narrow_later_ones():
    bound = model_of("(float[1, 1, T] x) => (y) { y = Conv(x, w) }", w=noise(1, 1, 5)).bind(cpu)
    with pytest.raises(ModelError, match="at least as wide as the window"):
        bound(noise(1, 1, 4))
    assert [bound(noise(1, 1, n))[0].size for n in (5, 90, 6)] == [1, 86, 2]
    assert len(bound._bindings) == 1


@pytest.mark.parametrize("external", [False, True])
def test_large_files_are_mapped_and_may_then_be_overwritten(external, tmp_path):
    w, x, path = noise(2048, 2100), noise(3, 2048, seed=1), tmp_path / "model.onnx"
    proto = onnx.parser.parse_model(
        '<opset_import: ["": 18]> net (float[N, 2048] x) => (y) { p = MatMul(x, w) y = Add(p, b) }'
    )
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, (noise(1), w), "bw"))
    onnx.save(proto, path, save_as_external_data=external)
    before = len(_mapping._mappings)
    model = interop.load(path)
    assert len(_mapping._mappings) == before + 1
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(each.bind(cpu)(x)[0], x @ w + noise(1), atol=1e-3)


@pytest.mark.parametrize("kept", [0.5, 0.999999])
def test_a_large_file_that_is_cut_short_is_refused(kept, tmp_path):
    proto = onnx.parser.parse_model(
        '<opset_import: ["": 18]> net (float x) => (y) { y = Add(x, w) }'
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9 * 2**20, "f"), "w"))
    data = proto.SerializeToString()
    (tmp_path / "model.onnx").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ModelError, match="truncated or damaged"):
        interop.load(tmp_path / "model.onnx")
