"""Dicts of new arrays are checked in native code, which must refuse all that Python refuses."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import OutOfRangeError, PackError, TensorInfo, TensorPack, Window, cpu, ops
from opslib._core.pack_checks import Signature
from ..support.helpers import noise

INFO = TensorInfo((2, 3), "float32")


def arrays():
    return {"lhs": noise(2, 3), "rhs": noise(2, 3, seed=1), "dst": np.zeros((2, 3), np.float32)}


@pytest.fixture
def add():
    kernel = cpu.configure(ops.Binary("add"), lhs=INFO, rhs=INFO)
    kernel.run_op(arrays())
    return kernel


@pytest.fixture
def python_checks(monkeypatch):
    made, check = [], Signature.check
    monkeypatch.setattr(Signature, "check", lambda *given: made.append(1) or check(*given))
    return made


def read_only(x):
    x.flags.writeable = False
    return x


def misaligned():
    return np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3)


def test_new_arrays_are_not_checked_in_python(add, python_checks):
    views = {slot: np.stack([x, x])[1] for slot, x in arrays().items()}
    in_place = arrays()
    in_place["dst"] = in_place["lhs"]
    for pack in arrays(), views, in_place, arrays() | {"rhs": read_only(noise(2, 3))}:
        expected = pack["lhs"] + pack["rhs"]
        add.run_op(pack)
        np.testing.assert_array_equal(pack["dst"], expected)
    np.testing.assert_array_equal(add(lhs=expected, rhs=expected), 2 * expected)
    assert not python_checks


@pytest.mark.parametrize("window", [None, Window(0, 0)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lhs": np.zeros((3, 2), np.float32)}, "must have shape"),
        ({"lhs": np.zeros((2, 3, 1), np.float32)}, "must have shape"),
        ({"lhs": np.zeros((), np.float32)}, "must have shape"),
        ({"rhs": np.zeros((2, 3), np.int32)}, "must have dtype"),
        ({"rhs": np.zeros((2, 3), ">f4")}, "native byte order"),
        ({"rhs": np.zeros((3, 2), np.float32).T}, "C-contiguous"),
        ({"rhs": misaligned()}, "must be aligned"),
        ({"dst": read_only(np.zeros((2, 3), np.float32))}, "read-only"),
        ({"rhs": None}, "must hold"),
        ({"rhs": [[0.0] * 3] * 2}, "must hold"),
        ({"bias": noise(2, 3)}, "bias"),
        ({7: noise(2, 3)}, "must be strings"),
    ],
)
def test_every_refusal_is_kept(add, change, message, window):
    pack = arrays() | change
    with pytest.raises(PackError, match=message):
        add.run_op(pack, window=window)
    assert not pack["dst"].any()


def test_slots_that_are_missing_misnamed_or_repeated(add):
    x, y, out = arrays().values()
    add.run_op({"lhs": x, "rhs": y}, {"dst": out})
    for packs, message in [
        (({"lhs": x, "dst": out},), "missing slot 'rhs'"),
        (({"lhs": x, "rsh": y, "dst": out},), "rsh"),
        (({"lhs": x, "rhs": y}, {"rhs": y}), "given twice"),
        (({"lhs": x, "rhs": y}, {"rhs": y, "dst": out}), "given twice"),
    ]:
        with pytest.raises(PackError, match=message):
            add.run_op(*packs)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 14), min_size=3, max_size=3), st.booleans())
def test_overlaps_are_judged_as_in_python(starts, has_fixed_pack):
    op, memory = ops.Binary("add"), np.zeros(20, np.float32)
    kernel = cpu.configure(op, lhs=INFO, rhs=INFO)
    lhs, rhs, dst = (memory[n : n + 6].reshape(2, 3) for n in starts)
    first = TensorPack(lhs=lhs) if has_fixed_pack else {"lhs": lhs}
    kernel.run_op(first, {"rhs": noise(2, 3), "dst": noise(2, 3)})
    if all(n == starts[2] or abs(n - starts[2]) >= 6 for n in starts[:2]):
        kernel.run_op(first, {"rhs": rhs, "dst": dst})
    else:
        with pytest.raises(PackError, match="overlaps"):
            kernel.run_op(first, {"rhs": rhs, "dst": dst})


def test_constants_a_workspace_and_windows(python_checks):
    x, w = noise(40, 16), noise(24, 16, seed=1)
    dense = cpu.configure(ops.FullyConnected(), src=TensorInfo.of(x), weights=TensorInfo.of(w))
    constants, others = dense.prepare(weights=w), dense.prepare(weights=-w)
    for scale in 1, 2, 3:
        for pack, sign in (constants, 1), (others, -1):
            y, workspace = noise(40, 24), np.empty(dense.workspace_size, np.uint8)
            for part in dense.window.split(3):
                dense.run_op(
                    pack, {"src": x * scale, "dst": y, "workspace": workspace}, window=part
                )
            np.testing.assert_allclose(y, sign * scale * x @ w.T, atol=1e-4)
    assert len(python_checks) == 2


def test_the_callers_workspace_is_used_and_checked():
    x, w = noise(40, 16), noise(24, 16, seed=1)
    dense = cpu.configure(ops.FullyConnected(), src=TensorInfo.of(x), weights=TensorInfo.of(w))
    pack = {"src": x, "weights": w, "dst": noise(40, 24)}
    for _ in range(2):
        dense.run_op(pack | {"workspace": (workspace := np.zeros(dense.workspace_size, np.uint8))})
        assert workspace.any()
    with pytest.raises(PackError, match="at least"):
        dense.run_op(pack | {"workspace": workspace[1:]})
    dense.run_op(pack)
    np.testing.assert_allclose(pack["dst"], x @ w.T, atol=1e-4)


def test_pytorch_memory_is_still_watched(add):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(2, 3)
    add.run_op(arrays() | {"dst": tensor.numpy()[:]})
    add.run_op(arrays() | {"dst": tensor.numpy()[:]})
    assert tensor._version == 2


def test_a_failed_run_raises_and_no_array_is_kept():
    gather = ops.Gather(out_of_range="error")
    kernel = cpu.configure(gather, src=INFO, indices=TensorInfo((1,), "int64"))
    x = noise(2, 3)
    kernel(src=x, indices=np.array([1]))
    references = sys.getrefcount(x)
    for _ in range(3):
        with pytest.raises(OutOfRangeError):
            kernel(src=x, indices=np.array([2]))
        with pytest.raises(PackError):
            kernel(src=x, indices=np.array([0, 0]))
    gc.collect()
    assert sys.getrefcount(x) == references
    watched = weakref.ref(x)
    del x
    assert watched() is None


def test_threads_share_a_template(add):
    def run(n):
        x = np.full((2, 3), n, np.float32)
        return all((add(lhs=x, rhs=x) == 2 * n).all() for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(8)))
