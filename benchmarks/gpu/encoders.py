"""BERT-base and ViT-base of `transformers`, with random weights. opslib runs their ONNX exports."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from opslib import interop
from ..models import BUILT
from ..transformers import export
from .pytorch import Peers, in_every_mode
from .race import GpuCase

TOKENS = 384
# While it is captured or traced, a model would make a mask that hides nothing, and lose PyTorch its
# quickest attention. It makes none for an attention of another name.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


def _case(name: str, kind: str, batch: int) -> GpuCase:
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")()
    model = getattr(transformers, f"{kind}Model")(config, add_pooling_layer=False).eval()
    for bias in (x for key, x in model.named_parameters() if key.endswith("bias")):
        bias.normal_(std=0.02)
    model = model.half()
    inputs = {"input_ids": torch.randint(1000, (batch, TOKENS))}
    if kind == "ViT":
        inputs = {"pixel_values": torch.randn(batch, 3, 224, 224).half()}
    path = BUILT / f"{kind}-{batch}-{torch.__version__}-{transformers.__version__}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        export(model, inputs, path)
    ours = interop.load(path)

    def peers(**tensors: Any) -> Peers:
        model.cuda().set_attn_implementation("unmasked")
        return in_every_mode(lambda: model(**tensors)[0])

    given = dict(ours.constants) | {slot: x.numpy() for slot, x in inputs.items()}
    return GpuCase(name, ours.graph, dict(ours.infos), (*ours.constants,), given=given, peers=peers)


def encoders() -> Iterator[tuple[str, Callable[[], GpuCase]]]:
    for kind, batch in product(("Bert", "ViT"), (1, 32)):
        name = f"{kind.lower()}-base float16, batch {batch}"
        yield name, partial(_case, name, kind, batch)
