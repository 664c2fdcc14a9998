"""The kernels of convolutions, fully connected layers and matrix products."""

from . import interleaving, portable  # noqa: F401
