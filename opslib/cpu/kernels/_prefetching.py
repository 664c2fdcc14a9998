"""When a kernel that streams through its tensors should fetch them ahead in software."""

from ..codegen import Target
from ..codegen.memory import STREAMED_BYTES
from ..codegen.target import host_is_amd


def fetches_input(nbytes: int, target: Target) -> bool:
    """For tensors this large together. AMD's L3 cache keeps up unaided; a Xeon's does not."""
    return nbytes >= STREAMED_BYTES if host_is_amd() else nbytes > target.l2_bytes


def fetches_rows(nbytes: int, target: Target) -> bool:
    """For a reduction along rows. Within L3, fetching slows AMD's cores with AVX-512 down."""
    return fetches_input(nbytes, target) or not (host_is_amd() and target.has_masks)


def fetches_output(nbytes: int, target: Target) -> bool:
    """A Xeon's stores wait for their lines, one after another. AMD's only lose by it."""
    return nbytes > target.l2_bytes and not host_is_amd()


def fetches_weights(nbytes: int) -> bool:
    """For unpacked ones. AMD's cores follow many rows unaided, while these stay in the L3 cache."""
    return not host_is_amd() or nbytes > STREAMED_BYTES // 2
