"""The rules for recurrent layers."""

from . import integer, real  # noqa: F401
