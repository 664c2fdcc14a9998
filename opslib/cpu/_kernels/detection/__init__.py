"""The kernels of boxes, suppression, proposals and regions of interest."""

from . import box_decoding, roi_pooling, roi_sampling, suppression  # noqa: F401
