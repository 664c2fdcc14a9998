"""The rules for boxes, suppression, proposals and regions of interest."""

from . import boxes, postprocess, regions, suppression  # noqa: F401
