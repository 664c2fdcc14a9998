"""The distinct convolutions of ResNet-50 and MobileNetV2 at 224x224, and some of others."""

from collections.abc import Iterator
from typing import NamedTuple

# Filters, blocks and the first stride.
MOBILENET_STAGES = (
    (16, 1, 1),
    (24, 2, 2),
    (32, 3, 2),
    (64, 4, 2),
    (96, 3, 1),
    (160, 3, 2),
    (320, 1, 1),
)


class Layer(NamedTuple):
    size: int
    channels: int
    filters: int
    window: int = 1
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kind = "depthwise" if self.groups > 1 else f"to {self.filters}"
        stride = f"/{self.stride}" if self.stride > 1 else ""
        return f"{self.size}x{self.size}x{self.channels} {kind} {self.window}x{self.window}{stride}"


def resnet50() -> Iterator[Layer]:
    yield Layer(224, 3, 64, 7, 2)
    size, channels = 56, 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        yield Layer(size, channels, width)
        yield Layer(size, width, width, 3, stride)
        yield Layer(size, channels, 4 * width, 1, stride)
        size, channels = size // stride, 4 * width
        yield Layer(size, width, channels)
        yield Layer(size, channels, width)
        yield Layer(size, width, width, 3)


def mobilenet_v2() -> Iterator[Layer]:
    yield Layer(224, 3, 32, 3, 2)
    size, channels = 112, 32
    for filters, blocks, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = channels if filters == 16 else 6 * channels
            if hidden != channels:
                yield Layer(size, channels, hidden)
            yield Layer(size, hidden, hidden, 3, stride, hidden)
            size, channels = size // stride, filters
            yield Layer(size, hidden, filters)
    yield Layer(size, channels, 1280)


NETWORK_LAYERS = tuple(dict.fromkeys((*resnet50(), *mobilenet_v2())))

ODD_LAYERS = (
    Layer(75, 40, 112, 3),
    Layer(75, 112, 40),
    Layer(75, 3, 40, 3, 2),
    Layer(75, 40, 40, 5, 1, 40),
    Layer(38, 112, 112, 3, 2, 112),
    Layer(19, 112, 672),
    Layer(17, 100, 100, 3),
    Layer(35, 48, 64, 5),
    Layer(28, 256, 256, 3, 1, 8),
)

# From VGG, ResNeXt, RegNet, ConvNeXt and Inception.
OTHER_LAYERS = (
    Layer(112, 128, 128, 3),
    Layer(56, 256, 256, 3),
    Layer(28, 512, 512, 3),
    Layer(56, 128, 128, 3, 1, 32),
    Layer(28, 256, 256, 3, 1, 32),
    Layer(14, 512, 512, 3, 1, 32),
    Layer(14, 432, 432, 3, 1, 9),
    Layer(28, 192, 192, 7, 1, 192),
    Layer(28, 192, 768),
    Layer(35, 288, 384, 3, 2),
)
