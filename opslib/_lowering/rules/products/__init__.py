"""The rules for convolutions, fully connected layers and matrix products."""

from . import dynamic, plain, transposed  # noqa: F401
