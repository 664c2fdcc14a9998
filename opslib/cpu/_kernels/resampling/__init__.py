"""The kernels of resizing."""

from . import separable  # noqa: F401
