"""The rules for convolutions, fully connected layers and matrix products."""

from . import plain, transposed  # noqa: F401
