"""The manual says what the code does."""

import re
import shutil

import pytest

from opslib import OutputInfo, QuantizationInfo, TensorInfo, cpu, ops
from ..support.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, request):
    if "cl.Backend(" in page.read_text():
        request.getfixturevalue("cl_backend")
    namespace = {"__name__": page.stem}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


COLUMNS = {
    "float32": [("float32", None)],
    "float16, bfloat16": [("float16", None), ("bfloat16", None)],
    "uint8 q, int8 q": [("uint8", QuantizationInfo(0.125)), ("int8", QuantizationInfo(0.125))],
    "int16 q": [("int16", QuantizationInfo(0.125))],
    "uint16 q": [("uint16", QuantizationInfo(0.125))],
    "int32": [("int32", None)],
    "bool": [("bool", None)],
    "int64": [("int64", None)],
    "float64": [("float64", None)],
}

# For each operator, some forms and the shapes of its inputs. One form must take the type.
IMAGE = (1, 2, 2, 4)
SAMPLES = [
    ([ops.Activation("relu")], {"src": IMAGE}),
    ([ops.Attention()], {"query": IMAGE, "key": IMAGE, "value": IMAGE}),
    ([ops.Binary("add"), ops.Binary("and")], {"lhs": IMAGE, "rhs": IMAGE}),
    ([ops.BoxNms()], {"scores": (3, 1), "boxes": (3, 4)}),
    ([ops.BoxTransform()], {"boxes": (3, 4), "deltas": (3, 4)}),
    ([ops.Cast("int8")], {"src": IMAGE}),
    ([ops.ComputeAnchors(2)], {"src": (3, 4)}),
    ([ops.Conv2d()], {"src": IMAGE, "weights": IMAGE}),
    ([ops.Dequantize()], {"src": IMAGE}),
    ([ops.Flatten()], {"src": IMAGE}),
    ([ops.Formula(lambda a, b: a + b)], {"a": IMAGE, "b": IMAGE}),
    ([ops.FullyConnected()], {"src": (3, 4), "weights": (3, 4)}),
    (
        [ops.GenerateProposals()],
        {"scores": (1, 2, 2, 1), "deltas": IMAGE, "anchors": (1, 4), "image_sizes": (1, 2)},
    ),
    ([ops.MatMul()], {"lhs": (4, 4), "rhs": (4, 4)}),
    ([ops.Pad([(1, 1)])], {"src": (3,)}),
    ([ops.Permute([1, 0])], {"src": (3, 4)}),
    ([ops.Pool2d("avg")], {"src": IMAGE}),
    ([ops.Quantize()], {"src": IMAGE}),
    (
        [
            ops.Range(0, 3, dtype=name)
            for name in ("float32", "float16", "bfloat16", "int32", "int64")
        ],
        {},
    ),
    ([ops.Reduce("sum"), ops.Reduce("any")], {"src": IMAGE}),
    ([ops.Reshape(-1)], {"src": IMAGE}),
    ([ops.RoiAlign(2)], {"src": IMAGE, "rois": (3, 5)}),
    ([ops.Softmax()], {"src": IMAGE}),
    ([ops.BatchNorm()], {"src": IMAGE, "mean": (4,), "variance": (4,)}),
    ([ops.BroadcastTo(IMAGE)], {"src": IMAGE}),
    ([ops.Compare("less")], {"lhs": IMAGE, "rhs": IMAGE}),
    ([ops.Concat()], {"src0": IMAGE, "src1": IMAGE}),
    ([ops.ConvTranspose2d()], {"src": IMAGE, "weights": IMAGE}),
    ([ops.CumSum()], {"src": IMAGE}),
    ([ops.DepthToSpace(2)], {"src": IMAGE}),
    ([ops.DetectionPostprocess()], {"scores": (1, 3, 2), "deltas": (1, 3, 4), "anchors": (3, 4)}),
    ([ops.Gather()], {"src": IMAGE, "indices": (3,)}),
    ([ops.GatherElements()], {"src": IMAGE, "indices": IMAGE}),
    ([ops.GatherNd()], {"src": IMAGE, "indices": (3,)}),
    ([ops.GroupNorm()], {"src": IMAGE}),
    ([ops.L2Normalize()], {"src": IMAGE}),
    ([ops.LayerNorm()], {"src": IMAGE}),
    ([ops.LocalResponseNorm(3)], {"src": IMAGE}),
    ([ops.Resize(3), ops.Resize(3, mode="nearest")], {"src": IMAGE}),
    ([ops.RoiPool(2)], {"src": IMAGE, "rois": (3, 5)}),
    ([ops.Select()], {"condition": IMAGE, "lhs": IMAGE, "rhs": IMAGE}),
    ([ops.Slice([])], {"src": IMAGE}),
    ([ops.SpaceToDepth(2)], {"src": IMAGE}),
    ([ops.Split(1)], {"src": IMAGE}),
    ([ops.Tile([2])], {"src": (3,)}),
    ([ops.TopK(1)], {"src": IMAGE}),
    ([ops.BlockFullyConnected()], {"src": (3, 32), "codes": (4, 16), "scales": (4, 1)}),
    ([ops.BlockGather()], {"scales": (4, 1), "codes": (4, 16), "indices": (3,)}),
    ([ops.BlockQuantize()], {"src": (3, 32)}),
    ([ops.DynamicFullyConnected()], {"src": (3, 4), "int8": (3, 4)}),
    ([ops.RotaryEmbedding()], {"src": IMAGE, "cos": (2, 2), "sin": (2, 2)}),
    ([ops.UpdateCache()], {"cache": IMAGE, "rows": IMAGE, "positions": (1,)}),
    ([ops.ArgMaxPool2d(2)], {"src": IMAGE}),
    ([ops.BatchToSpace(1)], {"src": IMAGE}),
    ([ops.BitCast(f"u{width}") for width in (1, 2, 4, 8)], {"src": IMAGE}),
    ([ops.ChannelShuffle(2)], {"src": IMAGE}),
    ([ops.Conv3d()], {"src": (1, *IMAGE), "weights": (1, *IMAGE)}),
    ([ops.CropResize(2)], {"src": IMAGE, "float boxes": (3, 4), "images": (3,)}),
    ([ops.Fft()], {"src": (4, 2)}),
    ([ops.Fill(3, dtype=dtype) for column in COLUMNS.values() for dtype, _ in column], {}),
    ([ops.GridSample()], {"src": IMAGE, "grid": (1, 2, 2, 2)}),
    ([ops.Gru()], {"src": (1, 1, 1), "weights": (3, 1), "recurrent": (3, 1)}),
    ([ops.InTopK(1)], {"scores": (3, 4), "targets": (3,)}),
    ([ops.Lstm()], {"src": (1, 1, 1), "weights": (4, 1), "recurrent": (4, 1)}),
    ([ops.MaxUnpool2d(4)], {"src": IMAGE, "indices": IMAGE}),
    ([ops.NonMaxSuppression(2)], {"boxes": (1, 3, 4), "scores": (1, 2, 3)}),
    ([ops.NonZero()], {"src": IMAGE}),
    ([ops.Not()], {"src": IMAGE}),
    ([ops.Pool3d("avg")], {"src": (1, *IMAGE)}),
    ([ops.PriorBoxes(2, 8, min_sizes=2)], {}),
    ([ops.Random("normal", 3)], {"seed": ()}),
    ([ops.Rnn()], {"src": (1, 1, 1), "weights": (1, 1), "recurrent": (1, 1)}),
    ([ops.ScatterElements()], {"src": IMAGE, "indices": IMAGE, "updates": IMAGE}),
    ([ops.ScatterNd()], {"src": (3,), "indices": (1,), "updates": ()}),
    ([ops.SpaceToBatch(2)], {"src": IMAGE}),
    ([ops.Stack()], {"src0": IMAGE, "src1": IMAGE}),
    ([ops.Stft(4, 1)], {"src": (1, 4, 1)}),
    ([ops.Unstack(1)], {"src": IMAGE}),
]
# These take the types of their graphs, or one exact set of types.
WITHOUT_A_ROW = {
    "BasicQuantizedLstm",
    "CustomOperator",
    "If",
    "Loop",
    "QuantizedLstm",
    "Graph",
    "GraphBuilder",
    "Node",
    "Operator",
}
OWN_TYPES = {
    "condition": "bool",
    **dict.fromkeys(("indices", "positions", "images", "targets"), "int32"),
}
# These stand for `weights` of a type that does not follow the column.
WEIGHTS = {"codes": ("uint8", None), "int8": ("int8", QuantizationInfo(1))}
# In a quantized operator, these have a type of their own.
BOX_TYPES = {
    "boxes": "uint16",
    "rois": "uint16",
    "image_sizes": "uint16",
    "deltas": "uint8",
    "anchors": "int16",
}


def accepts(backend, forms, shapes, dtype, quantization):
    if not shapes:
        return any(backend.validate(op, dst=OutputInfo(dtype, quantization)) for op in forms)
    infos = {slot: TensorInfo(shape, dtype, quantization) for slot, shape in shapes.items()}
    infos |= {
        slot: TensorInfo(shapes[slot], own) for slot, own in OWN_TYPES.items() if slot in shapes
    }
    if "float boxes" in infos:
        infos["boxes"] = TensorInfo(infos.pop("float boxes").shape, "float32")
    for name in WEIGHTS.keys() & shapes.keys():
        infos["weights"] = TensorInfo(infos.pop(name).shape, *WEIGHTS[name])
    others = {
        slot: TensorInfo(shapes[slot], BOX_TYPES[slot], quantization)
        for slot in list(shapes)[1:]
        if quantization and slot in BOX_TYPES
    }
    requested = {"dst": OutputInfo("int8", QuantizationInfo(1))}
    attempts = (
        infos,
        infos | requested,
        infos | others,
        infos | others | {"deltas": infos.get("deltas")},
    )
    return any(backend.validate(op, **attempt) for op in forms for attempt in attempts)


def type_table(backends):
    rows = [["Operator", *COLUMNS], ["---"] * (len(COLUMNS) + 1)]
    for forms, shapes in sorted(SAMPLES, key=lambda sample: type(sample[0][0]).__name__):
        cells = [
            ", ".join(
                name
                for name, backend in backends.items()
                if all(accepts(backend, forms, shapes, *kind) for kind in column)
            )
            for column in COLUMNS.values()
        ]
        rows.append([f"`{type(forms[0]).__name__}`", *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_of_types_has_every_operator():
    listed = {type(forms[0]).__name__ for forms, _ in SAMPLES}
    assert listed == set(ops.__all__) - WITHOUT_A_ROW


def test_the_table_of_types_is_true(cl_backend):
    page = (ROOT / "docs/operators.md").read_text()
    assert page.partition("<!-- types -->\n")[2].partition("<!-- /types -->")[0] == type_table(
        {"cpu": cpu, "cl": cl_backend}
    )


@pytest.mark.slow
def test_the_worked_example_adds_an_operator_in_four_files(tmp_path, cl_backend):
    shutil.copytree(ROOT / "opslib", tmp_path / "opslib")
    blocks = re.findall(
        r"```py\n# (\S+)\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL
    )
    assert len(blocks) == 4
    for name, code in blocks:
        text = (tmp_path / name).read_text().replace("__all__ = [", '__all__ = ["Threshold", ')
        (tmp_path / name).write_text(f"{text}\n\n{code}")
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import numpy as np
        from opslib import TensorInfo, cl, cpu, ops, testing

        x = np.float32([0, 1, 2])
        for backend in (cpu, cl):
            testing.check_backend(backend, ops.Threshold, examples=4)
            print(backend.configure(ops.Threshold(1, value=7), src=TensorInfo.of(x))(src=x))
    """
    assert python(code, tmp_path) == "[7. 7. 2.]\n" * 2


def test_the_manual_names_only_files_that_exist():
    files = "\n".join(
        str(x) + "/" * x.is_dir()
        for top in ("opslib", "tests", "examples", "benchmarks")
        for x in (ROOT / top).rglob("*")
    )
    for page in PAGES:
        text = page.read_text()
        for path in re.findall(r"`([\w/]+\.py|\w+/[\w/]+/)`", text):
            assert f"/{path}" in files, f"{page.name}: {path}"
        for link in re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", text):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
