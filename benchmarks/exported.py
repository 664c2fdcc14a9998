"""Writes recurrent and 3-D networks with both of PyTorch's exporters, for `benchmarks.files`."""

import argparse
from pathlib import Path

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(layer.hidden_size * (1 + layer.bidirectional), 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(x)[0])


def networks() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    """Each with the shape of its input."""
    blocks = (
        (nn.Conv3d(a, b, 3, padding=1), nn.BatchNorm3d(b), nn.ReLU(), nn.MaxPool3d(2))
        for a, b in ((3, 16), (16, 32), (32, 64))
    )
    head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, 10)
    return {
        "lstm": (Tagger(nn.LSTM(80, 256, 2, batch_first=True)), (1, 100, 80)),
        "bilstm": (Tagger(nn.LSTM(64, 128, 2, bidirectional=True)), (50, 8, 64)),
        "gru": (Tagger(nn.GRU(80, 256, 2, batch_first=True)), (1, 100, 80)),
        "bigru": (Tagger(nn.GRU(64, 128, bidirectional=True)), (50, 4, 64)),
        "conv3d": (
            nn.Sequential(*(x for block in blocks for x in block), *head),
            (1, 3, 16, 64, 64),
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exported", description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, (network, shape) in networks().items():
        for exporter in ("torchscript", "dynamo"):
            path = folder / f"{name}_{exporter}.onnx"
            torch.onnx.export(
                network.eval(),
                (torch.rand(shape),),
                path,
                dynamo=exporter == "dynamo",
                verbose=False,
            )
