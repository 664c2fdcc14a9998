"""The kernels of copies, padding and changes of shape or order."""

from . import border, copy  # noqa: F401
