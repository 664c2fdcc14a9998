"""ResNets in PyTorch, with random weights."""

import torch
from torch import nn


def _layer(channels: int, filters: int, window: int, stride: int = 1) -> nn.Module:
    norm = nn.BatchNorm2d(filters)
    norm.running_mean.uniform_(-0.1, 0.1)
    return nn.Sequential(
        nn.Conv2d(channels, filters, window, stride, window // 2, bias=False), norm
    )


class _Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, expansion: int) -> None:
        super().__init__()
        filters = width * expansion
        if expansion == 1:
            layers = [_layer(channels, width, 3, stride), nn.ReLU(True), _layer(width, width, 3)]
        else:
            layers = [_layer(channels, width, 1), nn.ReLU(True), _layer(width, width, 3, stride)]
            layers += [nn.ReLU(True), _layer(width, filters, 1)]
        self.body = nn.Sequential(*layers)
        is_plain = (channels, stride) == (filters, 1)
        self.shortcut = nn.Identity() if is_plain else _layer(channels, filters, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(stages: tuple[int, ...], width: int = 64, expansion: int = 1) -> nn.Module:
    layers, channels = [_layer(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            layers.append(
                _Block(channels, width << stage, 2 if stage and not block else 1, expansion)
            )
            channels = (width << stage) * expansion
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return nn.Sequential(*layers, *head).eval()
