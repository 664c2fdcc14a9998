"""The last step of a product's sums, inside the kernel that made them."""

from collections.abc import Callable
from typing import NamedTuple

from ..._lowering.epilogues import Extent
from ..codegen import Index, Ptr, Strip, Vec, VectorFormula


class Finish(NamedTuple):
    """An epilogue on an output of ``filters`` channels, as seen from some pixel and filter."""

    formula: VectorFormula
    operands: tuple[Ptr, ...]
    extents: tuple[Extent, ...]
    filters: int

    @property
    def is_long(self) -> bool:
        return self.formula.is_long

    def moved(self, pixels: Index, filters: Index) -> "Finish":
        steps = {"single": 0, "filter": filters, "element": pixels * self.filters + filters}
        pairs = zip(self.operands, self.extents, strict=True)
        return self._replace(operands=tuple(x + steps[extent] for x, extent in pairs))

    def of(self, strip: Strip) -> Callable[[Vec, Index], Vec]:
        """For a strip of filters: the stored values, given the sums and their pixel."""
        shared = [
            None if extent == "element" else x[0] if extent == "single" else x.load(strip)
            for x, extent in zip(self.operands, self.extents, strict=True)
        ]

        def finish(sums: Vec, pixel: Index) -> Vec:
            values = (
                (x + pixel * self.filters).load(strip) if value is None else value
                for x, value in zip(self.operands, shared, strict=True)
            )
            return self.formula(sums, *values)

        return finish
