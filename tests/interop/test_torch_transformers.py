"""Under torch.compile, a transformer or a recurrent network is one part, at any length."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from opslib.cpu._runtime.kernel import CpuKernel
from opslib.interop.torch import explain
from .test_torch import bindings, check, inference, left_to_pytorch  # noqa: F401

pytestmark = pytest.mark.slow


class Decoder(nn.Module):
    """One layer with grouped heads. Its cache is written in place, or else grows."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(64, 32)
        self.qkv, self.norm, self.head = nn.Linear(32, 64), nn.RMSNorm(32), nn.Linear(32, 50)

    def forward(self, ids, keys, values, start=None):
        places = torch.arange(ids.shape[1]) + (keys.shape[2] if start is None else start)
        x = self.words(ids) + self.places(places)
        parts = self.qkv(self.norm(x)).split([32, 16, 16], -1)
        query, key, value = (y.unflatten(-1, (-1, 8)).transpose(1, 2) for y in parts)
        if start is None:
            keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        else:
            keys.index_copy_(2, places, key)
            values[:, :, places] = value
            start.add_(ids.shape[1])
        mask = torch.arange(keys.shape[2]) <= places[:, None]
        mixed = functional.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
        return self.head(x + mixed.transpose(1, 2).flatten(2)), keys, values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_static", [False, True])
def test_decoding_compiles_once(is_static, dtype, bindings):  # noqa: F811
    model = Decoder().to(dtype)
    tolerance = max(1e-5, 8 * torch.finfo(dtype).eps)

    def states():
        caches = [torch.full((1, 2, 20 if is_static else 3, 8), x, dtype=dtype) for x in (1, 2)]
        return caches + [torch.tensor(0)] * is_static

    report = explain(model, torch.tensor([[1]]), *states())
    assert (report.graphs, report.parts, report.left) == (1, 1, [])
    torch.compiler.reset()
    compiled, ours, theirs = torch.compile(model, backend="opslib"), states(), states()
    for token in torch.arange(12).view(-1, 1, 1):
        (actual, *ours[:2]), (expected, *theirs[:2]) = compiled(token, *ours), model(token, *theirs)
        torch.testing.assert_close(
            [actual, *ours], [expected, *theirs], rtol=tolerance, atol=tolerance
        )
    assert len(bindings) == (2 if is_static else 3)


def test_a_static_cache_is_written_in_place(monkeypatch):
    packs, run = [], CpuKernel.run_op
    monkeypatch.setattr(CpuKernel, "run_op", lambda *given: packs.append(given[-1]) or run(*given))
    caches = torch.zeros(1, 2, 20, 8), torch.zeros(1, 2, 20, 8)
    torch.compile(Decoder(), backend="opslib")(torch.tensor([[1]]), *caches, torch.tensor(4))
    addresses = [x.ctypes.data for x in packs[-1].values()]
    assert [addresses.count(x.data_ptr()) for x in caches] == [2, 2]
    assert [x.any(-1).nonzero()[:, 2].tolist() for x in caches] == [[4, 4]] * 2


def test_a_full_cache_raises_as_in_eager_mode():
    compiled, start = torch.compile(Decoder(), backend="opslib"), torch.tensor(1)
    arguments = torch.tensor([[1]]), torch.zeros(1, 2, 2, 8), torch.zeros(1, 2, 2, 8), start
    compiled(*arguments)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(*arguments)
    assert start == 2


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_unequal_lengths_and_rows_that_see_nothing(causal):
    def model(query, key, mask):
        mask = None if causal else mask
        return functional.scaled_dot_product_attention(query, key, key, mask, 0, causal, scale=0.3)

    compiled = torch.compile(model, backend="opslib", dynamic=True)
    for queries, keys in (5, 9), (11, 6):
        mask = torch.rand(queries, keys) < 0.5
        mask[2] = False
        check(compiled, model, torch.randn(2, 3, queries, 16), torch.randn(2, 3, keys, 16), mask)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", [(), ("src_mask",), ("src_mask", "src_key_padding_mask")])
def test_the_fused_layers_of_torch_nn(norm_first, masks):
    options = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options).eval()
    every = {"src_mask": torch.ones(5, 5, dtype=bool).triu(1)}
    every["src_key_padding_mask"] = torch.arange(5) > torch.tensor([[2], [4]])
    x, given = torch.randn(2, 5, 16), {name: every[name] for name in masks}

    def model(x):
        return layer(x, **given), layer.self_attn(x, x, x, every["src_key_padding_mask"], False)[0]

    assert explain(model, x).left == []
    check(torch.compile(model, backend="opslib"), model, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2),
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.LSTM(4, 6, bias=False, proj_size=3),
        lambda: nn.GRU(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.5),
        lambda: nn.RNN(4, 5, nonlinearity="relu", bias=False),
    ],
)
@torch._dynamo.config.patch(allow_rnn=True)
def test_recurrent_layers(make, left_to_pytorch, bindings):  # noqa: F811
    layer = make().eval()

    def model(x):
        return layer(x, layer(x * 2)[1])

    check(torch.compile(model, backend="opslib"), model, torch.randn(7, 3, 4))
    assert not {"recurrent.default", "mul.Tensor"}.intersection(*left_to_pytorch)
    assert len(bindings) == 1
