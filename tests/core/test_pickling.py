"""Kernels, prepared packs and bound models in other processes, and on other CPUs."""

import copy
import multiprocessing
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import PackError, TensorPack, cpu, interop, ops
from opslib.cpu import _backend
from ..support.cpu_samples import SAMPLES
from ..support.helpers import ROOT, floats, noise
from ..support.onnx_models import small_cnn

CASE = SAMPLES["conv in int8"]
SRC, WEIGHTS, EXPECTED = CASE.inputs["src"], CASE.inputs["weights"], CASE.expected["dst"]


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(small_cnn(), path := tmp_path_factory.mktemp("model") / "model.onnx")
    return interop.load(path).bind(cpu)


@pytest.fixture
def weakest_cpu(monkeypatch):
    """Returns a function after which this machine seems to have only the baseline, and one core."""

    def become():
        baseline = cpu.targets()[:1]
        for place in ("opslib.cpu._backend", "opslib.cpu._codegen.target"):
            monkeypatch.setattr(f"{place}.host_targets", lambda: baseline)
        monkeypatch.setattr(_backend, "usable_cpus", lambda: 1)

    return become


@pytest.mark.parametrize("target", [None, cpu.targets()[-1]])
def test_everything_is_made_anew_for_the_receiving_cpu(target, model, weakest_cpu):
    backend, image = cpu.Backend(target=target, winograd=False), noise(1, 3, 16, 16)
    kernel = backend.configure(CASE.op, **CASE.infos)
    stored = pickle.dumps((backend, kernel, kernel.prepare(weights=WEIGHTS), model))
    weakest_cpu()
    backend, kernel, constants, received = pickle.loads(stored)
    assert (backend.threads, backend.winograd) == (1, False)
    assert backend.target == kernel.target == received.kernel.target == cpu.targets()[0]
    assert_array_equal(kernel(constants, src=SRC), EXPECTED)
    assert_allclose(received(image), model(image), atol=1e-5)


def test_what_was_asked_for_is_kept_where_it_can_be():
    backend = cpu.Backend(threads=3, target=cpu.targets()[0])
    assert repr(sent(backend)) == repr(copy.copy(backend)) == repr(backend)


def test_an_unpickled_pack_is_converted_once_for_each_layout(backend):
    weights = WEIGHTS.copy()
    original = cpu.configure(CASE.op, **CASE.infos).prepare(weights=weights)
    weights[...] = 0
    constants = sent(sent(original))
    backends = backend, cpu.Backend(target=cpu.targets()[0]), backend
    for kernel in (each.configure(CASE.op, **CASE.infos) for each in backends):
        frame = TensorPack(src=SRC, dst=np.zeros_like(EXPECTED))
        kernel.run_op(constants, frame)
        assert_array_equal(frame["dst"], EXPECTED)
    assert len(constants["weights"].snapshot.conversions) == 2


def test_an_unpickled_pack_that_does_not_fit_is_refused():
    def layer(**infos):
        return cpu.configure(ops.FullyConnected(), src=floats(1, 4), **infos)

    kernel = layer(weights=floats(2, 4), bias=floats(2))
    constants = sent(kernel.prepare(weights=noise(2, 4), bias=noise(2)))
    with pytest.raises(PackError, match="prepared as 'weights'"):
        layer(weights=floats(3, 4), bias=floats(3))(constants, src=noise(1, 4))
    with pytest.raises(PackError, match="prepared together"):
        kernel(src=noise(1, 4), weights=constants["weights"], bias=noise(2))
    with pytest.raises(PackError, match="bias"):
        layer(weights=floats(2, 4))(src=noise(1, 4), weights=constants["weights"])


def test_a_models_pack_pickles_on_its_own(model):
    image = noise(1, 3, 16, 16)
    assert_array_equal(model.kernel(sent(model.prepared), image=image), model(image)[0])


def test_what_is_on_a_device_refuses(cl_backend):
    kernel = cl_backend.configure(CASE.op, **CASE.infos)
    for value in (kernel, kernel.prepare(weights=WEIGHTS)):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(value)


def _run(kernel, constants, src):
    return kernel(constants, src=src)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method, model):
    kernel, images = (
        cpu.configure(CASE.op, **CASE.infos),
        [noise(1, 3, 16, 16, seed=n) for n in (1, 2)],
    )
    expected = list(map(model, images))
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert_array_equal(pool.map(model, images), expected)
        assert_array_equal(
            pool.apply(_run, (kernel, kernel.prepare(weights=WEIGHTS), SRC)), EXPECTED
        )


def test_stored_pickles_of_format_1_open():
    """The file is never written again: it stands for what users have stored."""
    stored = pickle.loads((ROOT / "tests/core/format_1.pickle").read_bytes())
    x = np.float32([[1, -2]])
    assert stored["kernel"](stored["prepared"], src=x).tolist() == [[9, 0]]
    assert stored["model"](x)[0].tolist() == [[3, -6]]
    assert stored["entry point"].slots == ("src", "dst")
    assert stored["backend"].threads == 3


def test_every_stored_operator_of_format_1_opens():
    stored = pickle.loads((ROOT / "tests/core/format_1_operators.pickle").read_bytes())
    assert len({type(op) for op, _, _ in stored}) == 44
    for op, infos, text in stored:
        assert repr(op) == text
        assert cpu.validate(op, **infos)
