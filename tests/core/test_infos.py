"""Metadata, windows and operators as values."""

import dataclasses
import pickle
import typing
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import (
    ConfigError,
    OpslibError,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    Window,
    cpu,
    ops,
    testing,
)
from opslib._core.arguments import ExpectedError
from ..support.helpers import floats, python


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (TensorInfo([np.int64(2), 3], np.float32), floats(2, 3)),
        (TensorInfo(np.array([2, 3]), "<f4"), floats(2, 3)),
        (TensorInfo.of(bytearray(3)), TensorInfo((3,), "uint8")),
        (TensorInfo.of(np.float32(1)), floats()),
        (QuantizationInfo(np.float32(0.1), np.int8(3)), QuantizationInfo(0.1, 3)),
        (QuantizationInfo(np.array([0.1]), np.array([3])), QuantizationInfo(0.1, 3)),
        (
            TensorInfo((3, 2), "int8", QuantizationInfo([1, 2], 0, -1)),
            TensorInfo((3, 2), "int8", QuantizationInfo((1.0, 2.0), (0, 0), 1)),
        ),
        (ops.Conv2d(stride=[1, 1], padding="VALID", layout="NHWC"), ops.Conv2d()),
        (ops.Conv2d(padding=(1, 2)), ops.Conv2d(padding=np.array([[1, 1], [2, 2]]))),
        (ops.Conv2d(activation="ReLU"), ops.Conv2d(activation=ops.Activation("relu"))),
        (ops.Conv2d(activation="identity"), ops.Conv2d()),
        (ops.Activation(None), ops.Activation("identity")),
        (ops.Activation("tanh", alpha=np.int32(1)), ops.Activation("tanh")),
        (ops.Pool2d("max", size=2), ops.Pool2d("MAX", size=(2, 2), stride=2)),
        (ops.Reduce("sum", axes=[2, 0, 2]), ops.Reduce("sum", axes={0, 2})),
        (ops.Permute([-1, 0]), ops.Permute((1, 0))),
        (ops.Pad([(1, 1)], value=np.float32("nan")), ops.Pad([[1, 1]], value=float("nan"))),
        (ops.Cast(np.int32), ops.Cast("int32")),
    ],
    ids=str,
)
def test_arguments_have_one_canonical_form(typed, clean):
    assert typed == clean
    assert hash(typed) == hash(clean)
    assert repr(typed) == repr(clean)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: floats(2, -1), "shape must be .* none negative"),
        (lambda: floats(2.0), "shape must be an integer"),
        (lambda: floats(*[1] * 17), "at most 16"),
        (lambda: TensorInfo((1,), "float33"), "dtype must be one of float32"),
        (lambda: TensorInfo((1,), None), "dtype must be one of"),
        (lambda: TensorInfo((1,), ">f4"), "native byte order"),
        (lambda: TensorInfo.of([1.0]), "NumPy array"),
        (lambda: TensorInfo((1,), "float32", QuantizationInfo(1)), "to carry a quantization"),
        (lambda: TensorInfo((1,), "uint8", QuantizationInfo(1, -1)), "from 0 to 255"),
        (lambda: TensorInfo((3,), "int8", QuantizationInfo([1, 2], axis=0)), "each channel"),
        (lambda: QuantizationInfo(0), "scale must be a positive finite"),
        (lambda: QuantizationInfo(1e-60), "scale must be a positive finite"),
        (lambda: QuantizationInfo(float("nan")), "scale must be"),
        (lambda: QuantizationInfo([1, 2]), "axis must be given"),
        (lambda: OutputInfo(quantization=0.5), "a QuantizationInfo"),
        (lambda: ops.Activation("rleu"), "function must be one of .*'relu'"),
        (lambda: ops.Activation("relu", alpha=1), "alpha must be left out"),
        (lambda: ops.Activation("clamp", min=2, max=1), "min must be at most max"),
        (lambda: ops.Conv2d(stride=0), "Conv2d: stride must be"),
        (lambda: ops.Conv2d(padding=(1, 1, 1, 1)), r"\(\(top, bottom\), \(left, right\)\)"),
        (lambda: ops.Conv2d(activation=3), "Conv2d: activation must be one of"),
        (lambda: ops.Pad((1, 2)), "pair for each axis"),
        (lambda: ops.Reshape((-1, -1)), "one -1 at most"),
        (lambda: ops.Softmax(log="no"), "True or False"),
        (lambda: cpu.Backend(threads=0), "threads must be an integer from 1"),
        (lambda: cpu.Backend(target="avx3"), "target must be one of 'sse4', 'avx2'"),
        (lambda: Window(3, 2), "stop must be"),
        (lambda: Window(0, 2).split(0), "n must be"),
    ],
)
def test_bad_arguments_name_their_cause(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize(
    ("op", "infos", "message"),
    [
        (ops.Softmax(), {}, "Softmax: missing 'src'"),
        (ops.Softmax(), {"scr": floats(1)}, "unknown slot 'scr'; did you mean 'src'"),
        (ops.Softmax(), {"src": np.zeros(1)}, "TensorInfo.of"),
        (ops.Softmax, {"src": floats(1)}, "op must be an operator"),
        (ops.Softmax(), {"src": floats(2), "dst": floats(3)}, r"dst must be TensorInfo\(\(2,\)"),
        (ops.Softmax(), {"src": floats(2), "dst": OutputInfo("float64")}, "dst must be"),
        (ops.Quantize(), {"src": floats(2)}, r"dst=OutputInfo\(dtype, QuantizationInfo"),
        (
            ops.Conv2d(),
            {"src": floats(1, 4, 4, 3), "weights": floats(8, 3, 1, 1)},
            "OHWI with I = 3",
        ),
        (
            ops.Conv2d(),
            {"src": floats(1, 2, 4, 3), "weights": floats(8, 3, 3, 3)},
            "as high as the",
        ),
        (ops.Pool2d("max", size=2, padding=2), {"src": floats(1, 4, 4, 1)}, "every window holds"),
        (
            ops.Pool2d("max", size=2, stride=1, padding=3, dilation=3),
            {"src": floats(1, 1, 1, 1)},
            "every window holds",
        ),
        (ops.MatMul(), {"lhs": floats(2, 3), "rhs": floats(4, 5)}, "inner size 3"),
        (ops.Binary("add"), {"lhs": floats(2, 3), "rhs": floats(2)}, "broadcasts with"),
    ],
)
def test_bad_configurations_name_their_cause(backend, op, infos, message):
    with pytest.raises(ConfigError, match=message) as raised:
        backend.configure(op, **infos)
    status = backend.validate(op, **infos)
    assert not status
    assert status.reason == str(raised.value)


def as_typed(value):
    if isinstance(value, tuple):
        return [as_typed(item) for item in value]
    forms = {bool: np.bool_, int: np.int64, float: np.float64, str: str.upper}
    if isinstance(value, np.dtype):
        return value.type
    return forms.get(type(value), lambda x: x)(value)


@settings(max_examples=300)
@given(testing.cases())
def test_any_operator_and_info_as_people_type_them(case):
    if not isinstance(case.op, ops.Graph):
        typed = {name: as_typed(x) for name, x in case.op._constructor_arguments()[1].items()}
        assert type(case.op)(**typed) == case.op
    for info in case.infos.values():
        assert TensorInfo(as_typed(info.shape), as_typed(info.dtype), info.quantization) == info


@pytest.mark.parametrize("name", ops.__all__)
def test_a_misspelt_choice_lists_the_valid_ones(name):
    def choices(hint):
        if typing.get_origin(hint) is typing.Literal:
            return typing.get_args(hint)
        return [choice for part in typing.get_args(hint) for choice in choices(part)]

    kind = getattr(ops, name)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if valid := [x for x in choices(field.type) if isinstance(x, str)]:
            with pytest.raises(ExpectedError) as raised:
                field.metadata["parser"](valid[0] + "x")
            assert [x for x in valid if repr(x) not in str(raised.value)] == []


def test_values_are_frozen():
    op = ops.Conv2d(2, activation="relu6")
    for value in (op, TensorInfo((2,), "int8", QuantizationInfo(0.1, 1)), Window(0, 2)):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, 1)
    assert repr(op) == "Conv2d(stride=(2, 2), activation=Activation('relu6'))"


@settings(max_examples=200)
@given(testing.cases())
def test_values_survive_pickling(case):
    assert pickle.loads(pickle.dumps((case.op, case.infos))) == (case.op, case.infos)


def test_pickles_of_format_1_open_and_newer_ones_are_refused():
    stored = (
        b"copslib._pickling\nrestore\n(I1\nVopslib.ops.Softmax\n(t(dVaxis\nI0\nsVbeta\nF2.0\n"
        b"sVlog\nI01\nstR."
    )
    assert pickle.loads(stored) == ops.Softmax(0, beta=2, log=True)
    assert ops.Softmax().__reduce__()[1][:2] == (1, "opslib.ops.Softmax")
    with pytest.raises(OpslibError, match="needs a newer opslib"):
        pickle.loads(stored.replace(b"(I1", b"(I2"))


@given(st.integers(0, 9), st.integers(0, 40), st.integers(1, 50))
def test_a_split_covers_its_window_in_even_parts(start, size, n):
    parts = Window(start, start + size).split(n)
    assert len(parts) == min(n, size)
    assert [unit for p in parts for unit in range(p.start, p.stop)] == [*range(start, start + size)]
    assert all(len(part) in (size // len(parts), size // len(parts) + 1) for part in parts)


def test_importing_loads_no_backend():
    code = "import sys, opslib; print({'numba', 'llvmlite', 'pyopencl'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_a_dtypes_name_ignores_case_and_its_code_does_not():
    names = [TensorInfo((), x).dtype.name for x in ("FLOAT32", "Int8", "f", "F")]
    assert names == ["float32", "int8", "float32", "complex64"]


def test_a_numpy_integer_counts_examples():
    backend = mock.Mock(wraps=cpu.Backend())
    testing.check_backend(backend, ops.Reshape, examples=np.int64(2))
    assert backend.configure.called
