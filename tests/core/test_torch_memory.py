"""Packs that hold memory which PyTorch or NumPy may move."""

import numpy as np
import pytest

from opslib import PackError, TensorPack, cpu, ops
from ..support.helpers import floats

torch = pytest.importorskip("torch")

SIZE = 100_000


def relu(backend=cpu):
    return backend.configure(ops.Activation("relu"), src=floats(SIZE))


def swap_storage(x):
    storage = x.untyped_storage()
    storage.resize_(0)
    storage.resize_(4 * SIZE)


MOVES = {
    "share_memory_": lambda x: x.share_memory_(),
    "set_": lambda x: x.set_(torch.zeros(SIZE + 8)[8:]),
    "data": lambda x: setattr(x, "data", torch.zeros(SIZE)),
    "there and back": lambda x: x.resize_(4 * SIZE).resize_(SIZE),
    "through a view": lambda x: x[:1].resize_(4 * SIZE),
    "storage": swap_storage,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("slot", ["src", "dst"])
def test_a_run_follows_a_tensor_that_has_moved(backend, move, slot):
    kernel, tensors = relu(backend), {"src": torch.ones(SIZE), "dst": torch.zeros(SIZE)}
    packs = [TensorPack({name: x}) for name, x in tensors.items()]
    kernel.run_op(*packs)
    MOVES[move](tensors[slot])
    tensors["src"].fill_(7)
    kernel.run_op(*packs)
    assert (tensors["dst"] == 7).all()


CHANGES = {
    "freed": lambda x: x.untyped_storage().resize_(0),
    "shrunk": lambda x: x.untyped_storage().resize_(400),
    "shape": lambda x: x.unsqueeze_(0),
    "strides": lambda x: x.as_strided_((SIZE,), (0,)),
    "dtype": lambda x: setattr(x, "data", x.view(torch.int32)),
    "gradients": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_no_longer_fits_is_refused(change):
    kernel, y = relu(), torch.zeros(SIZE)
    pack = TensorPack(src=torch.ones(SIZE), dst=y)
    kernel.run_op(pack)
    CHANGES[change](y)
    for run in (lambda: kernel.run_op(pack), lambda: kernel.run_op(dict(pack))):
        with pytest.raises(PackError, match="'dst'"):
            run()


def test_a_numpy_view_that_pytorch_has_left_behind_is_refused():
    kernel, y = relu(), torch.zeros(SIZE)
    pack = TensorPack(src=np.ones(SIZE, np.float32), dst=y.numpy()[:])
    kernel.run_op(pack)
    y.share_memory_()
    with pytest.raises(PackError, match="moved away"):
        kernel.run_op(pack)


def test_a_lazy_clone_keeps_its_contents():
    kernel, x, y = relu(), torch.ones(SIZE), torch.zeros(SIZE)
    pack = TensorPack(src=x, dst=y)
    kernel.run_op(pack)
    clone = y._lazy_clone()
    x.fill_(7)
    kernel.run_op(pack)
    assert (y[0], clone[0]) == (7, 1)


def test_numpy_cannot_resize_what_a_pack_holds():
    y = np.zeros(SIZE, np.float32)
    pack = TensorPack(dst=y[:])
    with pytest.raises(ValueError, match="cannot resize"):
        y.resize(8 * SIZE, refcheck=False)
    assert pack["dst"].base is y


@pytest.mark.parametrize("route", ["remembered pack", "mapping", "call", "entry point", "cl"])
def test_autograd_notices_a_write_but_not_a_read(route, request):
    kernel = relu(request.getfixturevalue("cl_backend") if route == "cl" else cpu)
    x, y, weight = torch.ones(SIZE), torch.zeros(SIZE), torch.ones(SIZE, requires_grad=True)
    pack = TensorPack(src=x, dst=y)
    run = {
        "mapping": lambda: kernel.run_op(dict(pack)),
        "call": lambda: kernel(src=x, dst=y),
        "entry point": lambda: cpu.EntryPoint(kernel).run(x, y),
    }.get(route, lambda: kernel.run_op(pack))
    run()
    of_input, of_output = (weight * x).sum(), (weight * y).sum()
    run()
    of_input.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_output.backward()


def test_inference_tensors_can_be_written():
    with torch.inference_mode():
        y = torch.zeros(SIZE)
    relu().run_op({"src": torch.ones(SIZE), "dst": y})
    assert (y == 1).all()
