"""The kernels of pooling."""

from . import windows  # noqa: F401
