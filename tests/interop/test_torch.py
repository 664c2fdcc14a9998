"""PyTorch's tensors in packs, and the torch.compile backend."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import opslib.interop.torch
from benchmarks.torch_resnet import resnet
from opslib import PackError, TensorInfo, TensorPack, cpu, ops
from opslib.interop._torch import binding, compiler


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def left_to_pytorch(monkeypatch):
    """For each graph that has been compiled, the operators that opslib did not take."""
    graphs, partitioned = [], compiler.partitioned

    def watched(*arguments):
        module = partitioned(*arguments)
        calls = (node for node in module.graph.nodes if hasattr(node.target, "is_view"))
        graphs.append([node.target.__name__ for node in calls])
        return module

    monkeypatch.setattr(compiler, "partitioned", watched)
    return graphs


def check(compiled, model, *inputs):
    torch.testing.assert_close(
        compiled(*inputs), model(*inputs), check_stride=True, rtol=1e-4, atol=1e-4
    )


def test_tensors_go_into_packs_without_a_copy():
    x, y = torch.tensor([-1.0, 2.0]), torch.zeros(2)
    negate = cpu.configure(ops.Activation("neg"), src=TensorInfo.of(x))
    pack = TensorPack(src=x, dst=y)
    x[0] = -5
    negate.run_op(pack)
    negate.run_op({"src": x, "dst": x})
    assert x.tolist() == y.tolist() == [5, -2]
    for unusable in (
        torch.zeros(1).expand(2),
        torch.zeros(2, requires_grad=True),
        y.to(torch.float8_e5m2),
    ):
        with pytest.raises(PackError, match="dst"):
            negate.run_op({"src": x, "dst": unusable})


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resnet_is_one_kernel_at_any_batch_size(layout, left_to_pytorch):
    model = resnet((1, 1), width=4).to(memory_format=layout)
    compiled = torch.compile(model, backend="opslib")
    for batch in (2, 3, 2, 5):
        check(compiled, model, torch.randn(batch, 3, 32, 32).contiguous(memory_format=layout))
    assert left_to_pytorch
    assert not any(left_to_pytorch)


def test_weights_are_never_stale():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    compiled, x = torch.compile(model, backend="opslib"), torch.randn(1, 3, 5, 5)
    conv, norm = model
    for change in (
        lambda: None,
        lambda: conv.weight.mul_(2),
        lambda: conv.weight.data.add_(1),
        lambda: np.copyto(conv.weight.detach().numpy()[-1, -1, -1], 9),
        lambda: norm.running_mean.add_(1),
        lambda: setattr(conv.bias, "data", torch.ones(4)),
        lambda: setattr(conv, "weight", nn.Parameter(torch.randn(4, 3, 3, 3))),
    ):
        change()
        check(compiled, model, x)


def test_models_of_one_class_keep_their_own_weights():
    models = [nn.Sequential(nn.Linear(4, 3), nn.Tanh()) for _ in range(2)]
    for model in models * 2:
        check(torch.compile(model, backend="opslib"), model, torch.randn(2, 4))


@pytest.fixture
def bindings(monkeypatch):
    """Weak references to the models that have been bound."""
    made, bound = [], binding.bound

    def watched(*arguments):
        made.append(weakref.ref(model := bound(*arguments)))
        return model

    monkeypatch.setattr(binding, "bound", watched)
    return made


def test_blocks_that_prepare_nothing_share_one_kernel(bindings):
    for block in [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(3)]:
        compiled = torch.compile(block, backend="opslib", mode="max-autotune")
        check(compiled, block, torch.ones(2, 4))
        block[0].weight.data.numpy()[1] = 7
        check(compiled, block, torch.ones(2, 4))
    assert len(bindings) == 1


def test_repeated_convolutions_are_each_bound_once_and_then_forgotten(bindings):
    blocks, x = [nn.Sequential(nn.Conv1d(4, 4, 1)) for _ in range(12)], torch.ones(1, 4, 2)
    for block in blocks * 3:
        check(torch.compile(block, backend="opslib"), block, x)
    assert len(bindings) == 12
    del blocks[1:-1]
    gc.collect()
    assert sum(model() is not None for model in bindings) == 2


def test_sizes_that_vary_are_dims(bindings):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1), nn.Flatten(0, 1))
    compiled = torch.compile(model, backend="opslib", dynamic=True)
    for batch, length in (2, 3), (7, 50), (3, 3), (40, 2):
        check(compiled, model, torch.randn(batch, length, 8))
    assert len(bindings) == 1


def test_an_axis_that_cannot_vary_keeps_few_kernels(bindings):
    model = nn.Sequential(nn.Conv2d(2, 3, 3))
    compiled = torch.compile(model, backend="opslib", dynamic=True)
    for side in range(5, 16):
        check(compiled, model, torch.randn(2, 2, side, side + 1))
    assert len(bindings) == 11
    gc.collect()
    assert sum(model() is not None for model in bindings) == 8


def test_filters_that_keep_changing_are_soon_left_unprepared(bindings):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1)), torch.ones(1, 2, 3)
    compiled = torch.compile(model, backend="opslib")
    for _ in range(12):
        model[0].weight.data.add_(1)
        check(compiled, model, x)
    assert len(bindings) <= 4


def test_threads_may_bring_new_shapes_at_once():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
    compiled = torch.no_grad(torch.compile(model, backend="opslib", dynamic=True))
    compiled(torch.ones(2, 8))
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda n: check(compiled, torch.no_grad(model), torch.randn(n, 8)), range(3, 15)
            )
        )


def test_sizes_that_depend_on_data():
    def model(x):
        return x.exp()[x > 0].tanh()

    check(torch.compile(model, backend="opslib", fullgraph=True), model, torch.randn(9))


def _pools(x):
    return (
        functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        functional.avg_pool2d(x, (2, 3), padding=1, count_include_pad=False),
        functional.adaptive_avg_pool2d(x, (3, 2)),
    )


def _activations(x):
    names = [
        "relu6",
        "gelu",
        "silu",
        "hardswish",
        "hardsigmoid",
        "leaky_relu",
        "elu",
        "sigmoid",
        "tanh",
    ]
    others = x.clamp(min=0.5), functional.gelu(x, approximate="tanh"), x.abs().rsqrt(), -x.exp()
    return *(getattr(functional, name)(x) for name in names), *others


def _arithmetic(x):
    row = x[0, :, 1:2, ::2].unsqueeze(0).amax(-1, keepdim=True)
    mixed = torch.add(x, row, alpha=2) / 3 - torch.maximum(x, row.expand(2, -1, 6, 8)) * x
    padded = functional.pad(torch.cat([mixed, x], 1), (1, 2), value=3)
    return padded.sum((0, -1)), mixed.softmax(1), mixed.log_softmax(-1), x @ x.transpose(2, 3) + 1


TAKEN = {
    "pools": lambda: _pools,
    "activations": lambda: _activations,
    "arithmetic": lambda: _arithmetic,
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 8, (3, 2), (2, 1), 2, 2, groups=2),
        nn.GroupNorm(2, 8),
        nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2),
        nn.Flatten(2),
        nn.Conv1d(6, 3, 5, 2, 1, bias=False),
        nn.BatchNorm1d(3, affine=False),
    ).eval(),
    "perceptron": lambda: nn.Sequential(nn.Linear(8, 5), nn.LayerNorm((6, 5)), nn.GELU()),
}


@pytest.mark.parametrize("name", TAKEN)
def test_supported_operators(name, left_to_pytorch):
    model = TAKEN[name]()
    check(torch.compile(model, backend="opslib"), model, torch.randn(2, 4, 6, 8))
    assert left_to_pytorch == [[]]


def test_the_rest_is_left_to_pytorch(left_to_pytorch):
    def model(x, ids):
        pooled, places = functional.max_pool2d(x.relu(), 2, return_indices=True)
        ranked = (pooled * 2).sort(-1).values.tanh()
        return ranked.double().exp(), places + 1, ids * 2, x[:0] + 1, x.mT.sigmoid() + ids[0]

    check(torch.compile(model, backend="opslib"), model, torch.randn(1, 2, 4, 4), torch.arange(3))
    (left,) = left_to_pytorch
    assert {"sort.default", "max_pool2d_with_indices.default"} <= set(left)
    assert not {"relu.default", "tanh.default", "sigmoid.default"} & set(left)


def test_explain_says_what_is_left_and_why():
    def model(x):
        return (x * 2).sort().values.double().exp().float() + 1

    report = opslib.interop.torch.explain(model, torch.randn(5))
    assert (report.graphs, report.parts) == (1, 3)
    assert [x.what for x in report.left] == ["aten.sort.default", "aten.exp.default"]
    assert "lacks" in report.left[0].reason
    assert "float64" in report.left[1].reason
    assert "test_torch.py:" in str(report)
    with torch.enable_grad():
        assert "needs gradients" in str(
            opslib.interop.torch.explain(nn.Linear(2, 2), torch.ones(2))
        )


def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=functional.silu).eval()
    check(torch.compile(layer, backend="opslib"), layer, torch.randn(5, 2, 16))


def test_views_and_writes_to_inputs_behave_as_in_eager_mode():
    def model(x):
        x.mul_(2)
        y = x.exp()
        return y, y[1], x.t()

    x = torch.ones(2, 3)
    whole, row, turned = torch.compile(model, backend="opslib")(x)
    row.zero_()
    turned[0, 0] = 7
    assert whole[1].tolist() == [0, 0, 0]
    assert x.tolist() == [[7, 2, 2], [2, 2, 2]]


def test_training_is_left_to_pytorch():
    layer, x = nn.Linear(3, 1), torch.ones(2, 3)
    with torch.enable_grad():
        torch.compile(layer, backend="opslib")(x).sum().backward()
    assert layer.weight.grad.tolist() == [[2, 2, 2]]


def test_another_backend_may_be_given(cl_backend):
    layer = nn.Sequential(nn.Linear(3, 2))
    check(
        torch.compile(layer, backend="opslib", options={"backend": cl_backend}),
        layer,
        torch.ones(2, 3),
    )
