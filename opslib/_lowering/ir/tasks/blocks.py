"""The task of a product with weights that are quantized in blocks."""

from dataclasses import dataclass

from opslib._core.arrays import ceil_div
from opslib._core.sizes import varies
from ..tensors import Tensor
from .products import Epilogue


@dataclass(frozen=True)
class BlockProduct:
    """``dst = epilogue(src @ weights.T + bias)``, for matrices.

    ``weights`` are (filters, bytes) of unsigned codes. ``scales`` and ``zero_points`` are
    (filters, blocks), and the default zero point is the middle code. With 16 ``bits`` the weights
    are floats, and have neither.
    """

    src: Tensor
    weights: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    bias: Tensor | None
    dst: Tensor
    epilogue: Epilogue
    bits: int
    block: int
    quantizes_src: bool

    @property
    def blocks(self) -> int:
        return ceil_div(self.src.shape[1], self.block)

    @property
    def flops(self) -> int:
        return 2 * self.dst.info.size * self.src.shape[1]

    def takes(self, field: str, tensor: Tensor) -> bool:
        return field in ("src", "dst") and tensor.pitch is not None and not varies(tensor.pitch)
