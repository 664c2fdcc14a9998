"""Writes trained transformers at fixed shapes, at opset 23, for `benchmarks.files`."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn


class FirstResult(nn.Module):
    """Calls a model with its inputs by name, and gives the first of its results."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def pretrained(name: str, kind: str = "AutoModel", **settings: object) -> nn.Module:
    return getattr(transformers, kind).from_pretrained(name, **settings).eval()


def export(model: nn.Module, inputs: dict[str, torch.Tensor], path: Path, **settings: Any) -> None:
    whole, names = FirstResult(model, list(inputs)).eval(), list(inputs)
    torch.onnx.export(
        whole,
        (*inputs.values(),),
        path,
        input_names=names,
        opset_version=23,
        verbose=False,
        **settings,
    )


def networks() -> dict[str, tuple[nn.Module, dict[str, torch.Tensor]]]:
    def text(length: int, prefix: str = "") -> dict[str, torch.Tensor]:
        return {f"{prefix}input_ids": torch.randint(1000, (1, length))}

    mask = {"attention_mask": torch.ones(1, 128, dtype=torch.int64)}
    return {
        "whisper_tiny_encoder": (
            pretrained("openai/whisper-tiny").encoder,
            {"input_features": torch.rand(1, 80, 3000)},
        ),
        "t5_small": (
            # The exporter fails on T5 with PyTorch's fused attention.
            pretrained(
                "google-t5/t5-small",
                "AutoModelForSeq2SeqLM",
                use_cache=False,
                attn_implementation="eager",
            ),
            text(128) | mask | text(32, "decoder_"),
        ),
        "minilm": (pretrained("sentence-transformers/all-MiniLM-L6-v2"), text(128) | mask),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transformers", description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    for name, (model, inputs) in networks().items():
        export(model, inputs, folder / f"{name}.onnx")
